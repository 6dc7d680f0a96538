"""Trials from h(φ) h(θ | φ) whose θ is annealed towards π(θ | φ) (Neal, 2001).

A path runs on π̃, the density that comes with the gradient. That may be an emulator's, or differ
from π by a fault. If it ends at y with the annealed importance weight w, the trial has

    W = w · π(y) / π̃(y),   so   log_h = log π̃(y) − log w,

which is exact for π whatever π̃ is. Where π̃ is zero no path can start, so a trial stays a point.
"""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from pymc_rdim.exact.frames import Frame, log_standard_normal
from pymc_rdim.exact.kernels import hamiltonian, involutive
from pymc_rdim.exact.moves import Move, Outcome, Walkers, metropolis
from pymc_rdim.exact.proposals import Density, Path
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng, in_blocks
from pymc_rdim.storage import stored

# Seconds in one step, apart from the gradient.
SECONDS_PER_FLOAT, SECONDS_PER_COORDINATE = 1e-9, 5e-8
SHORTEST_STRIDE = 0.2  # Steps in φ vary in length, as its scale does in a funnel.


class Field(Protocol):
    """A density h(φ) h(θ | φ). A path needs θ to be a standard normal in some frame."""

    @property
    def hyperparameters(self) -> Array:
        """The coordinates of φ."""

    @property
    def latent(self) -> Array:
        """The coordinates of θ."""

    @property
    def cost(self) -> float:
        """A rough count of seconds to evaluate one point."""

    @property
    def floats(self) -> int:
        """The memory that one row takes."""

    def blocks(self, count: int) -> list[slice]:
        """Split rows into blocks that fit in memory."""

    def joined(self, phi: Array, latent: Array) -> Array:
        """Return whole rows."""

    def sample_marginal(self, rng: Rng, count: int) -> Array:
        """Return rows of φ."""

    def log_marginal(self, phi: Array) -> Array:
        """Return log h(φ) for each row."""

    def complete(self, rng: Rng, phi: Array) -> tuple[Array, Array]:
        """Draw θ for rows of φ; return whole rows, and log h(θ | φ)."""

    def log_density(self, x: Array) -> Array:
        """Return the log density of each row."""

    def frames(self, phi: Array) -> Frame:
        """Return the frames of θ for rows of φ."""


class _Whitened:
    """π̃ given rows of φ, in the coordinates z in which h(θ | φ) is a standard normal."""

    def __init__(self, posterior: Posterior, field: Field, phi: Array) -> None:
        self._posterior, self._field, self.phi = posterior, field, phi
        self.frame = field.frames(phi)

    def z_of(self, x: Array) -> Array:
        return self.frame.whiten(x[:, self._field.latent] - self.frame.mean)

    def point(self, z: Array) -> Array:
        return self._field.joined(self.phi, self.frame.mean + self.frame.stretch(z))

    def log_h(self, z: Array) -> Array:
        return log_standard_normal(z) - self.frame.log_volume

    def residual(self, z: Array) -> tuple[Array, Array]:
        """Return log(π̃ / h), and its gradient in z."""
        logp, gradient = self._posterior.value_and_gradient(self.point(z))
        return logp - self.log_h(z), self.frame.pull(gradient[:, self._field.latent]) + z

    def effective_log_h(self, z: Array, ends: hamiltonian.Annealed) -> Array:
        """Return log π̃ − log w at the ends of paths, or log h where there is no path."""
        has_path = np.isfinite(ends.log_weight)
        return self.log_h(z) + np.where(has_path, ends.residual - ends.log_weight, 0.0)


