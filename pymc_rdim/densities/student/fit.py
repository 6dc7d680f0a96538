"""Student-t densities, and mixtures of them, fitted to weighted points.

A step of EM gives each point the pull u = w / (ν + r²), for its weight w and Mahalanobis radius r:

    mean = Σ u x / Σ u,   scale matrix = Σ u (x − mean)(x − mean)ᵀ / Σ u.

Dividing by Σ u leaves the fixed point as it is, and reaches it sooner (Kent, Tyler and Vardi,
1994). A mixture grows by cutting parts in two while that helps, and is finished by EM (Peel and
McLachlan, 2000).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_rdim.densities.family import WeightedSample
from pymc_rdim.densities.mixture import Mixture
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.numerics import Array, effective_size, log_student, log_sum_exp, weighted_quantile

DEGREES = (1.0, 1.5, 2.2, 3.3, 5.0, 8.0, 13.0, 22.0, 40.0, 80.0, 200.0, 1000.0)
FIRST_DF = 5.0  # Heavy enough that outliers do not steer the first steps.
MIXTURE_DF = 8.0  # Each part of a mixture keeps tails that reach past the points it was fitted to.
# An envelope needs no converged fit, so these few steps are taken in place of a test.
EM_STEPS, SCALE_STEPS, MIXTURE_SWEEPS = 3, 6, 5
RADIUS_BINS = 128
DECILES, DECILE_RANGE = (0.1, 0.5, 0.9), 2.56  # A standard normal's outer two are this far apart.
LEAST_SCALE = 1e-13, 1e-100  # Relative and absolute, for a column that does not vary.
RIDGE, SMALL, TINY = 1e-9, 1e-12, 1e-300  # These keep a matrix definite, and a log or ratio finite.

# Cuts. Halving a Gaussian along any axis loses this much log likelihood.
GAUSSIAN_SPLIT = -0.5 * np.log(1 - 2 / np.pi) - np.log(2)
LEAST_GAIN = 0.02  # Nats for each point, beyond that, to pay for one more part in every trial.
MASS_POWER = 0.3  # Thin tails matter to an envelope by more than their mass.
RADIUS_BOUND = 3  # Squared radii stop at this times size + 2, or a few far points decide the cut.
CORE_RADIUS = 0.1  # Added to a squared radius under a log, so that no point at the centre does.
BASE_HALF = 8  # Effective points that each half needs, with two more for each coordinate.

# A part is fitted only to the points that it has some share in, which saves time.
PART_SHARE, MODE_SHARE = 1e-3, 1e-6
LEAST_MODE_POINTS, LEAST_MODE_WEIGHT = 10, 1e-4  # A mode that few trials reach is kept as it is.


def robust_scale(x: Array, weights: Array) -> tuple[Array, Array]:
    """Return each column's median and a standard deviation that heavy tails do not upset."""
    low, centre, high = weighted_quantile(x, weights, DECILES)
    relative, absolute = LEAST_SCALE
    return centre, np.maximum((high - low) / DECILE_RANGE, relative * np.abs(centre) + absolute)


def fit_student(
    x: Array, weights: Array | None = None, most_df: float = np.inf, steps: int = 2
) -> StudentT:
    """Fit one Student-t from scratch, choosing its tails ``steps`` times."""
    weights = np.ones(len(x)) if weights is None else weights
    centre, scale = robust_scale(x, weights)
    density = StudentT(centre, np.diag(scale), FIRST_DF)
    for _ in range(steps):
        for _ in range(EM_STEPS):
            density = _em_step(density, x, weights)
        density = _best_tails(density, x, weights, most_df)
    return density


def refit_student(old: StudentT, x: Array, weights: Array) -> StudentT:
    """Move a density towards the points, only as far as their number justifies."""
    return _best_tails(_em_step(old, x, weights, shrink=True), x, weights, np.inf)


