"""The envelope of a hierarchy: h(φ) ∏ h(θⱼ | φ)."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from pymc_rdim.envelopes.density import Density
from pymc_rdim.envelopes.features import Atoms, Regression
from pymc_rdim.envelopes.shapes import Shapes
from pymc_rdim.envelopes.triangular import MAX_LOG_SCALE
from pymc_rdim.numerics import Array, Rng

GATES = (-1.0, 0.5, 2.0)


def shared_atoms(shared: Array, centre: Array, scale: Array) -> Atoms:
    """Return the atoms of standardised φ, followed by those of a logistic gate at each of GATES.

    Where φ is the log of a scale, a gate has the form of the groups' shrinkage factor.
    """
    y = ((shared - centre) / scale).T
    return Atoms(np.vstack([y, *(expit(2 * scale[:, None] * (y - knot)) for knot in GATES)]))


@dataclass(frozen=True, eq=False)
class Grouped:
    """Groups of effects that are independent given the shared coordinates φ.

    Effect a of group j is ``location + exp(log_scale) · (r[a] + Σ_{b<a} shear[a, b] · r[b])``,
    where the three are regressions on `shared_atoms`, and r comes from ``shapes``.

    Attributes
    ----------
    shared : array of int
        The coordinates of φ.
    members : array of int, shape (effect, group)
    """

    shared: Array
    members: Array
    marginal: Density | None
    centre: Array
    scale: Array
    location: Regression
    log_scale: Regression
    shear: Regression
    shapes: Shapes

    @property
    def cost(self) -> float:
        """A rough count of seconds to evaluate one point."""
        return 1e-7 * self.members.size + (self.marginal.cost if self.marginal else 0.0)

    def _conditionals(self, shared: Array) -> tuple[Array, Array, Array]:
        atoms = shared_atoms(shared, self.centre, self.scale)
        effects, groups = self.members.shape
        log_scale = self.log_scale(atoms).clip(-MAX_LOG_SCALE, MAX_LOG_SCALE)
        return (
            self.location(atoms).reshape(effects, groups, len(shared)),
            log_scale.reshape(effects, groups, len(shared)),
            self.shear(atoms).reshape(-1, groups, len(shared)),
        )

    def _lower_pairs(self) -> list[tuple[int, int]]:
        return list(zip(*np.tril_indices(len(self.members), -1), strict=True))

    def sample(self, rng: Rng, size: int) -> Array:
        """Return independent draws, one in each row."""
        shared = self.marginal.sample(rng, size) if self.marginal else np.empty((size, 0))
        return self.complete(rng, shared)

    def complete(self, rng: Rng, shared: Array) -> Array:
        """Draw the effects for given rows of φ; return whole rows."""
        size = len(shared)
        x = np.empty((len(self.shared) + self.members.size, size))
        x[self.shared] = shared.T
        location, log_scale, shear = self._conditionals(shared)
        residuals = self.shapes.sample(rng, size).reshape(location.shape)
        sheared = residuals.copy()
        for weight, (a, b) in zip(shear, self._lower_pairs(), strict=True):
            sheared[a] += weight * residuals[b]
        x[self.members] = location + np.exp(log_scale) * sheared
        return np.ascontiguousarray(x.T)

    def log_density(self, x: Array) -> Array:
        """Return the log density of each row."""
        step = max(16, 2**16 // x.shape[1])
        if len(x) > step:
            return np.concatenate(
                [self.log_density(x[i : i + step]) for i in range(0, len(x), step)]
            )
        location, log_scale, shear = self._conditionals(x[:, self.shared])
        residuals = (x.T[self.members] - location) * np.exp(-log_scale)
        for weight, (a, b) in zip(shear, self._lower_pairs(), strict=True):
            residuals[a] -= weight * residuals[b]
        total = self.shapes.log_density(residuals.reshape(-1, len(x))).sum(axis=0)
        total -= log_scale.sum(axis=(0, 1))
        return total + self.marginal.log_density(x[:, self.shared]) if self.marginal else total
