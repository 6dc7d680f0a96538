"""Densities that nothing fits any longer, but that stored envelopes of version 1 hold."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_rdim.densities.basis.features import Atoms, Regression
from pymc_rdim.exact.proposals import Density
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.storage import stored

LEAST_ODDS = 0.01  # Shared among all levels and groups, so that none is impossible.


@stored("Linear")
@dataclass(frozen=True, eq=False)
class Linear(Density):
    """The density of ``origin + basis @ z``, where z follows ``base``."""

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


@stored("Classes")
@dataclass(frozen=True, eq=False)
class Classes:
    """One integer for each group given φ, from ``lowest`` up, with regressed log odds."""

    lowest: int
    levels: int
    logits: Regression

    def _probabilities(self, atoms: Atoms) -> Array:
        logits = self.logits(atoms).reshape(self.levels, -1, atoms.standard.shape[1])
        odds = np.exp(logits - logits.max(axis=0)) + LEAST_ODDS / logits[..., 0].size
        return odds / odds.sum(axis=0)

    def sample(self, rng: Rng, atoms: Atoms) -> Array:
        """Return one draw for each value of φ."""
        cumulative = self._probabilities(atoms)[:-1].cumsum(axis=0)
        level = (cumulative < rng.random(cumulative.shape[1:])).sum(axis=0, keepdims=True)
        return self.lowest + level + rng.uniform(-0.5, 0.5, level.shape)

    def log_density(self, values: Array, atoms: Atoms) -> Array:
        """Return the log density of each draw."""
        level = np.rint(values) - self.lowest
        index = level.clip(0, self.levels - 1).astype(np.intp)
        chosen = np.take_along_axis(self._probabilities(atoms), index, axis=0)
        return np.where(index == level, np.log(chosen), -np.inf).sum(axis=(0, 1))
