"""Envelopes h(φ) h(θ | φ) whose second factor is worked out from the model for each φ."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pymc_rdim.densities.mixture import Density
from pymc_rdim.densities.student.density import Independent
from pymc_rdim.exact.frames import Ellipsoid, Frame, log_standard_normal
from pymc_rdim.numerics import Array, Rng

BLOCK_FLOATS = 2**21


class Conditional(Protocol):
    """A normalised density of θ for each row of φ."""

    @property
    def cost(self) -> float:
        """A rough count of seconds for one row."""

    @property
    def floats(self) -> int:
        """The memory that one row takes."""

    def draw(self, rng: Rng, shared: Array) -> tuple[Array, Array]:
        """Return one draw for each row, and its log density."""

    def log_density(self, shared: Array, latent: Array) -> Array:
        """Return the log density of each row."""


class Gaussian:
    """A conditional that is a standard normal in some frame, and so can start a path."""

    def frames(self, shared: Array) -> Frame:
        """Return the frames for rows of φ."""
        raise NotImplementedError

    def draw(self, rng: Rng, shared: Array) -> tuple[Array, Array]:
        """Return one draw for each row, and its log density."""
        frame = self.frames(shared)
        z = rng.standard_normal((len(shared), frame.mean.shape[-1]))
        return frame.mean + frame.stretch(z), log_standard_normal(z) - frame.log_volume

    def log_density(self, shared: Array, latent: Array) -> Array:
        """Return the log density of each row."""
        frame = self.frames(shared)
        return log_standard_normal(frame.whiten(latent - frame.mean)) - frame.log_volume


@dataclass(frozen=True, eq=False)
class FixedGaussian(Gaussian):
    """One normal density, whatever φ is."""

    frame: Ellipsoid

    @property
    def cost(self) -> float:
        """A rough count of seconds for one row."""
        return 2e-8 * self.floats + 1e-10 * self.frame.axes.size

    @property
    def floats(self) -> int:
        """The memory that one row takes."""
        return len(self.frame.mean)

    def frames(self, shared: Array) -> Frame:
        """Return the frame."""
        return self.frame


@dataclass(frozen=True, eq=False)
class Conditioned:
    """The density h(φ) h(θ | φ).

    Attributes
    ----------
    shared, latent : array of int
        The coordinates of φ and of θ.
    marginal : Density or None
        h(φ), unless there is no φ.
    outline : Independent, optional
        Stands in for ``conditional`` in an envelope that was loaded, and has not met its model.
    """

    shared: Array
    latent: Array
    marginal: Density | None
    conditional: Conditional
    outline: Independent | None = None

    @property
    def cost(self) -> float:
        """A rough count of seconds to evaluate one point."""
        return self.conditional.cost + (self.marginal.cost if self.marginal else 0.0)

    @property
    def _stand_in(self) -> Independent | None:
        return self.outline if getattr(self.conditional, "model", True) is None else None

    def blocks(self, count: int) -> Iterator[slice]:
        """Split rows into blocks that fit in memory."""
        step = max(1, BLOCK_FLOATS // self.conditional.floats)
        return (slice(start, start + step) for start in range(0, count, step))

    def joined(self, shared: Array, latent: Array) -> Array:
        """Return whole rows."""
        x = np.empty((len(latent), len(self.shared) + len(self.latent)))
        x[:, self.shared], x[:, self.latent] = shared, latent
        return x

    def complete(self, rng: Rng, shared: Array) -> tuple[Array, Array]:
        """Draw θ for given rows of φ; return whole rows, and log h(θ | φ)."""
        if self._stand_in is not None:
            latent = self._stand_in.sample(rng, len(shared))
            return self.joined(shared, latent), self._stand_in.log_density(latent)
        drawn = [self.conditional.draw(rng, shared[rows]) for rows in self.blocks(len(shared))]
        latent, log_h = (np.concatenate(column) for column in zip(*drawn, strict=True))
        return self.joined(shared, latent), log_h

    def sample(self, rng: Rng, size: int) -> Array:
        """Return independent draws, one in each row."""
        shared = self.marginal.sample(rng, size) if self.marginal else np.empty((size, 0))
        return self.complete(rng, shared)[0]

    def log_marginal(self, shared: Array) -> Array:
        """Return log h(φ) for each row."""
        return self.marginal.log_density(shared) if self.marginal else np.zeros(len(shared))

    def log_density(self, x: Array) -> Array:
        """Return the log density of each row."""
        shared, latent = x[:, self.shared], x[:, self.latent]
        total = self.log_marginal(shared)
        if self._stand_in is not None:
            return total + self._stand_in.log_density(latent)
        for rows in self.blocks(len(x)):
            total[rows] += self.conditional.log_density(shared[rows], latent[rows])
        return total