@dataclass(frozen=True)
class Paths:
    """Trials that draw φ, then θ given φ, and then anneal θ if the path has any steps."""

    posterior: Posterior
    field: Field
    path: Path

    @property
    def steps(self) -> int:
        """The length of the path."""
        return self.path.steps

    @property
    def step_cost(self) -> float:
        """A rough count of seconds for one step."""
        solving = SECONDS_PER_FLOAT * self.field.floats
        return self.posterior.gradient_cost + solving + SECONDS_PER_COORDINATE * self.posterior.size

    @property
    def cost(self) -> float:
        """A rough count of seconds to draw one trial."""
        gradients = self.steps + 1 if self.steps else 0
        return self.field.cost + gradients * self.step_cost

    def draw(self, rng: Rng, count: int) -> tuple[Array, Array]:
        """Return points, and the log h that each is weighed against."""
        phi = self.field.sample_marginal(rng, count)
        x, log_h = self.complete(rng, phi)
        return x, log_h + self.field.log_marginal(phi)

    def complete(self, rng: Rng, phi: Array) -> tuple[Array, Array]:
        """Return a trial for each row of φ, and its log h given φ."""
        x, log_h = self.anneal(rng, phi)[:2] if self.steps else self.field.complete(rng, phi)
        return self.posterior.space.rounded(x), log_h

    def anneal(self, rng: Rng, phi: Array) -> list[Array]:
        """Return each path's end, its log h given φ, and the share of its steps accepted."""

        def run(rows: slice) -> tuple[Array, ...]:
            given = _Whitened(self.posterior, self.field, phi[rows])
            start = rng.standard_normal((len(given.phi), len(self.field.latent)))
            ends = hamiltonian.anneal(given.residual, start, self.steps, self.path.step_size, rng)
            z = np.where(np.isfinite(ends.log_weight)[:, None], ends.z, start)
            return given.point(z), given.effective_log_h(z, ends), ends.acceptance

        return in_blocks(run, self.field.blocks(len(phi)))

    def weigh(self, rng: Rng, x: Array) -> Array:
        """Return log h for states, by running a path backwards from each."""
        if not self.steps:
            return self.field.log_density(x)
        phi = x[:, self.field.hyperparameters]

        def run(rows: slice) -> tuple[Array, ...]:
            given = _Whitened(self.posterior, self.field, phi[rows])
            z = given.z_of(x[rows])
            ends = hamiltonian.anneal_back(given.residual, z, self.steps, self.path.step_size, rng)
            return (given.effective_log_h(z, ends),)

        return in_blocks(run, self.field.blocks(len(x)))[0] + self.field.log_marginal(phi)


@stored("FieldMove", field=None)
@dataclass(frozen=True, eq=False)
class FieldMove(Move):
    """Local moves in a field's frames. They free a state from a tail heavier than a Gaussian's.

    θ takes ``steps`` of a path's kind under π̃, which together are reversible, so one Metropolis
    test corrects them to π (Liu, 2001, section 9.4). Then φ takes a random step, with ``stride`` as
    the root of its covariance, while θ keeps its standard coordinates.
    """

    steps: int
    step_size: float
    stride: Array | None
    cycles: int = 1
    field: Field | None = None

    def bound(self, density: Density) -> "FieldMove":
        """Return the move in this density's frames."""
        return replace(self, field=density)  # type: ignore[arg-type]

    def sweep(self, posterior: Posterior, walkers: Walkers, rng: Rng) -> tuple[Walkers, Outcome]:
        """Move every walker, leaving π invariant."""
        field = self.field
        assert field is not None

        def run(rows: slice) -> tuple[Array, ...]:
            own = walkers.take(rows)
            given = _Whitened(posterior, field, own.x[:, field.hyperparameters])
            z, acceptance = given.z_of(own.x), np.ones(len(own.x))
            if self.steps:
                own, z, acceptance = self._move_latent(posterior, given, own, z, rng)
            if self.stride is not None:
                lengths = rng.uniform(SHORTEST_STRIDE, 1, (len(z), 1))
                steps = lengths * rng.standard_normal(given.phi.shape) @ self.stride.T
                new = _Whitened(posterior, field, involutive.random_walk(given.phi, steps)[0])
                log_jacobian = new.frame.log_volume - given.frame.log_volume
                own, _ = metropolis(posterior, own, new.point(z), log_jacobian, rng)
            return *own, acceptance

        x, logp, acceptance = in_blocks(run, field.blocks(len(walkers.x)))
        return Walkers(x, logp), Outcome(acceptance, np.zeros(len(x), bool))

    def _move_latent(
        self, posterior: Posterior, given: _Whitened, walkers: Walkers, z: Array, rng: Rng
    ) -> tuple[Walkers, Array, Array]:
        """Return the walkers, their z, and the share of their steps that were accepted."""
        powers = np.ones(self.steps)
        end, residuals, acceptance = hamiltonian.travel(
            given.residual, z, powers, self.step_size, rng
        )
        correction = (residuals[0] + given.log_h(z)) - (residuals[-1] + given.log_h(end))
        moved, decision = metropolis(posterior, walkers, given.point(end), correction, rng)
        return moved, np.where(decision.accepted[:, None], end, z), acceptance
