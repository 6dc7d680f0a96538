"""Which coordinates of a triangular map come first, so that the others' spread may follow them."""

from collections.abc import Callable

import numpy as np

from pymc_rdim.densities.basis.regression import least_squares
from pymc_rdim.densities.student.fit import fit_student, robust_scale
from pymc_rdim.numerics import Array

DRIVERS = 3  # Coordinates on which the others' regression coefficients may depend.
SMALL_SQUARE = 0.01  # Added to a squared residual, or the smallest would dominate its log.
BENT_SPREAD_WEIGHT = 0.3  # A spread that follows a square counts less than a funnel or a banana.
SMALL, TINY = 1e-12, 1e-300  # These keep a log and a ratio finite.

# A direction that is no coordinate.
LEAST_OBLIQUE_SIZE = 3  # It needs two others to have their radius measured.
OBLIQUE_SWEEPS, OBLIQUE_DF = 8, 8.0
MAX_LOG_SPREAD = 8  # Beyond it, the few points in a funnel's neck would take all the weight.
LEAST_EXPLAINED = 0.3  # Of the log radius's variance: with less, there is no funnel.
# The squared tangent of its angle to the nearest axis: with less, it is that axis.
LEAST_TILT = 0.02

# From standardised points and their weights, to an order of the columns.
Ordering = Callable[[Array, Array], Array]


def as_given(y: Array, weights: Array) -> Array:
    """Keep the model's order."""
    return np.arange(y.shape[1])


def drivers_first(y: Array, weights: Array) -> Array:
    """Put first the coordinates that best predict what a linear fit leaves of the others."""
    size = y.shape[1]
    if size < 2:
        return np.arange(size)
    # Each column's residual, given all the others, is its entry of the precision times y.
    fitted = fit_student(y, weights)
    residuals = fitted.whiten(y) @ np.linalg.inv(fitted.factor)
    residuals /= robust_scale(residuals, weights)[1]

    def standard(values: Array) -> Array:
        values = values - weights @ values
        return values / np.sqrt(weights @ values**2 + TINY)

    def explained(causes: Array, effects: Array) -> Array:
        return ((causes.T * weights) @ effects) ** 2

    soft = standard(np.arcsinh(y / 2))
    bend = standard(soft**2)
    shift, spread = standard(np.arcsinh(residuals)), standard(np.log(residuals**2 + SMALL_SQUARE))
    funnels, bananas = explained(soft, spread), explained(bend, shift)
    influence = funnels + bananas + BENT_SPREAD_WEIGHT * explained(bend, spread)
    on_others = influence.sum(axis=1) - np.diag(influence)
    drivers = np.argsort(-on_others)[:DRIVERS]
    return np.r_[drivers, np.setdiff1d(np.arange(size), drivers)]


def second_driver_first(y: Array, weights: Array) -> Array:
    """Swap the two most influential coordinates."""
    order = drivers_first(y, weights)
    return np.r_[order[1::-1], order[2:]]


def oblique_driver(x: Array, weights: Array) -> tuple[int, Array] | None:
    """Find the direction along which the spread changes, if there is one and it is oblique.

    In turn, the log radius across the direction is regressed on all coordinates, and the slopes
    become the direction. Return the nearest axis, and a direction whose entry for that is one.
    """
    if x.shape[1] < LEAST_OBLIQUE_SIZE:
        return None
    centre, scale = robust_scale(x, weights)
    y = (x - centre) / scale
    features = np.vstack([np.ones(len(y)), y.T])
    across, log_spread = y, np.zeros(len(y))
    for _ in range(OBLIQUE_SWEEPS):
        precision = weights * np.exp(-2 * log_spread.clip(-MAX_LOG_SPREAD, MAX_LOG_SPREAD))
        shape = fit_student(across, precision / precision.sum(), OBLIQUE_DF)
        log_radius = 0.5 * np.log(shape.squared_radius(across) + SMALL)
        log_radius -= weights @ log_radius
        slopes = least_squares(features, log_radius, weights)
        log_spread, lead = slopes @ features, int(np.abs(slopes[1:]).argmax())
        along, across = np.vstack([features[0], log_spread]), np.delete(y, lead, axis=1)
        across = across - (least_squares(along, across.T, precision) @ along).T
    direction = slopes[1:] / slopes[1 + lead]
    explained = weights @ log_spread**2 / (weights @ log_radius**2)
    if explained < LEAST_EXPLAINED or direction @ direction < 1 + LEAST_TILT:
        return None
    return lead, direction * (scale[lead] / scale)
