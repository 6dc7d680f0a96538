"""Exchangeable labels, and intervals whose ends meet, found by testing the density.

Labels are exchangeable if π(σx) = π(x) for every permutation σ of them, as in a mixture (Stephens,
2000). The envelope that uses them is a normalised density whatever they are, so a wrong
finding here cannot make a draw inexact.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, product

import numpy as np

from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.target.space import Space
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.storage import stored

MAX_GUESSES = 32  # For each number of labels: the ways to choose variables grow exponentially.
END = 18.0  # A logit that is as good as the end of its interval.
# Relative and absolute tolerances in log π. Labels only reorder a sum; the ends are not quite met.
SAME_LABELS, SAME_ENDS = (1e-9, 1e-5), (1e-6, 1e-3)
LEAST_GAP = 0.1  # Standard deviations added to a gap between keys, so that one tie is no veto.
APART = 4  # Standard deviations from a mode at which its copy is another mode.


def can_be_mapped(space: Space) -> bool:
    """Say whether a point survives a change of coordinates, with no wrapping or rounding."""
    return not space.angles and set(space.dtypes) == {"float64"}


@stored("Labels")
@dataclass(frozen=True, eq=False)
class Labels:
    """Exchangeable labels, put in order by the coordinates in the first column of ``members``.

    Attributes
    ----------
    members : array
        Each label's coordinates, in a row. Those past the vector's end are the implied ones.
    implied : array
        Each row gives, from the vector, the last entry of a simplex, which it does not hold.
    """

    members: Array
    implied: Array

    @property
    def keys(self) -> Array:
        """The coordinate by which each label is ranked."""
        return self.members[:, 0]

    def permuted(self, x: Array, order: Array) -> Array:
        """Relabel by one order, or by one for each row. The map is linear and keeps volumes."""
        full = np.hstack([x, x @ self.implied.T])
        full[:, self.members] = full[np.arange(len(x))[:, None, None], self.members[order]]
        return full[:, : x.shape[1]]

    def ordered(self, x: Array) -> Array:
        """Relabel each row so that its keys rise."""
        return self.permuted(x, x[:, self.keys].argsort(axis=1))


def find_labels(posterior: Posterior, mode: StudentT, rugged: Array, rng: Rng) -> Labels | None:
    """Return labels that leave the density unchanged near a mode, if there are any."""
    x = mode.sample(rng, 2)
    logp = posterior.log_density(x)
    for labels in _guesses(posterior.space) if np.isfinite(logp).all() else ():
        count = len(labels.keys)
        # A swap and a cycle generate every permutation.
        orders = np.array([np.r_[1, 0, 2:count], np.roll(np.arange(count), 1)])
        if np.allclose(posterior.log_density(labels.permuted(x, orders)), logp, *SAME_LABELS):
            return _keyed(labels, mode, rugged)
    return None


def _axes(space: Space) -> tuple[list[list[Array]], Array]:
    """Return each variable's coordinates with each axis put first, and the implied coordinates."""
    axes: list[list[Array]] = []
    implied: list[Array] = []
    for name, where in zip(space.names, space.coordinates, strict=True):
        axes.append([np.moveaxis(where, axis, 0) for axis in range(where.ndim) if where.size])
        if name.endswith("_simplex__") and where.size:
            # PyMC holds all but the last of the centred logs, which is minus their sum.
            rows = where.reshape(-1, where.shape[-1])
            axes[-1][-1] = np.vstack([rows.T, space.size + len(implied) + np.arange(len(rows))])
            implied += [np.where(np.isin(np.arange(space.size), row), -1.0, 0.0) for row in rows]
    return axes, np.reshape(implied, (-1, space.size))


def _guesses(space: Space) -> Iterator[Labels]:
    """Yield the ways to take one axis from some variables, all of one length; the most first."""
    axes, implied = _axes(space)
    for count in sorted({len(axis) for own in axes for axis in own} - {1}, reverse=True):
        options = [[axis.reshape(count, -1) for axis in own if len(axis) == count] for own in axes]
        choices = product(*([*own, np.empty((count, 0), int)] for own in options))
        for members in map(np.hstack, islice(choices, MAX_GUESSES)):
            can_be_key = (members < space.size).all(axis=0)
            if can_be_key.any():
                yield Labels(members, implied)


def _keyed(labels: Labels, mode: StudentT, rugged: Array) -> Labels:
    """Rank the labels by a rugged coordinate, or else by the one that best tells them apart."""

    def merit(column: Array) -> tuple[bool, bool, float]:
        """Return whether it is in the vector, whether it is rugged, and how wide its gaps are."""
        if column.max() >= len(mode.mean):
            return False, False, 0.0
        column = column[np.argsort(mode.mean[column])]
        widths = np.linalg.norm(np.diff(mode.factor[column], axis=0), axis=1)
        gaps = np.diff(mode.mean[column]) / widths
        return True, bool(rugged[column].any()), float(np.log(gaps + LEAST_GAP).sum())

    columns = sorted(labels.members.T, key=merit, reverse=True)
    return replace(labels, members=np.column_stack(columns))


def has_copies(labels: Labels, mode: StudentT) -> bool:
    """Say whether most swaps of neighbouring labels lead out of a mode."""
    ranked = np.argsort(mode.mean[labels.keys])
    orders = np.tile(np.arange(len(ranked)), (len(ranked) - 1, 1))
    for order, first, second in zip(orders, ranked[:-1], ranked[1:], strict=True):
        order[[first, second]] = second, first
    swapped = labels.permuted(np.tile(mode.mean, (len(orders), 1)), orders)
    return bool(np.mean(mode.squared_radius(swapped) > APART**2) >= 0.5)


def find_phases(posterior: Posterior, x: Array) -> Array:
    """Return the interval coordinates at whose two ends the density is the same."""
    space = posterior.space
    columns = np.flatnonzero(space.spread([name.endswith("_interval__") for name in space.names]))
    if not columns.size:
        return columns
    ends = np.tile(x, (2, len(columns), 1))
    ends[:, np.arange(len(columns)), columns] = [[-END], [END]]
    low, high = posterior.log_density(ends.reshape(-1, space.size)).reshape(2, -1)
    return columns[np.isfinite(low) & np.isclose(low, high, *SAME_ENDS)]
