"""Whether a saved envelope was fitted to this very model and data.

A graph of PyTensor's own Ops is known by a hash. The user's code is not: it may read a closure, a
file or a library, and may have changed where no stored point would show it. So such a model has no
hash, and an envelope that was saved for it is only ever a head start.
"""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Any

import numpy as np
import scipy
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.traversal import toposort
from pytensor.graph.type import Type

from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.fit.envelope import Envelope
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array

NEGLIGIBLE_NATS = 1e4  # So far below the mode, libraries differ on what overflows.
# PyMC 5 works out constants such as log(3) in single precision, and PyMC 6 in double.
RELATIVE_ERROR, LEAST_ERROR, MOST_ERROR = 1e-6, 1e-5, 1e-2
ROUNDINGS = 1e4  # A long sum is off by this many units in its last place.

_LIBRARIES = "builtins", "numpy", "scipy", "pytensor", "pymc", "pymc_rdim"
_SCALARS = bool | int | float | complex | str | bytes | np.dtype | Enum | type(Ellipsis) | None


class _UsersCode(Exception):
    """A graph holds something that no hash can vouch for."""


def stamped(envelope: Envelope, target: Target) -> Envelope:
    """Return an envelope with what `is_fitted_to` will compare."""
    return dataclasses.replace(envelope, digest=model_digest(target))


def is_fitted_to(envelope: Envelope, target: Target, posterior: Posterior) -> bool:
    """Say whether the graph and the data are certainly what they were."""
    if not envelope.digest or envelope.digest != model_digest(target):
        return False
    # The same Op may compute something else in another version of its library.
    x, logp = envelope.landmarks[:, :-1], envelope.landmarks[:, -1]
    return same_log_densities(posterior.log_density(x), logp, logp.max(), target.space.resolution)


def same_log_densities(new: Array, old: Array, best: float, resolution: float) -> bool:
    """Say whether stored log densities still hold, given the highest of all that are stored."""
    floor = max(best - NEGLIGIBLE_NATS, np.finfo(float).min / 2)
    new, old = np.fmax(new, floor), np.fmax(old, floor)
    tolerance = np.clip(RELATIVE_ERROR * np.abs(old), LEAST_ERROR, MOST_ERROR)
    return not (np.abs(new - old) > tolerance + ROUNDINGS * resolution * np.abs(old)).any()


def model_digest(target: Target) -> str:
    """Hash the graph with its data; empty if it runs the user's code.

    Another version of PyMC or of this package may build another graph, which only costs a fit.
    """
    if target.is_opaque:
        return ""
    hasher = hashlib.sha256()
    try:
        for word in _graph_words(target.symbols.values(), target.terms.values()):
            hasher.update(word.encode() + b"\0")
    except _UsersCode:
        return ""
    return hasher.hexdigest()


def _graph_words(inputs: Iterable[Variable], outputs: Iterable[Variable]) -> Iterator[str]:
    """Spell out a graph: each Op, and the variables that it joins, numbered as they appear."""
    numbers: dict[Variable, int] = {}

    def mention(variables: Iterable[Variable]) -> Iterator[str]:
        for variable in variables:
            if variable not in numbers:
                numbers[variable] = len(numbers)
                yield str(variable.type)
                if isinstance(variable, Constant):
                    yield from _words(variable.data)
                elif isinstance(variable, SharedVariable):
                    yield from _words(variable.get_value(borrow=True))
            yield str(numbers[variable])

    outputs = list(outputs)
    yield from mention(inputs)
    for node in toposort(outputs):
        yield from _words(node.op)
        yield from mention([*node.inputs, *node.outputs])
    yield from mention(outputs)


def _words(value: Any) -> Iterator[str]:
    """Spell out an Op, a constant or a part of one, in the same way on any version of Python."""
    yield _library_name(type(value))
    if isinstance(value, np.ndarray | np.generic):
        yield f"{value.dtype.str}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    elif isinstance(value, _SCALARS | slice | Type):
        yield str(value)
    elif scipy.sparse.issparse(value):
        yield from _words([value.shape, *scipy.sparse.find(value)])
    elif isinstance(value, tuple | list):
        yield str(len(value))
        for part in value:
            yield from _words(part)
    elif isinstance(value, set | frozenset):
        yield from sorted(" ".join(_words(part)) for part in value)
    elif isinstance(value, type):
        yield _library_name(value)
    else:
        yield from _words(sorted(_settings(value).items()))
        if isinstance(value, HasInnerGraph):
            yield from _graph_words(value.inner_inputs, value.inner_outputs)


def _settings(value: Any) -> dict[str, Any]:
    """Return what tells an Op, or an object within one, from others of its class."""
    if hasattr(value, "items"):
        return {str(key): part for key, part in value.items()}
    if hasattr(value, "__props__"):
        # An inner graph is spelled out by itself.
        return {name: getattr(value, name) for name in value.__props__ if name != "fgraph"}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if not isinstance(value, Op):
        raise _UsersCode
    # Such as a scan, whose taps are in a dataclass beside its compiled function and its caches.
    return {
        name: part
        for name, part in vars(value).items()
        if not name.startswith("_") and _is_plain(part)
    }


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    is_data = isinstance(value, _SCALARS | slice | np.ndarray | np.generic | Type | Op)
    return is_data or dataclasses.is_dataclass(value)


def _library_name(kind: type) -> str:
    if kind.__module__.partition(".")[0] not in _LIBRARIES:
        raise _UsersCode
    return kind.__name__
