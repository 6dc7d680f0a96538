"""One coordinate of a triangular map, given the earlier ones: y = m + s · r.

In turn, m is fitted by least squares with a Student-t's weights, 1 / (s² (ν + r²)), and log s by
regressing a working response on features. Both choose their features from a dictionary. The density
of r is then a penalised Poisson regression on its histogram (Eilers and Marx, 1996).
"""

from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from pymc_rdim.densities.basis import features as kinds
from pymc_rdim.densities.basis.features import ONE, Atoms, Regression, atom, coordinate_of
from pymc_rdim.densities.basis.regression import least_squares, select
from pymc_rdim.densities.basis.shapes import CELLS, GRID, LOG_STRETCH, NODES, STEP
from pymc_rdim.densities.triangular.density import MAX_LOG_SCALE
from pymc_rdim.numerics import Array, effective_size

# The dictionary. Selection takes time in proportion to its length, so these limit it.
DENSE = 30  # Up to this many coordinates, each is regressed on all before it.
DENSE_RECENT, SPARSE_RECENT = 24, 2  # The latest, whose slopes may be gated; half may be curved.
MAX_GATES, MAX_JOINT = 60, 300
MAX_SCALE_FEATURES = 12

ROBUST_DF = 6.0
# Selection is slow, so only some sweeps select. The location waits until there is a scale.
SWEEPS, SCALE_SELECTIONS, LOCATION_SELECTIONS = 7, (0, 2, 4), (2, 4)
# For a standard normal r, log(r² + SOFTENING) has about this mean, and this slope in log s.
SOFTENING, NORMAL_MEAN, NORMAL_SLOPE = 0.2, -0.31, 1.1

# The residuals' shape. The penalty is on third differences of its departure from a Student-t.
PENALTY_ORDER, SHAPE_DF = 3, 20
SMOOTHINGS = 0.3, 10.0, 300.0, 1e4
FREEDOM_PRICE = 1.5  # Nats for a degree of freedom. AIC's is one, and tends to smooth too little.
NEWTON_STEPS, STEP_LIMITS = 6, (-4, 2)  # In log counts, where a step upwards overshoots sooner.
FIRST_COUNT, LEAST_COUNT, RIDGE = 0.1, 1e-4, 1e-6  # These keep an empty cell's fit finite.


class LocationScale(NamedTuple):
    """The regressions for m and log s, and the residuals r that they leave."""

    location: Regression
    log_scale: Regression
    residuals: Array


class Dictionary(NamedTuple):
    """The features of its earlier coordinates that one may be regressed on, as pairs of atoms.

    Attributes
    ----------
    levels : array of int
        For each coordinate that is a factor, its number of levels less one. Others have −1.
    drivers : int
        So many leading coordinates may *gate* others: multiply them by a step or an indicator.
    coordinate : int
        The one that is regressed.
    """

    levels: Array
    drivers: int
    coordinate: int

    @property
    def forced(self) -> int:
        """How many of the location's first features are taken regardless."""
        if np.count_nonzero(self.levels >= 0) > 2:
            # An indicator may have switched any of the others off.
            return 1
        # Among many coordinates, regressing on all would add more noise than it removes.
        return 1 + (self.coordinate if len(self.levels) <= DENSE else len(self._leading))

    def for_location(self) -> Array:
        """Return the constant and all linear terms first, then curves and gated slopes."""
        linear = [atom(i, kinds.LINEAR) for i in range(self.coordinate)]
        squares = [atom(i, kinds.SQUARE) for i in self._curved]
        gated = list(product(linear[-self._recent :], self._gates))
        return np.array([*_alone([ONE, *linear]), *self._nonlinear, *_alone(squares), *gated])

    def for_scale(self) -> Array:
        """Return the constant, the drivers' linear terms, and curves."""
        linear = [atom(i, kinds.LINEAR) for i in self._leading]
        return np.array([*_alone([ONE, *linear]), *self._nonlinear])

    @property
    def _leading(self) -> range:
        return range(min(self.coordinate, self.drivers))

    @property
    def _recent(self) -> int:
        return DENSE_RECENT if len(self.levels) <= DENSE else SPARSE_RECENT

    @property
    def _curved(self) -> list[int]:
        first_recent = self.coordinate - self._recent // 2
        return [i for i in range(self.coordinate) if i < self.drivers or i >= first_recent]

    @property
    def _gates(self) -> list[int]:
        return [number for i in self._leading for number in self._switches(i)][:MAX_GATES]

    @property
    def _nonlinear(self) -> list[tuple[int, int]]:
        """Curves in one coordinate, then products of two coordinates' gates."""
        curves = [number for i in self._curved for number in self._curves(i)]
        pairs = product(self._gates, repeat=2)
        joint = [(a, b) for a, b in pairs if coordinate_of(a) < coordinate_of(b)]
        return _alone(curves) + joint[:MAX_JOINT]

    def _curves(self, i: int) -> list[int]:
        if self.levels[i] >= 0:
            return [atom(i, kind) for kind in kinds.LEVELS[: self.levels[i] + 1]]
        return [atom(i, kind) for kind in (kinds.SOFT, *kinds.BENDS, *kinds.STEPS)]

    def _switches(self, i: int) -> list[int]:
        if self.levels[i] >= 0:
            return self._curves(i)[1:]
        return [atom(i, kind) for kind in (*kinds.STEPS, kinds.SOFT)]


