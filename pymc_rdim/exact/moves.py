"""Local moves on batches of walkers. They search, audit, and join a chain whose envelope is poor.

Every step goes through `metropolis`, which accepts y from x with probability
min(1, π(y) / π(x) · exp(correction)); the correction is that of an involution (`kernels/`).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pymc_rdim.budgets import DEFAULT_DRAWS
from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.kernels import hamiltonian, involutive
from pymc_rdim.exact.proposals import Density
from pymc_rdim.exact.sites import EVALUATIONS, Sites, offered
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng, log_student
from pymc_rdim.storage import stored

DIVERGENT = 1000.0  # Nats of energy error, as in NUTS.
WANTED_STRIDE_ACCEPTANCE = 0.25  # Near a random walk's best (Roberts, Gelman and Gilks, 1997).
# Steps vary in length, over these ranges of their log, as a posterior's scale varies in place.
LOG_STRIDES, LOG_SHIFTS, LOG_SHORTEST_LEAPFROG = (-1.5, 1), (-3, 1), -1.5
BEST_STRIDE = 1.7  # A random walk's 2.38, over √2 for a difference of two.
PARTNERS = 3  # The nearest of this many is usually in the same mode.
CRANK_NICOLSON_DF = 5.0
MEAN_TRAJECTORY = 0.75  # Of the longest.
STEPS_PER_INTEGER = 4  # Beside a trajectory, which holds the integers.
LEAP_SHARE = 0.2  # Of an integer's own steps, this many cross its whole prior.


class Walkers(NamedTuple):
    """Positions, and their log densities under π."""

    x: Array
    logp: Array

    @classmethod
    def at(cls, posterior: Posterior, x: Array) -> "Walkers":
        """Evaluate π at some points."""
        return cls(x, posterior.log_density(x))

    @classmethod
    def joined(cls, parts: "Sequence[Walkers]") -> "Walkers":
        """Put batches together."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, rows: Array | slice) -> "Walkers":
        """Return these rows."""
        return Walkers(self.x[rows], self.logp[rows])

    def where(self, is_taken: Array, others: "Walkers") -> "Walkers":
        """Return the marked rows of these, and the rest from the others."""
        return Walkers(
            np.where(is_taken[:, None], self.x, others.x),
            np.where(is_taken, self.logp, others.logp),
        )


class Decision(NamedTuple):
    """A Metropolis test's result for each walker, and the log of its ratio."""

    accepted: Array
    log_ratio: Array

    @property
    def probability(self) -> Array:
        """The chance that each had."""
        return np.exp(np.minimum(self.log_ratio, 0))


class Outcome(NamedTuple):
    """What happened to each walker in a sweep. ``acceptance`` is that of the main kind of step.

    ``blocked`` is the share of trajectories that kept their energy, and ended beyond a wall.
    """

    acceptance: Array
    diverged: Array
    stride_acceptance: float = WANTED_STRIDE_ACCEPTANCE
    blocked: float = 0.0


def first_stride(size: int) -> float:
    """Return the multiplier of a population's differences that suits a normal (ter Braak, 2006)."""
    return BEST_STRIDE / np.sqrt(size)


def metropolis(
    posterior: Posterior, walkers: Walkers, new: Array, correction: Array | float, rng: Rng
) -> tuple[Walkers, Decision]:
    """Move each walker to its proposed point, or leave it."""
    new = posterior.space.rounded(new)
    logp = posterior.log_density(new)
    accepted, log_ratio = involutive.transition(
        walkers.logp, logp, correction, -rng.standard_exponential(len(new))
    )
    moved = Walkers(new, logp).where(accepted, walkers)
    return moved, Decision(accepted, np.fmax(log_ratio, -np.inf))


class Move(ABC):
    """A kernel that leaves π invariant.

    In a hybrid chain, a draw is so many ``cycles`` of so many ``sweeps`` and one trial. Where
    trials are dear and give only the evidence, one cycle in every ``trial_period`` has one.
    """

    sweeps: int = 1
    cycles: int = 1
    trial_period: int = 1

    @property
    def gradients(self) -> float:
        """How many its trajectories take in a typical run."""
        return 0.0

    @abstractmethod
    def sweep(self, posterior: Posterior, walkers: Walkers, rng: Rng) -> tuple[Walkers, Outcome]:
        """Move every walker."""

    def run(self, posterior: Posterior, walkers: Walkers, sweeps: int, rng: Rng) -> Walkers:
        """Sweep this many times."""
        for _ in range(sweeps):
            walkers, _ = self.sweep(posterior, walkers, rng)
        return walkers

    def bound(self, density: Density) -> "Move":
        """Return it with any part of the envelope that it reads."""
        return self

    def starts(self, rng: Rng, count: int) -> Array | None:
        """Return rough draws from π to start walkers at, if trials would not do."""
        return None

    def has_travelled(self, offsets: Array) -> bool:
        """Say whether walkers that are this far from their starts have forgotten them."""
        return True


