"""Where trials come from.

A trial is any random pair (y, W) with E[W f(y)] = ∫π f for every f. The chain sees only W, so it
leaves π invariant, and the mean of W is the evidence, whatever kind of trial it is fed. A proposal
gives W as π(y) / exp(log_h), with π evaluated by the chain itself.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.storage import stored


@stored("Path")
@dataclass(frozen=True)
class Path:
    """The annealing that carries a trial from h towards π. With no steps, a trial is a point."""

    steps: int = 0
    step_size: float = 0.0


POINT = Path()


class Proposal(Protocol):
    """A kind of trial."""

    @property
    def cost(self) -> float:
        """A rough count of seconds to draw one, apart from evaluating π where it ends."""

    @property
    def steps(self) -> int:
        """The length of its path. If it has any, `weigh` is random."""

    def draw(self, rng: Rng, count: int) -> tuple[Array, Array]:
        """Return points, and the log h that each is weighed against."""

    def weigh(self, rng: Rng, x: Array) -> Array:
        """Return log h for states that did not arrive as trials."""


class Density(ABC):
    """A normalised density on flat vectors that can be sampled exactly."""

    @property
    def kind(self) -> str:
        """What a diagnosis calls it: a key of `ENVELOPES`, in ``results/statistics.py``."""
        return "mixture"

    @property
    @abstractmethod
    def cost(self) -> float:
        """A rough count of seconds to evaluate one point."""

    @abstractmethod
    def sample(self, rng: Rng, size: int) -> Array:
        """Return independent draws, one in each row."""

    @abstractmethod
    def log_density(self, x: Array) -> Array:
        """Return the log density of each row."""

    @property
    def reads_model(self) -> bool:
        """Whether it changes with the model's other variables, and so cannot be drawn ahead."""
        return False

    def bound(self, posterior: Posterior) -> "Density":
        """Return it with any part of the model that it reads, which no file or pickle holds."""
        return self

    def proposal(self, posterior: Posterior, path: Path = POINT) -> Proposal:
        """Return the trials that start from it."""
        return Points(posterior, self)

    def as_head_start(self, coordinates: Array | None = None) -> "Density | None":
        """Return the part that can start a fit of these coordinates, or of all, to another π."""
        return self if coordinates is None else None

    def __str__(self) -> str:
        return type(self).__name__


@dataclass(frozen=True)
class Points:
    """Trials that are draws from a density."""

    posterior: Posterior
    density: Density
    steps = 0

    @property
    def cost(self) -> float:
        """A rough count of seconds to draw one."""
        return self.density.cost

    def draw(self, rng: Rng, count: int) -> tuple[Array, Array]:
        """Return points, and their log h."""
        x = self.posterior.space.rounded(self.density.sample(rng, count))
        return x, self.density.log_density(x)

    def weigh(self, rng: Rng, x: Array) -> Array:
        """Return log h."""
        return self.density.log_density(x)