def _em_step(old: StudentT, x: Array, weights: Array, shrink: bool = False) -> StudentT:
    """Take one step of EM, in the old density's frame so that conditioning never matters."""
    z, size, count = old.whiten(x), x.shape[1], effective_size(weights)
    pull = weights / (old.df + _squared_lengths(z))
    pull /= pull.sum()
    mean = pull @ z
    z -= mean
    scatter = (z.T * pull) @ z
    variance = np.trace(scatter) / size
    sphere = (variance + SMALL) * np.eye(size)
    # Too few points leave the scatter singular, so it is mixed with the old shape.
    old_share = RIDGE + (size / (size + count) if count < 2 * size else 0.0)
    if shrink:
        # Trust a departure from the old frame as far as it exceeds the noise: in the scatter by
        # Ledoit and Wolf's rule (2004), and in the mean by James and Stein's (1961).
        noise = variance**2 * (size + 2) * (size - 1) / count
        old_share = max(old_share, min(1.0, noise / (((scatter - sphere) ** 2).sum() + TINY)))
        mean *= max(0.0, 1 - variance * size / count / (mean @ mean + TINY))
    root = np.linalg.cholesky((1 - old_share) * scatter + old_share * sphere)
    return StudentT(old.mean + old.factor @ mean, old.factor @ root, old.df).resolvable()


def _squared_lengths(z: Array) -> Array:
    return np.einsum("ij,ij->i", z, z)


def _best_tails(density: StudentT, x: Array, weights: Array, most: float) -> StudentT:
    """Choose the degrees of freedom, each with the scale that suits it."""
    # The likelihood depends on the radii alone, so a histogram of them is enough.
    logs = np.log(density.squared_radius(x) + SMALL)
    mass, edges = np.histogram(logs, RADIUS_BINS, weights=weights / weights.sum())
    squares, size, fits = np.exp((edges[1:] + edges[:-1]) / 2), x.shape[1], []
    for df in (df for df in DEGREES if df <= most):
        variance = 1.0
        for _ in range(SCALE_STEPS):
            pull = mass / (df + squares / variance)
            variance = pull @ squares / pull.sum() / size
        likelihood = mass @ log_student(squares / variance, df, size) - size / 2 * np.log(variance)
        fits.append((likelihood, df, variance))
    _, df, variance = max(fits)
    return density.widened(np.sqrt(variance), df)


def student_mixture(sample: WeightedSample) -> list[StudentT]:
    """Propose the parts of a Student-t mixture that starts from one for each mode."""
    seeds, (x, weights) = students_of(sample.modes), sample.shortfall or (sample.x, sample.weights)
    return students_of(fit_mixture(x, weights, sample.most_parts + len(seeds), seeds))


def fit_mixture(
    x: Array,
    weights: Array,
    most: int,
    seeds: Sequence[StudentT] = (),
    sweeps: int = MIXTURE_SWEEPS,
) -> Mixture:
    """Fit a Student-t mixture, by cutting while the points are not elliptical, then by EM."""
    cells = [_Cell.fitted(x, weights, rows) for rows in _seeded_rows(x, weights, seeds)]
    while len(cells) < most:
        index = int(np.argmax([cell.priority for cell in cells]))
        if cells[index].priority <= 0:
            break
        cut = cells.pop(index)
        halves = cut.rows[cut.side], cut.rows[~cut.side]
        cells += [_Cell.fitted(x, weights, rows, cut.density) for rows in halves]
    mixture = Mixture.of((weights[cell.rows].sum(), cell.density) for cell in cells)
    if len(cells) > 1:
        for sweep in range(1, sweeps + 1):
            mixture = _em_sweep(mixture, x, weights, fits_tails=sweep == sweeps)
    return mixture


def _seeded_rows(x: Array, weights: Array, seeds: Sequence[StudentT]) -> list[Array]:
    """Return the rows that are nearest to each seed, where enough are, or else all as one."""
    groups = []
    if len(seeds) > 1:
        nearest = np.argmax([seed.log_density(x) for seed in seeds], axis=0)
        groups = [np.flatnonzero(nearest == k) for k in np.unique(nearest)]
    enough = [rows for rows in groups if _effective_points(weights[rows]) > x.shape[1] + 2]
    return enough or [np.arange(len(x))]


def _effective_points(mass: Array) -> float:
    return effective_size(mass / mass.sum())


