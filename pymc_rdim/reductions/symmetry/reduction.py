"""Exchangeable labels, and intervals whose ends meet, found by testing the density.

Any chart gives a valid envelope, so a wrong finding here costs efficiency and never exactness.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, permutations, product

import numpy as np

from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.densities.student.fit import robust_scale
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.exact.space import Space
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.reductions.symmetry.chart import Chart, Labels, on_torus

MAX_GUESSES = 32  # For each number of labels.
CUTS = 128
END = 18.0  # A logit that is as good as the end of its interval.


def find_labels(problem: Problem, mode: StudentT, rugged: Array, rng: Rng) -> Labels | None:
    """Return labels that leave the density unchanged near a mode, if there are any."""
    x = mode.sample(rng, 2)
    logp = problem.log_density(x)
    for labels in _guesses(problem.space) if np.isfinite(logp).all() else ():
        count = len(labels.keys)
        # A swap and a cycle generate every permutation.
        orders = np.array([np.r_[1, 0, 2:count], np.roll(np.arange(count), 1)])
        if np.allclose(problem.log_density(labels.permuted(x, orders)), logp, 1e-9, 1e-5):
            return _keyed(labels, mode, rugged)
    return None


def _guesses(space: Space) -> Iterator[Labels]:
    """Yield the ways to take one axis from some variables, all of one length; the most first."""
    axes: list[list[Array]] = []
    implied: list[Array] = []
    for name, where in zip(space.names, space.coordinates, strict=True):
        axes.append([np.moveaxis(where, axis, 0) for axis in range(where.ndim) if where.size])
        if name.endswith("_simplex__") and where.size:
            # PyMC holds all but the last of the centred logs.
            rows = where.reshape(-1, where.shape[-1])
            axes[-1][-1] = np.vstack([rows.T, space.size + len(implied) + np.arange(len(rows))])
            implied += [-1.0 * np.isin(np.arange(space.size), row) for row in rows]
    for count in sorted({len(axis) for own in axes for axis in own} - {1}, reverse=True):
        options = [[axis.reshape(count, -1) for axis in own if len(axis) == count] for own in axes]
        choices = product(*([*own, np.empty((count, 0), int)] for own in options))
        for members in map(np.hstack, islice(choices, MAX_GUESSES)):
            if (members < space.size).all(axis=0).any():
                yield Labels(members, np.reshape(implied, (-1, space.size)))


def _keyed(labels: Labels, mode: StudentT, rugged: Array) -> Labels:
    """Rank the labels by a rugged coordinate, or else by the one that best tells them apart."""

    def merit(column: Array) -> tuple[bool, bool, float]:
        if column.max() >= len(mode.mean):
            return False, False, 0.0
        column = column[np.argsort(mode.mean[column])]
        widths = np.linalg.norm(np.diff(mode.factor[column], axis=0), axis=1)
        gaps = np.diff(mode.mean[column]) / widths
        return True, bool(rugged[column].any()), float(np.log(gaps + 0.1).sum())

    columns = sorted(labels.members.T, key=merit, reverse=True)
    return replace(labels, members=np.column_stack(columns))


def has_copies(labels: Labels, mode: StudentT) -> bool:
    """Say whether most swaps of neighbouring labels lead out of a mode."""
    ranked = np.argsort(mode.mean[labels.keys])
    orders = np.tile(np.arange(len(ranked)), (len(ranked) - 1, 1))
    for order, first, second in zip(orders, ranked[:-1], ranked[1:], strict=True):
        order[[first, second]] = second, first
    swapped = labels.permuted(np.tile(mode.mean, (len(orders), 1)), orders)
    return bool(np.mean(mode.squared_radius(swapped) > 16) >= 0.5)


def find_phases(problem: Problem, x: Array) -> Array:
    """Return the interval coordinates at whose two ends the density is the same."""
    space = problem.space
    columns = np.flatnonzero(space.spread([name.endswith("_interval__") for name in space.names]))
    if not columns.size:
        return columns
    ends = np.tile(x, (2, len(columns), 1))
    ends[:, np.arange(len(columns)), columns] = [[-END], [END]]
    low, high = problem.log_density(ends.reshape(-1, space.size)).reshape(2, -1)
    return columns[np.isfinite(low) & np.isclose(low, high, 1e-6, 1e-3)]


def chart_around(groups: list[Array], labels: Labels | None, phases: Array) -> Chart:
    """Return a chart that suits these points of each mode, whose labels are in order."""
    margins, x = np.empty(0), np.concatenate(groups)
    if labels is not None:
        phases = np.setdiff1d(phases, labels.keys)
        # A wider margin would bend the narrower of two neighbours.
        widths = robust_scale(groups[0][:, labels.keys], np.ones(len(groups[0])))[1]
        margins = np.minimum(widths[:-1], widths[1:]) / 2
    shear = _unwinding([on_torus(group[:, phases]) for group in groups])
    # Each circle is cut where a kernel estimate finds the fewest points.
    cuts, shares = np.arange(CUTS) / CUTS, on_torus(x[:, phases]) @ shear
    crowding = np.exp(3 * np.cos(2 * np.pi * (shares[..., None] - cuts))).sum(axis=0)
    return Chart(labels, margins, phases, shear, -cuts[crowding.argmin(axis=1)])


def _unwinding(groups: list[Array]) -> Array:
    """Replace a phase by its sum or difference with another, where only that is well known."""

    def scatter(column: Array) -> float:
        """Return the circular variance within the modes, summed over the points."""
        return sum(len(g) - abs(np.exp(2j * np.pi * g @ column).sum()) for g in groups)

    shear = np.eye(groups[0].shape[1])
    for (i, j), sign in product(permutations(range(len(shear)), 2), (1, -1)):
        if scatter(mixed := shear[:, i] + sign * shear[:, j]) < 0.6 * scatter(shear[:, i]):
            shear[:, i] = mixed
    return shear


def in_chart(problem: Problem, chart: Chart) -> Problem:
    """Return the problem in a chart's coordinates, with the same evidence."""

    def evaluate(y: Array) -> Array:
        x, log_ratio = chart.backward(y)
        return problem.raw_log_density(x) - log_ratio

    charted = problem.restricted(np.arange(problem.size), evaluate)
    starts = chart.forward(problem.starts)[0]
    return replace(charted, starts=starts, angle_centre=problem.angle_centre)