def _alone(atoms: list[int]) -> list[tuple[int, int]]:
    return [(number, ONE) for number in atoms]


def fit_conditional(atoms: Atoms, weights: Array, dictionary: Dictionary) -> LocationScale:
    """Regress one coordinate's location and log scale on the earlier ones, robustly."""
    y, count = atoms.standard[dictionary.coordinate], effective_size(weights)
    location_pairs, scale_pairs = dictionary.for_location(), dictionary.for_scale()
    location_features, scale_features = map(atoms.features, (location_pairs, scale_pairs))
    for_location, for_scale = np.arange(dictionary.forced), np.arange(1)
    log_scale, residuals = np.zeros(len(y)), y
    for sweep in range(SWEEPS):
        precision = weights * np.exp(-2 * log_scale) / (ROBUST_DF + residuals**2)
        precision /= precision.sum()
        if sweep in LOCATION_SELECTIONS:
            points = min(count, effective_size(precision))
            for_location = select(location_features, y, precision, dictionary.forced, points)
        location = least_squares(location_features[for_location], y, precision)
        errors = y - location @ location_features[for_location]
        for _ in range(2):
            working = _working_log_scale(errors, log_scale)
            if sweep in SCALE_SELECTIONS:
                for_scale = select(scale_features, working, weights, 1, count, MAX_SCALE_FEATURES)
            slopes = least_squares(scale_features[for_scale], working, weights)
            log_scale = (slopes @ scale_features[for_scale]).clip(-MAX_LOG_SCALE, MAX_LOG_SCALE)
        residuals = errors * np.exp(-log_scale)
    return LocationScale(
        Regression(location_pairs[for_location], location),
        Regression(scale_pairs[for_scale], slopes),
        residuals,
    )


def _working_log_scale(errors: Array, log_scale: Array) -> Array:
    """Return the response of an M-estimate that takes long steps when the scale is far off."""
    squares = (errors * np.exp(-log_scale)) ** 2
    return log_scale + (np.log(squares + SOFTENING) - NORMAL_MEAN) / NORMAL_SLOPE


def fit_log_shape(residuals: Array, weights: Array) -> Array:
    """Estimate a log density on the grid of `Shapes`, with the smoothing that scores best."""
    position = (np.arcsinh(residuals / 2).clip(GRID[0], GRID[-1]) - GRID[0]) / STEP
    counts = effective_size(weights) * np.bincount(
        np.rint(position).astype(int), weights, CELLS + 1
    )
    student = LOG_STRETCH - (SHAPE_DF + 1) / 2 * np.log1p(NODES**2 / SHAPE_DF)
    fitted, best = np.log(counts + FIRST_COUNT), (np.inf, student)
    counts += LEAST_COUNT
    for smoothing in SMOOTHINGS:
        penalty = smoothing * _roughness()
        for _ in range(NEWTON_STEPS):
            expected = np.exp(fitted)
            curvature = np.diag(expected + RIDGE) + penalty
            slope = counts - expected - penalty @ (fitted - student)
            fitted = fitted + np.linalg.solve(curvature, slope).clip(*STEP_LIMITS)
        freedom = np.diag(np.linalg.inv(curvature)) @ expected
        score = np.exp(fitted).sum() - counts @ fitted + FREEDOM_PRICE * freedom
        best = min(best, (score, fitted), key=lambda pair: pair[0])
    return best[1]


@cache
def _roughness() -> Array:
    differences = np.diff(np.eye(CELLS + 1), PENALTY_ORDER, axis=0)
    return differences.T @ differences
