"""The envelope of a hierarchy: h(φ) ∏ h(θⱼ | φ)."""

from dataclasses import dataclass

import numpy as np
import scipy

from pymc_rdim.densities.features import Atoms, Regression
from pymc_rdim.densities.mixture import Density
from pymc_rdim.densities.shapes import Shapes
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.densities.triangular.density import MAX_LOG_SCALE
from pymc_rdim.numerics import Array, Rng

GATES = (-1.0, 0.5, 2.0)


def shared_atoms(shared: Array, region: StudentT | None) -> Atoms:
    """Return the atoms of standardised φ, followed by those of a logistic gate at each of GATES.

    Where φ is the log of a scale, a gate has the form of the groups' shrinkage factor.
    """
    if region is None:
        return Atoms(shared.T)
    scale = np.linalg.norm(region.factor, axis=1)
    y = ((shared - region.mean) / scale).T
    return Atoms(
        np.vstack([y, *(scipy.special.expit(2 * scale[:, None] * (y - knot)) for knot in GATES)])
    )


def nearest(regions: tuple[StudentT, ...], shared: Array) -> Array:
    """Return the number of the region that each row of φ belongs to."""
    if len(regions) < 2:
        return np.zeros(len(shared), int)
    return np.argmax([region.log_density(shared) for region in regions], axis=0)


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


@dataclass(frozen=True, eq=False)
class Classes:
    """One integer for each group given φ, from ``lowest`` up, with regressed log odds.

    Only envelopes that were stored in version 1 hold it.
    """

    lowest: int
    levels: int
    logits: Regression

    def _probabilities(self, atoms: Atoms) -> Array:
        logits = self.logits(atoms).reshape(self.levels, -1, atoms.standard.shape[1])
        odds = np.exp(logits - logits.max(axis=0)) + 0.01 / logits[..., 0].size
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


@dataclass(frozen=True, eq=False)
class Grouped:
    """Groups that are independent given the shared coordinates φ.

    Attributes
    ----------
    shared : array of int
        The coordinates of φ.
    members : array of int, shape (effect, group)
    marginal : Density or None
        h(φ), unless there is no φ.
    regions, conditionals
        For each mode of φ, its place and the density of the groups there.
    """

    shared: Array
    members: Array
    marginal: Density | None
    regions: tuple[StudentT, ...]
    conditionals: tuple[Effects | Classes, ...]

    @property
    def cost(self) -> float:
        """A rough count of seconds to evaluate one point."""
        return 1e-7 * self.members.size + (self.marginal.cost if self.marginal else 0.0)

    def _blocks(self, shared: Array) -> list[tuple[Array, Effects | Classes, Atoms]]:
        """Split rows by region, and into blocks that stay in cache."""
        labels, step = nearest(self.regions, shared), max(64, 2**16 // self.members.size)
        blocks = []
        for label, conditional in enumerate(self.conditionals):
            region, inside = (
                self.regions[label] if self.regions else None,
                np.flatnonzero(labels == label),
            )
            for rows in (inside[i : i + step] for i in range(0, len(inside), step)):
                blocks.append((rows, conditional, shared_atoms(shared[rows], region)))
        return blocks

    def sample(self, rng: Rng, size: int) -> Array:
        """Return independent draws, one in each row."""
        shared = self.marginal.sample(rng, size) if self.marginal else np.empty((size, 0))
        return self._drawn(rng, shared)

    def complete(self, rng: Rng, shared: Array) -> tuple[Array, Array]:
        """Draw the groups for given rows of φ; return whole rows, and log h(θ | φ)."""
        x = self._drawn(rng, shared)
        return x, self.log_conditional(x)

    def _drawn(self, rng: Rng, shared: Array) -> Array:
        x = np.empty((len(shared), len(self.shared) + self.members.size))
        x[:, self.shared] = shared
        for rows, conditional, atoms in self._blocks(shared):
            x[np.ix_(rows, self.members.ravel())] = (
                conditional.sample(rng, atoms).reshape(-1, len(rows)).T
            )
        return x

    def log_conditional(self, x: Array) -> Array:
        """Return log h(θ | φ) for each row."""
        total = np.empty(len(x))
        for rows, conditional, atoms in self._blocks(x[:, self.shared]):
            total[rows] = conditional.log_density(x[rows].T[self.members], atoms)
        return total

    def log_density(self, x: Array) -> Array:
        """Return the log density of each row."""
        return self.log_conditional(x) + (
            self.marginal.log_density(x[:, self.shared]) if self.marginal else 0
        )
