"""A stand-in for the prior. It says where to look for mass, and how far to step."""

from dataclasses import dataclass
from math import log

import numpy as np

from pymc_rdim.numerics import Array, Rng, log_student
from pymc_rdim.storage import stored

DF = 5.0  # Tails heavy enough to cover most priors'.
BOXED_SHARE = 0.98  # The rest lies outside the box, in case its edges were misjudged.


@stored("Independent")
@dataclass(frozen=True, eq=False)
class Independent:
    """Independent Student-t coordinates; those marked ``boxed`` are nearly uniform on ± scale."""

    centre: Array
    scale: Array
    boxed: Array

    def sample(self, rng: Rng, size: int) -> Array:
        """Return independent draws, one in each row."""
        z = rng.standard_t(DF, (size, len(self.centre)))
        uniform = rng.uniform(-1, 1, (size, self.boxed.sum()))
        inside = rng.random(uniform.shape) < BOXED_SHARE
        z[:, self.boxed] = np.where(inside, uniform, z[:, self.boxed])
        return self.centre + self.scale * z

    def log_density(self, x: Array) -> Array:
        """Return the log density of each row."""
        z = (x - self.centre) / self.scale
        parts = log_student(z**2, DF, 1)
        box = np.where(np.abs(z[:, self.boxed]) <= 1, log(BOXED_SHARE / 2), -np.inf)
        parts[:, self.boxed] = np.logaddexp(box, parts[:, self.boxed] + log(1 - BOXED_SHARE))
        return parts.sum(axis=1) - np.log(self.scale).sum()

    def gradient(self, x: Array) -> Array:
        """Return the gradient of the log density, but for the boxed coordinates."""
        z = (x - self.centre) / self.scale
        return np.where(self.boxed, 0.0, -(DF + 1) * z / (DF + z**2) / self.scale)


@dataclass(frozen=True, eq=False)
class RoughPrior(Independent):
    """Independent coordinates with about the prior's centres and scales.

    Attributes
    ----------
    unbounded : array of bool
        Coordinates whose prior may be improper, and gives no scale.
    draws : array, optional
        From a prior that independent coordinates cannot stand for, such as a mixture.
    """

    unbounded: Array
    draws: Array | None = None

    def restricted(self, coordinates: Array) -> "RoughPrior":
        """Return the marginal of some coordinates."""
        parts = self.centre, self.scale, self.boxed, self.unbounded
        centre, scale, boxed, unbounded = (part[coordinates] for part in parts)
        draws = None if self.draws is None else self.draws[:, coordinates]
        return RoughPrior(centre, scale, boxed, unbounded, draws)
