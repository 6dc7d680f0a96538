"""A few earlier calls, to be made again: they show whether a function has changed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_rdim.calls.tasks import Row
from pymc_rdim.numerics import Array

SKETCH_SIZE = 64
BULKY_BYTES = 2**14  # Larger arguments and results are too large to keep for every call.
_QUANTILES = [0.005, 0.05, 0.25, 0.5, 0.75, 0.95, 0.995]


class Call(NamedTuple):
    """The arguments that vary, and the result or its `sketch`."""

    arguments: Row
    result: Row


def nbytes(arrays: Row) -> int:
    """Return the size of a call's arguments or result."""
    return sum(array.nbytes for array in arrays)


def sketch(result: Row) -> Row:
    """Return a small result as it is, and a bulky one as two sums for each of its stretches."""
    if nbytes(result) <= BULKY_BYTES:
        return result
    flat = _flat(result)
    starts = np.arange(SKETCH_SIZE) * len(flat) // SKETCH_SIZE
    with np.errstate(all="ignore"):
        # Adding the sizes keeps a sum away from zero, where rounding would look like a change.
        sizes = np.add.reduceat(np.abs(flat), starts)
        return [np.array([np.add.reduceat(flat, starts) + 2 * sizes, sizes])]


def agree(new: Row, old: Row) -> bool:
    """Say whether two results are the same, up to another processor's rounding."""
    if [np.shape(a) for a in new] != [np.shape(a) for a in old]:
        return False
    for a, b in zip(new, old, strict=True):
        largest = np.abs(b[np.isfinite(b)]).max(initial=0)
        # The second test is for log likelihoods, whose differences matter however large they are.
        for rtol, atol in ((1e-6, 1e-9 * largest), (1e-9 if b.itemsize > 4 else 1e-6, 1e-2)):
            if not np.allclose(a, b, rtol, atol, equal_nan=True):
                return False
    return True


def choose(x: Array, values: Array) -> list[int]:
    """Return the rows of points, in the order evaluated, that best stand for them all.

    Where ``values`` is finite they cover the middle and both tails of every coordinate of the
    later half, which is mostly the posterior. Each other kind of value has rows of its own.
    """
    finite = np.flatnonzero(np.isfinite(values))
    later = finite[len(finite) // 2 :] if len(finite) > 50 else finite
    count = int(np.clip(len(x) // 200, 10, 50))
    chosen = [*finite[:1], *later[_covering(np.c_[x[later], values[later]], count)]]
    bulk = x[later] if len(later) else x
    centre, scale = np.median(bulk, axis=0), np.ptp(bulk, axis=0) + 1e-300
    for is_kind in (np.isnan, np.isneginf, np.isposinf):
        rows = np.flatnonzero(is_kind(values))
        with np.errstate(all="ignore"):
            rows = rows[np.argsort(np.square((x[rows] - centre) / scale).sum(axis=1))]
        # A region where the function fails is mended from the posterior's side.
        chosen += [rows[int(share * len(rows))] for share in (0, 0.03, 0.2, 0.6) if len(rows)]
    return sorted({int(row) for row in chosen})


def witnesses(calls: Sequence[Call]) -> list[Call]:
    """Return the calls that best stand for all those to one function."""
    if not calls:
        return []
    with np.errstate(all="ignore"):
        x = np.array([np.resize(_flat(call.arguments), _width(calls[0])) for call in calls])
        values = np.array([_flat(call.result).sum() for call in calls])
    return [calls[i] for i in choose(np.nan_to_num(x), values)]


def _width(call: Call) -> int:
    return min(256, sum(map(np.size, call.arguments)))


def _flat(arrays: Row) -> Array:
    return np.concatenate([np.ravel(array).real for array in arrays], dtype=float)


def _covering(x: Array, count: int) -> list[int]:
    """Pick rows greedily, each in as many unvisited quantile bins of the columns as can be."""
    if len(x) <= count:
        return list(range(len(x)))
    edges = np.quantile(x, _QUANTILES, axis=0, method="nearest")
    bins = (x > edges[:, None]).sum(axis=0) + (len(edges) + 1) * np.arange(x.shape[1])
    visits, chosen = np.zeros(bins.max() + 1), list[int]()
    # A rare bin counts for more, as the common ones are visited on the way.
    worth = 1 / np.sqrt(np.maximum(np.bincount(bins.ravel()), 1))
    for _ in range(count):
        scores = (worth * 0.02**visits)[bins].sum(axis=1)
        scores[chosen] = -1
        chosen.append(int(scores.argmax()))
        visits[bins[chosen[-1]]] += 1
    return chosen
