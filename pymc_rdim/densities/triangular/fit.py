"""Fitting a triangular transport to weighted points."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from pymc_rdim.densities.basis import features as kinds
from pymc_rdim.densities.basis.features import ONE, Atoms, Regression, atom
from pymc_rdim.densities.basis.regression import least_squares, select
from pymc_rdim.densities.basis.shapes import CELLS, GRID, LOG_STRETCH, NODES, STEP, Shapes
from pymc_rdim.densities.family import WeightedSample
from pymc_rdim.densities.student.fit import (
    fit_mixture,
    fit_student,
    responsibilities,
    robust_scale,
)
from pymc_rdim.densities.triangular.density import MAX_LOG_SCALE, Triangular
from pymc_rdim.densities.triangular.table import Table, row_codes
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, effective_size

MAX_LEVELS = 256  # An integer that ranges over more values is treated as continuous.
DRIVERS = 3  # Coordinates on which the others' regression coefficients may depend.
DENSE = 30
ROBUST_DF = 6.0
MAX_SIZE = 130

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
    return _for_each_mode(sample, partial(fit_triangular, ordering=_as_given))


def oblique(sample: WeightedSample) -> list[Triangular]:
    """Propose transports led by an oblique direction, or else by the second most influential."""
    second = partial(fit_triangular, ordering=_second_first)
    return _for_each_mode(sample, lambda *data: fit_oblique(*data) or second(*data))


def by_cluster(sample: WeightedSample) -> list[Triangular]:
    """Propose a transport for each of a few clusters of the points."""
    return oblique(replace(sample, modes=fit_mixture(sample.x, sample.weights, 3)))


def _for_each_mode(sample: WeightedSample, fit: MapFit) -> list[Triangular]:
    posterior, fitted = sample.posterior, []
    for shares in responsibilities(sample.modes, sample.x) if posterior.size <= MAX_SIZE else []:
        rows = shares > 0.01
        mass = (shares * sample.weights)[rows]
        if mass.sum() > 0.01 and effective_size(mass / mass.sum()) > 6 * posterior.size + 20:
            fitted.append(fit(posterior, sample.x[rows], mass))
            if posterior.has_integers:
                # A rare configuration's conditional is fitted to few points.
                fitted.append(fitted[-1].widened(1.3))
    return fitted


def fit_triangular(
    posterior: Posterior,
    x: Array,
    weights: Array,
    ordering: Callable[[Array, Array], Array] | None = None,
) -> Triangular:
    """Fit the transport. ``ordering`` orders the real coordinates, given their standard values."""
    weights = weights / weights.sum()
    values = np.rint(x)
    spans = np.ptp(values, axis=0)
    tabulated = np.flatnonzero(posterior.space.is_integer & (spans < MAX_LEVELS))
    rest = np.setdiff1d(np.arange(x.shape[1]), tabulated)
    x = x.copy()
    x[:, tabulated] = values[:, tabulated]
    centre, scale = robust_scale(x, weights)
    is_factor = np.isin(np.arange(x.shape[1]), tabulated) & (spans < len(kinds.LEVELS))
    scale[tabulated] = np.maximum(scale[tabulated], 1.0)
    centre[is_factor], scale[is_factor] = values.min(axis=0)[is_factor], 1.0
    y = (x - centre) / scale
    order = np.r_[tabulated, rest[(ordering or _driving_order)(y[:, rest], weights)]].astype(int)
    atoms = Atoms(np.ascontiguousarray(y[:, order].T))
    levels = np.where(is_factor, spans, -1)[order].astype(int)
    fits = [
        _conditional(atoms, j, weights, levels, len(tabulated) + DRIVERS)
        for j in range(len(tabulated), len(order))
    ]
    table = _table(posterior, tabulated, values[:, tabulated], weights) if tabulated.size else None
    log_shapes = np.array([_log_shape(fit[2], weights) for fit in fits]).reshape(-1, CELLS + 1)
    return Triangular(
        order,
        centre[order],
        scale[order],
        table,
        tuple(fit[0] for fit in fits),
        tuple(fit[1] for fit in fits),
        Shapes.with_floor(log_shapes, min(0.01, 0.02 / max(len(fits), 1))),
    )


def fit_oblique(posterior: Posterior, x: Array, weights: Array) -> Triangular | None:
    """Fit a transport led by the direction along which the spread changes, if that is oblique."""
    size, weights = x.shape[1], weights / weights.sum()
    if size < 3 or posterior.has_integers:
        return None
    centre, scale = robust_scale(x, weights)
    y = (x - centre) / scale
    features = np.vstack([np.ones(len(y)), y.T])
    across, log_spread = y, np.zeros(len(y))
    for _ in range(8):
        precision = weights * np.exp(-2 * log_spread.clip(-8, 8))
        shape = fit_student(across, precision / precision.sum(), 8.0)
        log_radius = 0.5 * np.log(shape.squared_radius(across) + 1e-12)
        log_radius -= weights @ log_radius
        slopes = least_squares(features, log_radius, weights)
        log_spread, lead = slopes @ features, int(np.abs(slopes[1:]).argmax())
        along, across = np.vstack([features[0], log_spread]), np.delete(y, lead, axis=1)
        across = across - (least_squares(along, across.T, precision) @ along).T
    mix = slopes[1:] / slopes[1 + lead]
    explained = weights @ log_spread**2 / (weights @ log_radius**2)
    if explained < 0.3 or mix @ mix < 1.02:
        return None
    mix *= scale[lead] / scale
    sheared = x.copy()
    sheared[:, lead] = x @ mix
    fitted = fit_triangular(
        posterior, sheared, weights, lambda y, _: np.r_[lead, np.delete(np.arange(size), lead)]
    )
    return replace(fitted, blend=mix[fitted.order[1:]])


def _as_given(y: Array, weights: Array) -> Array:
    return np.arange(y.shape[1])


def _second_first(y: Array, weights: Array) -> Array:
    order = _driving_order(y, weights)
    return np.r_[order[1::-1], order[2:]]


def _driving_order(y: Array, weights: Array) -> Array:
    """Put first the coordinates that best predict the size of the others' linear residuals."""
    size = y.shape[1]
    if size < 2:
        return np.arange(size)
    fitted = fit_student(y, weights)
    residuals = fitted.whiten(y) @ np.linalg.inv(fitted.factor)
    residuals /= robust_scale(residuals, weights)[1]

    def standard(values: Array) -> Array:
        values = values - weights @ values
        return values / np.sqrt(weights @ values**2 + 1e-300)

    soft = standard(np.arcsinh(y / 2))
    spread, bend = standard(np.log(residuals**2 + 0.01)), standard(soft**2)
    pairs = [(soft, spread, 1.0), (bend, standard(np.arcsinh(residuals)), 1.0), (bend, spread, 0.3)]
    influence = sum(share * ((a.T * weights) @ b) ** 2 for a, b, share in pairs)
    scores = np.sum(influence, axis=1) - np.diag(influence)
    drivers = np.argsort(-scores)[:DRIVERS]
    return np.r_[drivers, np.setdiff1d(np.arange(size), drivers)]


