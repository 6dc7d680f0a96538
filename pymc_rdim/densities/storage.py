"""Trees of dataclasses and arrays in a NumPy ``.npz`` archive, without pickle."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import scipy

from pymc_rdim.numerics import Array


def encode(value: Any, tags: Mapping[type, str], arrays: dict[str, Array]) -> Any:
    """Return a tree of JSON values whose leaves name the entries that it adds to ``arrays``."""
    if isinstance(value, np.ndarray):
        name = f"array{len(arrays)}"
        arrays[name] = value
        return {"array": name}
    if isinstance(value, scipy.sparse.csr_array):
        parts = (value.data, value.indices, value.indptr), value.shape
        return {"sparse": encode(parts, tags, arrays)}
    if isinstance(value, tuple):
        return [encode(item, tags, arrays) for item in value]
    if type(value) in tags:
        names = [field.name for field in fields(value) if field.metadata.get("stored", True)]
        state = {name: encode(getattr(value, name), tags, arrays) for name in names}
        return {"class": tags[type(value)], "fields": state}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError("Only a fitted envelope can be saved, not one built from distributions.")


def decode(value: Any, builders: Mapping[str, Callable[..., Any]], archive: Any) -> Any:
    """Undo `encode`."""
    if isinstance(value, list):
        return tuple(decode(item, builders, archive) for item in value)
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return archive[value["array"]]
    if "sparse" in value:
        return scipy.sparse.csr_array(*decode(value["sparse"], builders, archive))
    state = {name: decode(item, builders, archive) for name, item in value["fields"].items()}
    return builders[value["class"]](**state)
