"""A density whose draws are screened by a cheap stand-in for a costly posterior.

With a base density g and a surrogate s for the normalised π, a draw from g passes with probability
clip(s / g, floor, ceiling) / ceiling. So h ∝ g · clip(s / g, floor, ceiling), which is near π, and
no call is spent on a draw that the surrogate rejects: the idea of delayed acceptance (Christen and
Fox, 2005).
"""

from dataclasses import dataclass

import numpy as np

from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.exact.proposals import Density
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.storage import stored

# The screen thins a region at most this much, which bounds the harm where the surrogate is wrong.
LOWEST_RATIO = 0.3
CAUTION = 2.0  # Standard deviations among the surrogate's fits, by which it is raised.
FADE = 2  # Nats below the edge, over which the screen ceases to thin.
BLOCK_ROWS = 256  # A block's bumps fit in the cache.
SPARE_FACTOR, SPARE_DRAWS = 1.05, 16  # So that one batch from the base is usually enough.
CENTRE_SECONDS = 1e-8


def kernel(z: Array, centres: Array) -> Array:
    """Return Gaussian bumps of unit width, with shape (row, centre)."""
    exponent = z @ centres.T
    exponent -= 0.5 * (centres**2).sum(axis=1)
    exponent -= 0.5 * (z**2).sum(axis=1)[:, None]
    return np.exp(exponent, out=exponent)


@stored("Surrogate")
@dataclass(frozen=True, eq=False)
class Surrogate:
    """A high estimate of the normalised log posterior: a trend, plus Gaussian bumps.

    Each column of ``coefficients`` is a fit to resampled data. Where they disagree, the estimate
    is raised, as too much envelope costs only calls.
    """

    trend: Density
    metric: StudentT
    centres: Array
    coefficients: Array

    def __call__(self, x: Array) -> Array:
        """Return the estimate at each row."""
        blocks = np.array_split(self.metric.whiten(x), len(x) // BLOCK_ROWS + 1)
        fits = np.concatenate([kernel(z, self.centres) @ self.coefficients for z in blocks])
        return self.trend.log_density(x) + fits.mean(axis=1) + CAUTION * fits.std(axis=1)


@stored("Screened")
@dataclass(frozen=True, eq=False)
class Screened(Density):
    """The density proportional to ``base`` times a chance that follows surrogate / base.

    The mean chance is a Monte Carlo estimate. Its error scales h by a constant, which c absorbs,
    so it reaches only the evidence. Below a log trend of ``edge``, the screen is trusted less.
    """

    base: Density
    surrogate: Surrogate
    edge: float
    log_ceiling: float
    log_mean_chance: float

    @property
    def cost(self) -> float:
        """A rough count of seconds to evaluate one point."""
        return self.base.cost + CENTRE_SECONDS * len(self.surrogate.centres)

    def __str__(self) -> str:
        return f"{self.base}, screened"

    def log_chance(self, x: Array, log_base: Array) -> Array:
        """Return the log probability that a draw from the base passes."""
        log_ratio = np.nan_to_num(self.surrogate(x) - log_base)
        # Few points were seen far out, so the surrogate may not thin the tails.
        remoteness = (self.surrogate.trend.log_density(x) - self.edge).clip(-FADE, 0) / -FADE
        floor = np.log(LOWEST_RATIO) * (1 - remoteness)
        return log_ratio.clip(floor, self.log_ceiling) - self.log_ceiling

    def sample(self, rng: Rng, size: int) -> Array:
        """Return independent draws, one in each row."""
        kept, missing = [], size
        while missing > 0:
            count = int(SPARE_FACTOR * missing / np.exp(self.log_mean_chance)) + SPARE_DRAWS
            x = self.base.sample(rng, count)
            log_uniform = -rng.standard_exponential(len(x))
            kept.append(x[log_uniform < self.log_chance(x, self.base.log_density(x))])
            missing -= len(kept[-1])
        return np.concatenate(kept)[:size]

    def log_density(self, x: Array) -> Array:
        """Return the log density of each row."""
        log_base = self.base.log_density(x)
        return log_base + self.log_chance(x, log_base) - self.log_mean_chance