def _dictionaries(index: int, levels: Array, drivers: int) -> tuple[Array, Array]:
    """Return the candidate features for a coordinate's location and for its log scale."""

    def curves(i: int) -> list[int]:
        if levels[i] >= 0:
            return [atom(i, kind) for kind in kinds.LEVELS[: levels[i] + 1]]
        return [atom(i, kind) for kind in (kinds.SOFT, *kinds.BENDS, *kinds.STEPS)]

    def switches(i: int) -> list[int]:
        if levels[i] >= 0:
            return curves(i)[1:]
        return [atom(i, kind) for kind in (*kinds.STEPS, kinds.SOFT)]

    leading = range(min(index, drivers))
    recent = 24 if len(levels) <= DENSE else 2
    curved = [i for i in range(index) if i in leading or i >= index - recent // 2]
    linear = [atom(i, kinds.LINEAR) for i in range(index)]
    single = [(a, ONE) for i in curved for a in curves(i)]
    gates = [a for i in leading for a in switches(i)][:60]
    joint = [(a, b) for a in gates for b in gates if a // kinds.KINDS < b // kinds.KINDS][:300]
    location = [(ONE, ONE), *((a, ONE) for a in linear), *single, *joint]
    location += [(atom(i, kinds.SQUARE), ONE) for i in curved]
    location += [(a, b) for a in linear[-recent:] for b in gates]
    return np.array(location), np.array(
        [(ONE, ONE), *((linear[i], ONE) for i in leading), *single, *joint]
    )


def _conditional(
    atoms: Atoms, index: int, weights: Array, levels: Array, drivers: int
) -> tuple[Regression, Regression, Array]:
    """Regress one coordinate's location and log scale on the earlier ones, robustly."""
    y, count = atoms.standard[index], effective_size(weights)
    location_pairs, scale_pairs = _dictionaries(index, levels, drivers)
    location_features, scale_features = map(atoms.features, (location_pairs, scale_pairs))
    # Among many coordinates, regressing on all would add more noise than it removes.
    # So would regressing on one that an indicator may have switched off.
    forced = 1 + (index if len(levels) <= DENSE else min(index, drivers))
    forced = 1 if (levels >= 0).sum() > 2 else forced
    for_location, for_scale = np.arange(forced), np.arange(1)
    log_scale, standard = np.zeros(len(y)), y
    for sweep in range(7):
        precision = weights * np.exp(-2 * log_scale) / (ROBUST_DF + standard**2)
        precision /= precision.sum()
        if sweep in (2, 4):
            for_location = select(
                location_features, y, precision, forced, min(count, effective_size(precision))
            )
        location = least_squares(location_features[for_location], y, precision)
        residual = y - location @ location_features[for_location]
        for _ in range(2):
            # An M-estimate that takes long steps when the scale is far off.
            squared = (residual * np.exp(-log_scale)) ** 2
            working = log_scale + (np.log(squared + 0.2) + 0.31) / 1.1
            if sweep in (0, 2, 4):
                for_scale = select(scale_features, working, weights, 1, count, most=12)
            slopes = least_squares(scale_features[for_scale], working, weights)
            log_scale = (slopes @ scale_features[for_scale]).clip(-MAX_LOG_SCALE, MAX_LOG_SCALE)
        standard = residual * np.exp(-log_scale)
    return (
        Regression(location_pairs[for_location], location),
        Regression(scale_pairs[for_scale], slopes),
        standard,
    )


@cache
def _roughness() -> Array:
    differences = np.diff(np.eye(CELLS + 1), 3, axis=0)
    return differences.T @ differences


def _log_shape(residuals: Array, weights: Array) -> Array:
    """Estimate a log density on the grid by a penalised Poisson fit, smoothed as AIC prefers."""
    position = (np.arcsinh(residuals / 2).clip(GRID[0], GRID[-1]) - GRID[0]) / STEP
    count = effective_size(weights)
    counts = count * np.bincount(np.rint(position).astype(int), weights, CELLS + 1)
    # The penalty is on the departure from a nearly normal shape.
    offset = LOG_STRETCH - 10.5 * np.log1p(NODES**2 / 20)
    fitted, best = np.log(counts + 0.1), (np.inf, offset)
    counts += 1e-4
    for smoothing in (0.3, 10.0, 300.0, 1e4):
        penalty = smoothing * _roughness()
        for _ in range(6):
            expected = np.exp(fitted)
            curvature = np.diag(expected + 1e-6) + penalty
            slope = counts - expected - penalty @ (fitted - offset)
            fitted = fitted + np.linalg.solve(curvature, slope).clip(-4, 2)
        freedom = np.diag(np.linalg.inv(curvature)) @ expected
        score = np.exp(fitted).sum() - counts @ fitted + 1.5 * freedom
        best = min(best, (score, fitted), key=lambda pair: pair[0])
    return best[1]


def _table(posterior: Posterior, columns: Array, values: Array, weights: Array) -> Table:
    rough_prior, count = posterior.rough_prior, effective_size(weights)
    lowest, highest = values.min(axis=0), values.max(axis=0)
    centre, half = rough_prior.centre[columns], rough_prior.scale[columns]
    boxed = rough_prior.boxed[columns] & (half < MAX_LEVELS)
    margin = 3 + (highest - lowest) // 2
    lowest = np.where(boxed, np.minimum(lowest, np.ceil(centre - half)), lowest - margin)
    highest = np.where(boxed, np.maximum(highest, np.floor(centre + half)), highest + margin)
    widths = (highest - lowest + 1).astype(int)
    marginals = np.zeros((len(columns), widths.max()))
    floor = min(0.02, 0.1 / len(columns))
    for row, column, width in zip(marginals, (values - lowest).T, widths, strict=True):
        seen = np.bincount(column.astype(int), weights, width)
        smooth = np.convolve(np.pad(seen, 2), [1, 2, 3, 2, 1], "valid")
        blur = min(0.5, np.count_nonzero(seen) / count)
        row[:width] = (1 - blur) * seen + blur * smooth / smooth.sum() + floor / width
        row /= row.sum()
    _, first, labels = np.unique(row_codes(values), return_index=True, return_inverse=True)
    masses = np.bincount(labels, weights)
    # Good and Turing: what was seen about once says how much has not been seen.
    rare = masses**2 < 2.5 * np.bincount(labels, weights**2)
    unlisted = min(0.05 + 2 * masses[rare].sum(), 0.99) if len(columns) > 1 else 0.99
    return Table(values[first], (1 - unlisted) * masses, lowest, marginals)
