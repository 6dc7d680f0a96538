"""Fitting a surrogate to a costly posterior. Its values say far more than their weights do.

log π, less a trend with the modes' shape, is fitted by ridge regression on Gaussian bumps at some
trials: β minimises Σ importance · (residual − K β)² + λ |β|². Held-out trials choose the bumps'
width and λ. Refits to random subsets show where the surrogate is unsure, as in bagging (Breiman,
1996).
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymc_rdim.densities.mixture import Mixture
from pymc_rdim.densities.pool import Pool
from pymc_rdim.densities.screened.density import Screened, Surrogate, kernel
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.exact.proposals import Density
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng, weighted_quantile

LEAST_SECONDS = 2e-3  # A cheaper call costs less than screening it.
MOST_COORDINATES = 30  # In more, these few bumps cannot fill the space.

TREND_DF = 8.0  # Far from every bump the surrogate is the trend, so its tails are heavy.
MAX_CENTRES, MAX_ROWS = 500, 5000  # The fit's arithmetic grows as rows × centres².
ROWS_PER_CENTRE, LEAST_TESTS = 3, 60  # With fewer, a fit or its test would be mostly noise.
# A trial matters less as π falls below the base, by this power, and not at all past so many nats.
IMPORTANCE_POWER, DEEPEST = 0.4, 12
WIDTHS = np.array([1.0, 1.8])  # Of the bumps, in typical radii of a draw.
RIDGES = 10.0 ** np.arange(-13, -3)  # Of the Gram matrix's largest eigenvalue.
MAX_MISS = 3  # Nats. A larger error counts as this, so that a few do not choose the fit.
RESAMPLES, RESAMPLED_SHARE = 6, 0.7

# The ceiling covers π over the base for this share of π. A higher one passes fewer draws.
CEILING_QUANTILE, LOG_CEILINGS = 0.99, (np.log(2.5), np.log(8))
EDGE_QUANTILE = 0.1  # This share of π lies beyond the edge.
# Draws for the mean chance: to compare envelopes, and for the evidence of the one that is kept.
ROUGH_DRAWS, NORMALISING_DRAWS = 4000, 60_000


class _Bumps(NamedTuple):
    """Bumps of one width, their weighted values at the fitted rows, and their best ridge."""

    metric: StudentT
    centres: Array
    features: Array
    ridge: float
    error: float


@dataclass(frozen=True, eq=False)
class _Residuals:
    """log π less the trend at each trial, with ``rows`` to fit and ``tests`` to judge by."""

    x: Array
    values: Array
    importance: Array
    rows: Array
    tests: Array

    @property
    def _targets(self) -> Array:
        return self.values[self.rows] * np.sqrt(self.importance[self.rows])

    def bumps(self, metric: StudentT) -> _Bumps:
        """Place bumps that are standard in a metric, and try every ridge by one decomposition."""
        z, rows, tests = metric.whiten(self.x), self.rows, self.tests
        centres = z[rows[: min(MAX_CENTRES, len(rows) // ROWS_PER_CENTRE)]]
        features = kernel(z[rows], centres) * np.sqrt(self.importance[rows])[:, None]
        eigenvalues, vectors = np.linalg.eigh(features.T @ features)
        projected, ridges = vectors.T @ (features.T @ self._targets), eigenvalues[-1] * RIDGES
        solutions = vectors @ (projected[:, None] / (np.abs(eigenvalues)[:, None] + ridges))
        misses = kernel(z[tests], centres) @ solutions - self.values[tests, None]
        errors = self.importance[tests] @ np.abs(misses).clip(max=MAX_MISS)
        return _Bumps(metric, centres, features, ridges[errors.argmin()], errors.min())

    def resampled_fits(self, bumps: _Bumps, rng: Rng) -> Array:
        """Return a column of coefficients for each of some random subsets of the rows."""
        features, fits = bumps.features, []
        for kept in rng.random((RESAMPLES, len(self.rows))) < RESAMPLED_SHARE:
            gram = features[kept].T @ features[kept] + bumps.ridge * np.eye(len(bumps.centres))
            fits.append(np.linalg.solve(gram, features[kept].T @ self._targets[kept]))
        return np.column_stack(fits)


def is_screenable(posterior: Posterior) -> bool:
    """Say whether calls are costly, and the posterior continuous and small enough to regress."""
    is_smooth = not (posterior.has_integers or posterior.is_noisy)
    return is_smooth and posterior.cost >= LEAST_SECONDS and posterior.size <= MOST_COORDINATES


def fit_screen(
    base: Density, modes: Mixture, metric: StudentT, pool: Pool, rng: Rng
) -> Screened | None:
    """Fit a screen to the pool's log densities; the result is only roughly normalised."""
    students = ((w, part) for w, part in modes.parts() if isinstance(part, StudentT))
    trend = Mixture.of((w, part.widened(1, TREND_DF)) for w, part in students)
    logp = pool.logp - pool.log_evidence
    shortfall = logp - pool.log_density(base)
    importance = _importance(logp, shortfall)
    rows = rng.permutation(np.flatnonzero(importance > 0))[:MAX_ROWS]
    rows, tests = rows[~pool.held_out[rows]], rows[pool.held_out[rows]]
    if len(tests) < LEAST_TESTS:
        return None

    residuals = _Residuals(pool.x, logp - pool.log_density(trend), importance, rows, tests)
    widths = np.sqrt(pool.x.shape[1] + 2) * WIDTHS
    choices = [residuals.bumps(metric.widened(width, metric.df)) for width in widths]
    bumps = min(choices, key=lambda choice: choice.error)
    surrogate = Surrogate(trend, bumps.metric, bumps.centres, residuals.resampled_fits(bumps, rng))

    # Only the held-out trials are left to judge a surrogate.
    pool.fresh[:] = False
    unseen, weights = pool.validation()
    ceiling = np.clip(
        weighted_quantile(shortfall[unseen], weights, CEILING_QUANTILE), *LOG_CEILINGS
    )
    edge = weighted_quantile(pool.log_density(trend)[unseen], weights, EDGE_QUANTILE)
    screen = Screened(base, surrogate, float(edge), float(ceiling), log_mean_chance=0.0)
    return normalised(screen, rng, ROUGH_DRAWS)[0]


def _importance(logp: Array, shortfall: Array) -> Array:
    """Weigh trials: the fit matters where π is high, and not far below the base."""
    importance = np.exp(IMPORTANCE_POWER * np.minimum(shortfall, 0))
    depth = np.maximum(np.median(logp) - logp, 0)
    return np.where(shortfall > -DEEPEST, importance / (1 + depth / 2), 0.0)


def normalised(
    screen: Screened, rng: Rng, draws: int = NORMALISING_DRAWS
) -> tuple[Screened, float]:
    """Estimate the mean chance with no call to the model; also return its relative error."""
    x = screen.base.sample(rng, draws)
    chance = np.exp(screen.log_chance(x, screen.base.log_density(x)))
    error = float(chance.std() / chance.mean() / np.sqrt(draws))
    return replace(screen, log_mean_chance=float(np.log(chance.mean()))), error