class _Cell(NamedTuple):
    """Some rows with their Student-t, one side of their best cut, and what that cut is worth."""

    rows: Array
    density: StudentT
    side: Array
    priority: float

    @classmethod
    def fitted(
        cls, x: Array, weights: Array, rows: Array, parent: StudentT | None = None
    ) -> "_Cell":
        mass = weights[rows].sum()
        x, weights = x[rows], weights[rows] / mass
        if parent is None:
            density = fit_student(x, weights, MIXTURE_DF)
        else:
            density = _em_step(_em_step(parent, x, weights), x, weights)
        gain, side = _best_cut(density, x, weights)
        return cls(rows, density, side, (gain - LEAST_GAIN) * mass**MASS_POWER)


def _best_cut(density: StudentT, x: Array, weights: Array) -> tuple[float, Array]:
    """Find the cut that most improves on one ellipsoid; return its gain by AIC, and one side."""
    size, weights, z = x.shape[1], weights / weights.sum(), density.whiten(x)
    bound = RADIUS_BOUND * (size + 2)
    z *= np.minimum(1, np.sqrt(bound / (_squared_lengths(z) + TINY)))[:, None]
    parameters = (size + 1) * (size + 2) / 2
    whole, best = _log_volume(z, weights), (-np.inf, np.zeros(len(x), bool))
    for direction in _cut_directions(density, z, weights):
        position = z @ direction
        side = position > weights @ position
        halves = [np.where(side, weights, 0.0), np.where(side, 0.0, weights)]
        if min(half.sum() for half in halves) <= SMALL:
            continue
        counts = [_effective_points(half) for half in halves]
        if min(counts) < BASE_HALF + 2 * size:
            continue
        gain = whole + sum(h.sum() * (np.log(h.sum()) - _log_volume(z, h)) for h in halves)
        gain -= GAUSSIAN_SPLIT + parameters / sum(counts)
        best = max(best, (gain, side), key=lambda pair: pair[0])
    return best


def _cut_directions(density: StudentT, z: Array, weights: Array) -> list[Array]:
    """Return the directions of skew, of the least and the most kurtosis, and of the long axis."""
    squares = _squared_lengths(z)
    logs = np.log(squares + CORE_RADIUS)
    skew = (weights * (logs - weights @ logs)) @ z
    by_kurtosis = np.linalg.eigh((z.T * (weights * squares)) @ z)[1]
    return [skew, by_kurtosis[:, 0], by_kurtosis[:, -1], np.linalg.svd(density.factor)[2][0]]


def _log_volume(z: Array, weights: Array) -> float:
    centred = z - weights @ z / weights.sum()
    scatter = (centred.T * weights) @ centred / weights.sum()
    return 0.5 * np.linalg.slogdet(scatter + RIDGE * np.eye(z.shape[1]))[1]


def _em_sweep(mixture: Mixture, x: Array, weights: Array, fits_tails: bool) -> Mixture:
    parts = []
    for density, shares in zip(students_of(mixture), responsibilities(mixture, x), strict=True):
        rows = np.flatnonzero(shares > PART_SHARE)
        mass = shares[rows] * weights[rows]
        if mass.sum() > SMALL and _effective_points(mass) > x.shape[1] + 2:
            density = _em_step(density, x[rows], mass / mass.sum())
            density = _best_tails(density, x[rows], mass, MIXTURE_DF) if fits_tails else density
        parts.append((max(mass.sum(), SMALL), density))
    return Mixture.of(parts)


def refit_modes(modes: Mixture, x: Array, weights: Array) -> Mixture:
    """Move each mode's Student-t towards its share of the points."""
    parts = []
    for mode, shares in zip(students_of(modes), responsibilities(modes, x), strict=True):
        mass = shares * weights
        if mass.sum() > SMALL and _effective_points(mass) > LEAST_MODE_POINTS:
            rows = mass > MODE_SHARE * mass.mean()
            mode = refit_student(mode, x[rows], mass[rows] / mass[rows].sum())
        parts.append((max(mass.sum(), LEAST_MODE_WEIGHT), mode))
    return Mixture.of(parts)


def responsibilities(mixture: Mixture, x: Array) -> Array:
    """Return each component's share of each point, with shape (component, row)."""
    parts = mixture.log_parts(x)
    return np.exp(parts - log_sum_exp(parts, axis=0))


def students_of(mixture: Mixture) -> list[StudentT]:
    """Return the components that are Student-t densities."""
    return [part for part in mixture.components if isinstance(part, StudentT)]
