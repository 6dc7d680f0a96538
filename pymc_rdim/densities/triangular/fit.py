"""The family of triangular maps: one for each mode, in one of several orders.

The likelihood of a triangular map is a product over its coordinates, so each is a regression of its
own on those before it (Parno and Marzouk, 2018).
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from pymc_rdim.densities.basis import features as kinds
from pymc_rdim.densities.basis.features import Atoms
from pymc_rdim.densities.basis.shapes import CELLS, Shapes
from pymc_rdim.densities.family import WeightedSample
from pymc_rdim.densities.student.fit import fit_mixture, responsibilities, robust_scale
from pymc_rdim.densities.triangular.conditionals import Dictionary, fit_conditional, fit_log_shape
from pymc_rdim.densities.triangular.density import Triangular
from pymc_rdim.densities.triangular.ordering import (
    DRIVERS,
    Ordering,
    as_given,
    drivers_first,
    oblique_driver,
    second_driver_first,
)
from pymc_rdim.densities.triangular.table import MAX_LEVELS, fit_table
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, effective_size

MAX_SIZE = 130  # The fit's time grows faster than the square of the number of coordinates.
CLUSTERS = 3
LEAST_SHARE = 0.01  # Of a point, for a mode's map to see it; and of π, for a mode to have a map.
BASE_POINTS, POINTS_PER_COORDINATE = 20, 6  # With fewer effective points, the regressions overfit.
INTEGER_WIDENING = 1.3  # A rare configuration's conditional is fitted to few points.
# A heavy tail's share in each residual, and in all together. It is spent on wasted trials.
TAIL_SHARE, TOTAL_TAIL_SHARE = 0.01, 0.02

MapFit = Callable[[Posterior, Array, Array], Triangular]


def triangular_maps(sample: WeightedSample) -> list[Triangular]:
    """Propose a map for each mode. They are slow to fit, so rounds take the orderings in turn."""
    orderings = by_influence, oblique, in_model_order, by_cluster
    return orderings[sample.turn % len(orderings)](sample)


def by_influence(sample: WeightedSample) -> list[Triangular]:
    """Propose transports led by the coordinates that most affect the others' spread."""
    return _for_each_mode(sample, fit_triangular)


def in_model_order(sample: WeightedSample) -> list[Triangular]:
    """Propose transports in the model's own order, which lists parents before children."""
    return _for_each_mode(sample, partial(fit_triangular, ordering=as_given))


def oblique(sample: WeightedSample) -> list[Triangular]:
    """Propose transports led by an oblique direction, or else by the second most influential."""
    second = partial(fit_triangular, ordering=second_driver_first)
    return _for_each_mode(sample, lambda *data: fit_oblique(*data) or second(*data))


def by_cluster(sample: WeightedSample) -> list[Triangular]:
    """Propose a transport for each of a few clusters of the points."""
    return oblique(replace(sample, modes=fit_mixture(sample.x, sample.weights, CLUSTERS)))


def _for_each_mode(sample: WeightedSample, fit: MapFit) -> list[Triangular]:
    posterior, fitted = sample.posterior, []
    if posterior.size > MAX_SIZE:
        return []
    enough = BASE_POINTS + POINTS_PER_COORDINATE * posterior.size
    for shares in responsibilities(sample.modes, sample.x):
        rows = shares > LEAST_SHARE
        mass = (shares * sample.weights)[rows]
        if mass.sum() > LEAST_SHARE and effective_size(mass / mass.sum()) > enough:
            fitted.append(fit(posterior, sample.x[rows], mass))
            if posterior.has_integers:
                fitted.append(fitted[-1].widened(INTEGER_WIDENING))
    return fitted


def fit_triangular(
    posterior: Posterior, x: Array, weights: Array, ordering: Ordering = drivers_first
) -> Triangular:
    """Fit the transport: a table of the integers with few values, then the rest in an order."""
    weights, spans = weights / weights.sum(), np.ptp(np.rint(x), axis=0)
    is_tabulated = posterior.space.is_integer & (spans < MAX_LEVELS)
    is_factor = is_tabulated & (spans < len(kinds.LEVELS))
    tabulated, rest = np.flatnonzero(is_tabulated), np.flatnonzero(~is_tabulated)
    x = x.copy()
    x[:, tabulated] = np.rint(x[:, tabulated])
    centre, scale = robust_scale(x, weights)
    scale[tabulated] = np.maximum(scale[tabulated], 1.0)
    # A factor's standard values are 0, 1, 2 and so on, which its indicators test for.
    centre[is_factor], scale[is_factor] = x.min(axis=0)[is_factor], 1.0
    y = (x - centre) / scale

    order = np.r_[tabulated, rest[ordering(y[:, rest], weights)]].astype(int)
    atoms = Atoms(np.ascontiguousarray(y[:, order].T))
    levels = np.where(is_factor, spans, -1)[order].astype(int)
    fits = [
        fit_conditional(atoms, weights, Dictionary(levels, len(tabulated) + DRIVERS, coordinate))
        for coordinate in range(len(tabulated), len(order))
    ]
    table = None
    if tabulated.size:
        table = fit_table(posterior.rough_prior.restricted(tabulated), x[:, tabulated], weights)
    log_shapes = np.reshape(
        [fit_log_shape(fit.residuals, weights) for fit in fits], (-1, CELLS + 1)
    )
    return Triangular(
        order,
        centre[order],
        scale[order],
        table,
        tuple(fit.location for fit in fits),
        tuple(fit.log_scale for fit in fits),
        Shapes.with_floor(log_shapes, min(TAIL_SHARE, TOTAL_TAIL_SHARE / max(len(fits), 1))),
    )


def fit_oblique(posterior: Posterior, x: Array, weights: Array) -> Triangular | None:
    """Fit a transport led by the direction along which the spread changes, if that is oblique."""
    weights = weights / weights.sum()
    if posterior.has_integers or (driver := oblique_driver(x, weights)) is None:
        return None
    lead, direction = driver
    sheared = x.copy()
    sheared[:, lead] = x @ direction
    order = np.r_[lead, np.delete(np.arange(x.shape[1]), lead)]
    fitted = fit_triangular(posterior, sheared, weights, lambda *_: order)
    return replace(fitted, blend=direction[order[1:]])
