"""Densities h(φ) h(θ | φ), of hyperparameters φ and the many other coordinates θ."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from pymc_rdim.exact.frames import Ellipsoid, Frame, log_standard_normal
from pymc_rdim.exact.paths import Paths
from pymc_rdim.exact.proposals import POINT, Density, Path
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.target.rough_prior import Independent
from pymc_rdim.numerics import Array, Rng, in_blocks, row_blocks
from pymc_rdim.storage import stored

BLOCK_FLOATS = 2**21  # Rows are taken so many at a time that they need about this much memory.
SECONDS_PER_COORDINATE, SECONDS_PER_PRODUCT = 2e-8, 1e-10


class Conditional(ABC):
    """A normalised density of θ for each row of φ. It may be worked out from the model."""

    kind = "latent"
    reads_model = False

    @property
    @abstractmethod
    def cost(self) -> float:
        """A rough count of seconds for one row."""

    @property
    @abstractmethod
    def floats(self) -> int:
        """The memory that one row takes."""

    @abstractmethod
    def draw(self, rng: Rng, phi: Array) -> tuple[Array, Array]:
        """Return one draw for each row, and its log density."""

    @abstractmethod
    def log_density(self, phi: Array, latent: Array) -> Array:
        """Return the log density of each row."""

    def frames(self, phi: Array) -> Frame:
        """Return the frames in which θ is a standard normal. Only a `Gaussian` has any."""
        raise NotImplementedError

    @property
    def lacks_model(self) -> bool:
        """Whether it has yet to be `bound`."""
        return False

    def bound(self, posterior: Posterior, hyperparameters: Array) -> "Conditional":
        """Return it with the part of the model that it reads."""
        return self


class Gaussian(Conditional):
    """A conditional that is a standard normal in some frame, and so can start a path."""

    def draw(self, rng: Rng, phi: Array) -> tuple[Array, Array]:
        """Return one draw for each row, and its log density."""
        frame = self.frames(phi)
        z = rng.standard_normal((len(phi), frame.mean.shape[-1]))
        return frame.mean + frame.stretch(z), log_standard_normal(z) - frame.log_volume

    def log_density(self, phi: Array, latent: Array) -> Array:
        """Return the log density of each row."""
        frame = self.frames(phi)
        return log_standard_normal(frame.whiten(latent - frame.mean)) - frame.log_volume


@stored("FixedGaussian")
@dataclass(frozen=True, eq=False)
class FixedGaussian(Gaussian):
    """One normal density, whatever φ is."""

    kind = "normal"

    frame: Ellipsoid

    @property
    def cost(self) -> float:
        """A rough count of seconds for one row."""
        return SECONDS_PER_COORDINATE * self.floats + SECONDS_PER_PRODUCT * self.frame.axes.size

    @property
    def floats(self) -> int:
        """The memory that one row takes."""
        return len(self.frame.mean)

    def frames(self, phi: Array) -> Frame:
        """Return the frame."""
        return self.frame


@stored("Conditioned", hyperparameters="shared")
@dataclass(frozen=True, eq=False)
class Conditioned(Density):
    """The density h(φ) h(θ | φ).

    Attributes
    ----------
    hyperparameters, latent : array of int
        The coordinates of φ and of θ.
    marginal : Density or None
        h(φ), unless there is no φ.
    outline : Independent, optional
        Stands in for a ``conditional`` that was loaded, and has not met its model.
    """

    hyperparameters: Array
    latent: Array
    marginal: Density | None
    conditional: Conditional
    outline: Independent | None = None

    @property
    def cost(self) -> float:
        """A rough count of seconds to evaluate one point."""
        return self.conditional.cost + (self.marginal.cost if self.marginal else 0.0)

    @property
    def floats(self) -> int:
        """The memory that one row takes."""
        return self.conditional.floats

    @property
    def kind(self) -> str:
        """That of θ's density."""
        return self.conditional.kind

    @property
    def reads_model(self) -> bool:
        """Whether θ's density is worked out from the model."""
        return self.conditional.reads_model

    @property
    def _stand_in(self) -> Independent | None:
        return self.outline if self.conditional.lacks_model else None

    def bound(self, posterior: Posterior) -> "Conditioned":
        """Return it with the part of the model that its conditional reads."""
        if not self.conditional.lacks_model:
            return self
        return replace(self, conditional=self.conditional.bound(posterior, self.hyperparameters))

    def proposal(self, posterior: Posterior, path: Path = POINT) -> Paths:
        """Return the trials that start from it."""
        return Paths(posterior, self, path)

    def as_head_start(self, coordinates: Array | None = None) -> Density | None:
        """Return h(φ), if those are its coordinates. h(θ | φ) is for one model only."""
        is_phi = coordinates is not None and np.array_equal(coordinates, self.hyperparameters)
        return self.marginal if is_phi else None

    def __str__(self) -> str:
        return type(self.conditional).__name__

    def blocks(self, count: int) -> list[slice]:
        """Split rows into blocks that fit in memory."""
        return row_blocks(count, self.floats, BLOCK_FLOATS)

    def joined(self, phi: Array, latent: Array) -> Array:
        """Return whole rows."""
        x = np.empty((len(latent), len(self.hyperparameters) + len(self.latent)))
        x[:, self.hyperparameters], x[:, self.latent] = phi, latent
        return x

    def frames(self, phi: Array) -> Frame:
        """Return the frames of θ for rows of φ."""
        return self.conditional.frames(phi)

    def sample_marginal(self, rng: Rng, count: int) -> Array:
        """Return rows of φ."""
        return self.marginal.sample(rng, count) if self.marginal else np.empty((count, 0))

    def log_marginal(self, phi: Array) -> Array:
        """Return log h(φ) for each row."""
        return self.marginal.log_density(phi) if self.marginal else np.zeros(len(phi))

    def complete(self, rng: Rng, phi: Array) -> tuple[Array, Array]:
        """Draw θ for given rows of φ; return whole rows, and log h(θ | φ)."""
        if self._stand_in is not None:
            latent = self._stand_in.sample(rng, len(phi))
            return self.joined(phi, latent), self._stand_in.log_density(latent)
        blocks = self.blocks(len(phi))
        latent, log_h = in_blocks(lambda rows: self.conditional.draw(rng, phi[rows]), blocks)
        return self.joined(phi, latent), log_h

    def sample(self, rng: Rng, size: int) -> Array:
        """Return independent draws, one in each row."""
        return self.complete(rng, self.sample_marginal(rng, size))[0]

    def log_density(self, x: Array) -> Array:
        """Return the log density of each row."""
        phi, latent = x[:, self.hyperparameters], x[:, self.latent]
        total = self.log_marginal(phi)
        if self._stand_in is not None:
            return total + self._stand_in.log_density(latent)
        for rows in self.blocks(len(x)):
            total[rows] += self.conditional.log_density(phi[rows], latent[rows])
        return total
