"""The groups of a hierarchy given its hyperparameters: ∏ h(θⱼ | φ)."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy

from pymc_rdim.densities.basis.features import Atoms, Regression
from pymc_rdim.densities.basis.shapes import Shapes
from pymc_rdim.densities.conditioned import Conditional
from pymc_rdim.densities.retired import Classes
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.densities.triangular.density import MAX_LOG_SCALE
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.storage import stored

GATES = (-1.0, 0.5, 2.0)  # In standard deviations of φ.
SECONDS_PER_EFFECT = 1e-7
CACHED_FLOATS, LEAST_ROWS = 2**16, 64


def phi_atoms(phi: Array, region: StudentT | None) -> Atoms:
    """Return the atoms of standardised φ, followed by those of a logistic gate at each of GATES.

    Where φ is the log of a scale, a gate has the form of the groups' shrinkage factor.
    """
    if region is None:
        return Atoms(phi.T)
    scale = np.linalg.norm(region.factor, axis=1)
    y = ((phi - region.mean) / scale).T
    return Atoms(
        np.vstack([y, *(scipy.special.expit(2 * scale[:, None] * (y - knot)) for knot in GATES)])
    )


def nearest(regions: tuple[StudentT, ...], phi: Array) -> Array:
    """Return the number of the region that each row of φ belongs to."""
    if len(regions) < 2:
        return np.zeros(len(phi), int)
    return np.argmax([region.log_density(phi) for region in regions], axis=0)


@stored("Effects")
@dataclass(frozen=True, eq=False)
class Effects:
    """Continuous effects given φ, held with shape (effect, group, draw).

    Effect a is ``location + exp(log_scale) · (r[a] + Σ_{b<a} shear[a, b] · r[b])``, with r from
    ``shapes``.
    """

    effects: int
    location: Regression
    log_scale: Regression
    shear: Regression
    shapes: Shapes

    def _parts(self, atoms: Atoms) -> tuple[Array, Array, list[tuple[Array, int, int]]]:
        location = self.location(atoms).reshape(self.effects, -1, atoms.standard.shape[1])
        log_scale = (
            self.log_scale(atoms).clip(-MAX_LOG_SCALE, MAX_LOG_SCALE).reshape(location.shape)
        )
        shear = self.shear(atoms).reshape(-1, *location.shape[1:])
        return (
            location,
            log_scale,
            list(zip(shear, *np.tril_indices(self.effects, -1), strict=True)),
        )

    def sample(self, rng: Rng, atoms: Atoms) -> Array:
        """Return one draw for each value of φ."""
        location, log_scale, shears = self._parts(atoms)
        residuals = self.shapes.sample(rng, location.shape[2]).reshape(location.shape)
        for weight, a, b in reversed(shears):
            residuals[a] += weight * residuals[b]
        return location + np.exp(log_scale) * residuals

    def log_density(self, values: Array, atoms: Atoms) -> Array:
        """Return the log density of each draw."""
        location, log_scale, shears = self._parts(atoms)
        residuals = (values - location) * np.exp(-log_scale)
        for weight, a, b in shears:
            residuals[a] -= weight * residuals[b]
        standard = self.shapes.log_density(residuals.reshape(-1, values.shape[2]))
        return standard.sum(axis=0) - log_scale.sum(axis=(0, 1))


@stored("GroupEffects")
@dataclass(frozen=True, eq=False)
class GroupEffects(Conditional):
    """Groups that are independent given φ. θ holds the first effect of every group, and so on.

    Attributes
    ----------
    shape : tuple of int
        The numbers of effects in a group, and of groups.
    regions, conditionals
        For each mode of φ, its place and the density of the groups there.
    """

    kind = "groups"

    shape: tuple[int, int]
    regions: tuple[StudentT, ...]
    conditionals: tuple[Effects | Classes, ...]

    @property
    def cost(self) -> float:
        """A rough count of seconds for one row."""
        return SECONDS_PER_EFFECT * self.floats

    @property
    def floats(self) -> int:
        """The memory that one row takes."""
        return self.shape[0] * self.shape[1]

    def _blocks(self, phi: Array) -> Iterator[tuple[Array, Effects | Classes, Atoms]]:
        """Split rows by region, and into blocks that stay in cache."""
        labels, step = nearest(self.regions, phi), max(LEAST_ROWS, CACHED_FLOATS // self.floats)
        for label, conditional in enumerate(self.conditionals):
            region = self.regions[label] if self.regions else None
            inside = np.flatnonzero(labels == label)
            for rows in (inside[i : i + step] for i in range(0, len(inside), step)):
                yield rows, conditional, phi_atoms(phi[rows], region)

    def sample(self, rng: Rng, phi: Array) -> Array:
        """Return one draw for each row."""
        latent = np.empty((len(phi), self.floats))
        for rows, conditional, atoms in self._blocks(phi):
            latent[rows] = conditional.sample(rng, atoms).reshape(-1, len(rows)).T
        return latent

    def draw(self, rng: Rng, phi: Array) -> tuple[Array, Array]:
        """Return one draw for each row, and its log density."""
        latent = self.sample(rng, phi)
        return latent, self.log_density(phi, latent)

    def log_density(self, phi: Array, latent: Array) -> Array:
        """Return the log density of each row."""
        total = np.empty(len(phi))
        for rows, conditional, atoms in self._blocks(phi):
            total[rows] = conditional.log_density(latent[rows].T.reshape(*self.shape, -1), atoms)
        return total
