"""Trees of dataclasses and arrays in a NumPy ``.npz`` archive, without pickle.

Each class's tag and stored field names are a file format, whatever the class is called.
"""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, TypeVar

import numpy as np
import scipy

from pymc_rdim.numerics import Array

T = TypeVar("T", bound=type)

TAGS: dict[type, str] = {}
_NAMES: dict[type, dict[str, str]] = {}  # Each stored field's name in a file.


def stored(tag: str, **in_file: str | None) -> Callable[[T], T]:
    """Make a dataclass part of the format. A pickle then holds the same fields as a file.

    Parameters
    ----------
    **in_file
        For a field that files know by another name, that name. None marks one that holds part of
        the model: it is left out, and is None in a copy until that is `bound`.
    """

    def register(kind: Any) -> Any:
        names = {entry.name: in_file.get(entry.name, entry.name) for entry in fields(kind)}
        TAGS[kind], kind.__getstate__ = tag, _state
        _NAMES[kind] = {name: known_as for name, known_as in names.items() if known_as is not None}
        return kind

    return register


def _state(value: Any) -> dict[str, Any]:
    names = _NAMES.get(type(value), vars(value))
    return {name: getattr(value, name) for name in names}


def encode(value: Any, arrays: dict[str, Array]) -> Any:
    """Return a tree of JSON values whose leaves name the entries that it adds to ``arrays``."""
    if isinstance(value, np.ndarray):
        name = f"array{len(arrays)}"
        arrays[name] = value
        return {"array": name}
    if isinstance(value, scipy.sparse.csr_array):
        return {"sparse": encode(((value.data, value.indices, value.indptr), value.shape), arrays)}
    if isinstance(value, tuple):
        return [encode(item, arrays) for item in value]
    if type(value) in TAGS:
        names = _NAMES[type(value)].items()
        state = {in_file: encode(getattr(value, name), arrays) for name, in_file in names}
        return {"class": TAGS[type(value)], "fields": state}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError("Only a fitted envelope can be saved, not one built from distributions.")


def decode(value: Any, archive: Any, migrations: Mapping[str, Callable[..., Any]]) -> Any:
    """Undo `encode`. The fields of a tag that has a migration are passed to that function."""
    if isinstance(value, list):
        return tuple(decode(item, archive, migrations) for item in value)
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return archive[value["array"]]
    if "sparse" in value:
        return scipy.sparse.csr_array(*decode(value["sparse"], archive, migrations))
    state = {name: decode(item, archive, migrations) for name, item in value["fields"].items()}
    if value["class"] in migrations:
        return migrations[value["class"]](**state)
    kind = {tag: kind for kind, tag in TAGS.items()}[value["class"]]
    own_names = {in_file: name for name, in_file in _NAMES[kind].items()}
    return kind(**{own_names[in_file]: item for in_file, item in state.items()})
