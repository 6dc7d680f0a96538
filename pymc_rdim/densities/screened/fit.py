"""Fitting a surrogate to a costly posterior. Its values say far more than their weights do."""

from dataclasses import replace

import numpy as np

from pymc_rdim.densities.mixture import Mixture
from pymc_rdim.densities.pool import Pool
from pymc_rdim.densities.screened.density import Screened, Surrogate, kernel
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.exact.proposals import Density
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Rng, weighted_quantile

MAX_CENTRES, MAX_ROWS, RESAMPLES = 500, 5000, 6
NORMALISING_DRAWS = 60_000
LEAST_SECONDS = 2e-3  # A cheaper call costs less than screening it.
MOST_COORDINATES = 30


def is_screenable(posterior: Posterior) -> bool:
    """Say whether calls are costly, and the posterior continuous and small enough to regress."""
    is_smooth = not (posterior.has_integers or posterior.is_noisy)
    return is_smooth and posterior.cost >= LEAST_SECONDS and posterior.size <= MOST_COORDINATES


def fit_screen(
    base: Density, modes: Mixture, metric: StudentT, pool: Pool, rng: Rng
) -> Screened | None:
    """Fit kernel ridge regression to the pool's log densities; the result is not yet normalised."""
    trend = Mixture.of((w, t.widened(1, 8.0)) for w, t in modes.parts() if isinstance(t, StudentT))
    logp = pool.logp - pool.log_evidence
    # The fit matters where the base proposes and the posterior is not far below it.
    shortfall = logp - pool.log_density(base)
    importance = np.exp(0.4 * np.minimum(shortfall, 0)) * (shortfall > -12)
    importance /= 1 + np.maximum(np.median(logp) - logp, 0) / 2
    rows = rng.permutation(np.flatnonzero(importance > 0))[:MAX_ROWS]
    rows, tests = rows[~pool.held_out[rows]], rows[pool.held_out[rows]]
    if len(tests) < 60:
        return None
    residual, root = logp - pool.log_density(trend), np.sqrt(importance[rows])
    choices = []
    for width in np.sqrt(pool.x.shape[1] + 2) * np.array([1.0, 1.8]):
        wide = metric.widened(width, metric.df)
        z = wide.whiten(pool.x)
        centres = z[rows[: min(MAX_CENTRES, len(rows) // 3)]]
        features = kernel(z[rows], centres) * root[:, None]
        values, vectors = np.linalg.eigh(features.T @ features)
        projected = vectors.T @ (features.T @ (residual[rows] * root))
        ridges = values[-1] * 10.0 ** np.arange(-13, -3)
        solutions = vectors @ (projected[:, None] / (np.abs(values)[:, None] + ridges))
        misses = kernel(z[tests], centres) @ solutions - residual[tests, None]
        errors = importance[tests] @ np.abs(misses).clip(max=3)
        choices.append((errors.min(), ridges[errors.argmin()], wide, centres, features))
    _, ridge, wide, centres, features = min(choices, key=lambda choice: choice[0])
    fits = []
    for kept in rng.random((RESAMPLES, len(rows))) < 0.7:
        gram = features[kept].T @ features[kept] + ridge * np.eye(len(centres))
        fits.append(np.linalg.solve(gram, features[kept].T @ (residual[rows] * root)[kept]))
    surrogate = Surrogate(trend, wide, centres, np.column_stack(fits))
    # Only the held-out trials are left to judge a surrogate.
    pool.fresh[:] = False
    unseen, weights = pool.validation()
    ceiling = float(
        np.clip(weighted_quantile(shortfall[unseen], weights, 0.99), np.log(2.5), np.log(8))
    )
    edge = float(weighted_quantile(pool.log_density(trend)[unseen], weights, 0.1))
    return normalised(Screened(base, surrogate, edge, ceiling, 0.0), rng, 4000)[0]


def normalised(
    screen: Screened, rng: Rng, draws: int = NORMALISING_DRAWS
) -> tuple[Screened, float]:
    """Estimate the mean chance with no call to the model; also return its relative error."""
    x = screen.base.sample(rng, draws)
    chance = np.exp(screen.log_chance(x, screen.base.log_density(x)))
    error = float(chance.std() / chance.mean() / np.sqrt(draws))
    return replace(screen, log_mean_chance=float(np.log(chance.mean()))), error