@stored("LocalMove")
@dataclass(frozen=True, eq=False)
class LocalMove(Move):
    """A step of a random kind from a population, then a trajectory or a scan if it has one.

    It does not use the envelope.

    Attributes
    ----------
    population : array
        Rough draws from π. Their differences are the steps of differential evolution.
    stride : float
        The multiplier of those differences.
    step_size, duration : float
        Of the trajectory, in the frame. There is none if ``duration`` is zero.
    sites : tuple of Sites, optional
        A scan steps each of these sets at once, and then every other coordinate by itself.
    """

    population: Array
    frame: Ellipsoid
    stride: float
    step_size: float = 0.0
    duration: float = 0.0
    sweeps: int = 1
    trial_period: int = 1
    sites: tuple[Sites, ...] | None = None

    @property
    def steps(self) -> int:
        """The leapfrog steps in the longest trajectory."""
        return -int(-self.duration // self.step_size) if self.duration else 0

    @cached_property
    def lone_coordinates(self) -> Array:
        """Those that are in no set of sites."""
        in_sites = [c for sites in self.sites or () for c in sites.members.ravel()]
        return np.setdiff1d(np.arange(len(self.frame.mean)), in_sites)

    @property
    def evaluations(self) -> float:
        """Those of one sweep: the random step's, then the scan's or the trajectory's."""
        if self.sites is not None:
            return 1 + EVALUATIONS * len(self.sites) + len(self.lone_coordinates)
        return 2.5 + MEAN_TRAJECTORY * self.steps if self.duration else 1.0

    @property
    def gradients(self) -> float:
        """How many its trajectories take in a typical run."""
        return DEFAULT_DRAWS * self.sweeps * MEAN_TRAJECTORY * self.steps

    def integer_steps(self, posterior: Posterior) -> int:
        """Return how many steps go with a trajectory: they may cost about as much as it does."""
        return min(STEPS_PER_INTEGER * int(posterior.space.is_integer.sum()), 2 * self.steps)

    def starts(self, rng: Rng, count: int) -> Array:
        """Return members of the population."""
        return rng.choice(self.population, count, replace=len(self.population) < count)

    def sweep(self, posterior: Posterior, walkers: Walkers, rng: Rng) -> tuple[Walkers, Outcome]:
        """Move every walker."""
        shares = [
            with_integers if posterior.has_integers else real for _, real, with_integers in STEPS
        ]
        kinds = rng.choice(len(STEPS), len(walkers.x), p=shares)
        new, correction = walkers.x.copy(), np.zeros(len(kinds))
        for kind, (propose, *_) in enumerate(STEPS):
            if (rows := np.flatnonzero(kinds == kind)).size:
                new[rows], correction[rows] = propose(posterior, self, walkers.x[rows], rng)
        walkers, decision = metropolis(posterior, walkers, new, correction, rng)
        outcome = Outcome(decision.probability, np.zeros(len(kinds), bool))
        if (strides := decision.probability[kinds == 0]).size:
            outcome = outcome._replace(stride_acceptance=strides.mean())
        if self.sites is not None:
            walkers = self._scan(posterior, walkers, rng)
        if not self.duration:
            return walkers, outcome
        for _ in range(self.integer_steps(posterior)):
            walkers, _ = metropolis(
                posterior, walkers, *_count(posterior, self, walkers.x, rng), rng
            )
        new, correction = _trajectory(posterior, self, walkers.x, rng)
        walkers, decision = metropolis(posterior, walkers, new, correction, rng)
        diverged = (decision.log_ratio < -DIVERGENT) & ~(correction > -DIVERGENT)
        blocked = np.mean(np.isneginf(decision.log_ratio) & ~diverged)
        outcome = outcome._replace(acceptance=decision.probability, diverged=diverged)
        return walkers, outcome._replace(blocked=blocked)

    def _scan(self, posterior: Posterior, walkers: Walkers, rng: Rng) -> Walkers:
        """Step each coordinate given the rest, which needs neither a gradient nor a frame."""
        population, frame, lone = self.population, self.frame, self.lone_coordinates[:, None]
        for sites in self.sites or ():
            proposed = sites.propose(posterior, population, frame, walkers.x, rng)
            walkers, _ = metropolis(posterior, walkers, *proposed, rng)
        values, corrections = offered(posterior, population, frame, lone, walkers.x[:, lone], rng)
        for turn, column in enumerate(lone):
            new = walkers.x.copy()
            new[:, column] = values[:, turn]
            walkers, _ = metropolis(posterior, walkers, new, corrections[:, turn], rng)
        return walkers


# Each step below returns new points and their corrections. One that is the same on every turn of an
# angle is wrapped, so that walkers go round the circle. The others are rejected past its cut.


def _trajectory(posterior: Posterior, move: LocalMove, x: Array, rng: Rng) -> tuple[Array, Array]:
    """Follow Hamiltonian dynamics (Neal, 2011), with the integers held."""
    frame, held = move.frame, np.flatnonzero(posterior.space.is_integer)

    def acceleration(y: Array) -> Array:
        y[:, held] = x[:, held]
        _, gradient = posterior.value_and_gradient(y)
        gradient[:, held] = 0.0
        return frame.acceleration(gradient)

    # Some short steps let a walker into, and out of, a place where the usual ones diverge.
    step_size = move.step_size * np.exp(LOG_SHORTEST_LEAPFROG * rng.random((len(x), 1)) ** 3)
    steps, v = int(rng.integers(move.steps // 2, move.steps)) + 1, rng.standard_normal(x.shape)
    y, end = hamiltonian.leapfrog(acceleration, x, frame.stretch(v), step_size, steps)
    y[:, held] = x[:, held]
    correction = involutive.log_correction(
        -hamiltonian.kinetic_energy(frame.whiten(end)), -hamiltonian.kinetic_energy(v), 0
    )
    return posterior.wrapped(y), correction


def _difference(posterior: Posterior, move: LocalMove, x: Array, rng: Rng) -> tuple[Array, float]:
    """Step along the difference of two members of the population (ter Braak, 2006)."""
    members = rng.integers(len(move.population), size=(1 + PARTNERS, len(x)))
    differences = move.population[members[1:]] - move.population[members[0]]
    nearest = np.abs(differences / move.frame.scale).sum(axis=2).argmin(axis=0)
    strides = move.stride * np.exp(rng.uniform(*LOG_STRIDES, len(x))) * rng.choice([-1, 1], len(x))
    steps = strides[:, None] * differences[nearest, np.arange(len(x))]
    return posterior.wrapped(involutive.random_walk(x, steps)[0]), 0.0


def _crank_nicolson(
    posterior: Posterior, move: LocalMove, x: Array, rng: Rng
) -> tuple[Array, Array]:
    """Take a step that leaves a Student-t invariant (Grumitt, Karamanis and Seljak, 2024)."""
    frame, df, size = move.frame, CRANK_NICOLSON_DF, x.shape[1]
    z = frame.whiten(x - frame.mean)
    radius = (z**2).sum(axis=1)
    spread = np.sqrt((df + radius) / rng.chisquare(df + size, len(x)))[:, None]
    angle = np.pi / 2 * min(move.stride, 0.5) ** rng.random((len(x), 1))
    z = np.cos(angle) * z + np.sin(angle) * spread * rng.standard_normal(z.shape)
    correction = log_student(radius, df, size) - log_student((z**2).sum(axis=1), df, size)
    return frame.mean + frame.stretch(z), correction


def _shift(posterior: Posterior, move: LocalMove, x: Array, rng: Rng) -> tuple[Array, float]:
    """Step along one coordinate; an integer sometimes leaps across its prior."""
    column = rng.integers(posterior.size, size=len(x))
    is_integer, scale = posterior.space.is_integer[column], move.frame.scale[column]
    leaps = rng.random(len(x)) < LEAP_SHARE
    whole = np.where(leaps, posterior.rough_prior.scale[column], scale.clip(min=1))
    scale = np.where(is_integer, whole, scale * np.exp(rng.uniform(*LOG_SHIFTS, len(x))))
    x[np.arange(len(x)), column] += scale * rng.standard_normal(len(x))
    return posterior.wrapped(x), 0.0


def _rescale(posterior: Posterior, move: LocalMove, x: Array, rng: Rng) -> tuple[Array, Array]:
    """Multiply one coordinate's distance from the centre, which is how a heavy tail is crossed."""
    rows, column = np.arange(len(x)), rng.integers(posterior.size, size=len(x))
    log_factor, centre = rng.standard_normal(len(x)), move.frame.mean[column]
    x[rows, column] = centre + np.exp(log_factor) * (x[rows, column] - centre)
    return x, log_factor


def _count(posterior: Posterior, move: LocalMove, x: Array, rng: Rng) -> tuple[Array, float]:
    return count_step(posterior, x, rng), 0.0


def count_step(posterior: Posterior, x: Array, rng: Rng) -> Array:
    """Step one integer by one, or two, as a count may change only with another, or its total."""
    x, rows = x.copy(), np.arange(len(x))
    first, second = rng.choice(np.flatnonzero(posterior.space.is_integer), (2, len(x)))
    x[rows, first] += rng.choice([-1, 1], len(x))
    x[rows, second] += rng.choice([-1, 0, 0, 1], len(x))
    return x


# Each kind of step, with its share where all coordinates are real, and where some are integers.
STEPS: tuple[tuple[Callable[..., tuple[Array, Any]], float, float], ...] = (
    (_difference, 0.5, 0.3),
    (_crank_nicolson, 0.25, 0.1),
    (_shift, 0.13, 0.3),
    (_rescale, 0.12, 0.05),
    (_count, 0.0, 0.25),
)
