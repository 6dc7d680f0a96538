"""A few earlier calls, to be made again: they show whether a function has changed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from pymc_rdim.calls.tasks import Row
from pymc_rdim.numerics import Array

SKETCH_SIZE = 64
BULKY_BYTES = 2**14  # Larger arguments and results are too large to keep for every call.
_QUANTILES = [0.005, 0.05, 0.25, 0.5, 0.75, 0.95, 0.995]
REVISIT_WORTH = 0.02  # Of a bin between those quantiles, once a check lies in it.
LEAST_CHECKS, MOST_CHECKS, CALLS_PER_CHECK = 10, 50, 200
MOST_COMPARED = 256  # Calls are told apart by this many of the numbers in their arguments.
FAILURE_SHARES = 0, 0.03, 0.2, 0.6  # Failures are taken at these quantiles of distance from π.
LEAST_REPEATS = 8  # Symmetry alone gives a few calls the same result.
# What another processor's rounding may do to a result, relatively, in single and double precision.
SINGLE_ROUNDING, DOUBLE_ROUNDING = 1e-6, 1e-9
MOST_NATS = 1e-2  # Differences of a log likelihood matter, however large it is.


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
        rounding = DOUBLE_ROUNDING if b.itemsize > np.float32().itemsize else SINGLE_ROUNDING
        for rtol, atol in ((SINGLE_ROUNDING, DOUBLE_ROUNDING * largest), (rounding, MOST_NATS)):
            if not np.allclose(a, b, rtol, atol, equal_nan=True):
                return False
    return True


def choose(x: Array, values: Array) -> list[int]:
    """Return the rows of points, in the order evaluated, that best stand for them all.

    Where ``values`` is finite they cover the middle and both tails of every coordinate of the
    later half, which is mostly the posterior. Failures are what a user mends, and one may hide a
    mode, so each kind has rows of its own: some near the posterior, and some in every region.
    """
    finite = np.flatnonzero(np.isfinite(values))
    later = finite[len(finite) // 2 :] if len(finite) > MOST_CHECKS else finite
    count = int(np.clip(len(x) // CALLS_PER_CHECK, LEAST_CHECKS, MOST_CHECKS))
    chosen = [*finite[:1], *later[_covering(np.c_[x[later], values[later]], count)]]
    bulk = x[later] if len(later) else x
    centre, scale = np.median(bulk, axis=0), np.ptp(bulk, axis=0) + np.finfo(float).tiny
    for rows in _failures(values):
        with np.errstate(all="ignore"):
            rows = rows[np.argsort(np.square((x[rows] - centre) / scale).sum(axis=1))]
        chosen += [rows[int(share * len(rows))] for share in FAILURE_SHARES]
        # In ranks, the few points that were tried far out take up no more room than any others.
        chosen += [*rows[far_apart(scipy.stats.rankdata(x, axis=0)[rows], count)]]
    return sorted({int(row) for row in chosen})


def _failures(values: Array) -> list[Array]:
    """Return the rows of each kind of failure: NaN, ±inf, and a stand-in such as -1e10."""
    kinds = [np.isnan(values), np.isneginf(values), np.isposinf(values)]
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    # Results that are otherwise all different repeat a stand-in.
    if len(counts) and counts.max() > LEAST_REPEATS * np.median(counts):
        kinds.append(values == distinct[counts.argmax()])
    return [np.flatnonzero(is_kind) for is_kind in kinds if is_kind.any()]


def far_apart(x: Array, count: int, first: int = 0) -> list[int]:
    """Pick the ``first`` row, and then each time the one that is farthest from those picked."""
    rows, distance = [first], np.full(len(x), np.inf)
    for _ in range(count - 1):
        distance = np.minimum(distance, np.square(x - x[rows[-1]]).sum(axis=1))
        rows.append(int(distance.argmax()))
    return rows


def spot_checks(calls: Sequence[Call]) -> list[Call]:
    """Return the calls that best stand for all those to one function."""
    if not calls:
        return []
    with np.errstate(all="ignore"):
        x = np.array([np.resize(_flat(call.arguments), _width(calls[0])) for call in calls])
        values = np.array([_flat(call.result).sum() for call in calls])
    return [calls[i] for i in choose(np.nan_to_num(x), values)]


def _width(call: Call) -> int:
    return min(MOST_COMPARED, sum(map(np.size, call.arguments)))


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
        scores = (worth * REVISIT_WORTH**visits)[bins].sum(axis=1)
        scores[chosen] = -1
        chosen.append(int(scores.argmax()))
        visits[bins[chosen[-1]]] += 1
    return chosen
