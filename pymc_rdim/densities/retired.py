"""A density in other linear coordinates."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_rdim.densities.mixture import Density
from pymc_rdim.numerics import Array, Rng


@dataclass(frozen=True, eq=False)
class Linear:
    """The density of ``origin + basis @ z``, where z follows ``base``.

    Only envelopes that were stored in version 1 hold it.
    """

    base: Density
    origin: Array
    basis: Array

    @property
    def cost(self) -> float:
        """A rough count of seconds to evaluate one point."""
        return self.base.cost + 1e-10 * self.basis.size

    @cached_property
    def _inverse(self) -> tuple[Array, float]:
        return np.linalg.inv(self.basis), float(np.linalg.slogdet(self.basis)[1])

    def sample(self, rng: Rng, size: int) -> Array:
        """Return independent draws, one in each row."""
        return self.origin + self.base.sample(rng, size) @ self.basis.T

    def log_density(self, x: Array) -> Array:
        """Return the log density of each row."""
        inverse, log_volume = self._inverse
        return self.base.log_density((x - self.origin) @ inverse.T) - log_volume
