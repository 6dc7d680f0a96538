"""The one local move, on batches of walkers. It explores, confirms, and joins a poor chain."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pymc_rdim.densities.student.density import StudentT, log_student
from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.kernels import hamiltonian, involutive
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.exact.settings import LocalMove
from pymc_rdim.numerics import Array, Rng

DIVERGENT = 1000.0  # Nats of energy error, as in NUTS.
CRANK_NICOLSON_DF = 5.0
# The shares of the four kinds of step from the population, without and with integers.
SHARES = (0.5, 0.25, 0.13, 0.12), (0.35, 0.1, 0.5, 0.05)


class Walkers(NamedTuple):
    """Positions, and their log densities under π."""

    x: Array
    logp: Array

    def take(self, rows: Array | slice) -> "Walkers":
        """Return these rows."""
        return Walkers(self.x[rows], self.logp[rows])


class Outcome(NamedTuple):
    """What happened to each walker in a sweep. ``acceptance`` is that of the main kind of step."""

    acceptance: Array
    diverged: Array
    stride_acceptance: float


def first_move(problem: Problem, population: Array, shape: StudentT | Ellipsoid) -> LocalMove:
    """Return an untuned move: Hamiltonian if there is a gradient and the size repays it."""
    frame = shape if isinstance(shape, Ellipsoid) else Ellipsoid.from_root(shape.mean, shape.factor)
    move = LocalMove(population, frame, 1.7 / np.sqrt(problem.size))
    reals = np.count_nonzero(~problem.space.is_integer)
    if reals < problem.effort.hamiltonian_size or not problem.has_gradient:
        return move
    return replace(move, step_size=0.7 * reals**-0.25, duration=2.0)


def adapted(move: LocalMove, outcome: Outcome, most_steps: int, gain: float = 1.0) -> LocalMove:
    """Nudge the step sizes towards their usual acceptance rates."""
    stride = np.clip(move.stride * np.exp(2 * gain * (outcome.stride_acceptance - 0.25)), 1e-4, 2)
    # Divergences mark places that a trajectory cannot enter, so they weigh more than rejections.
    surplus = outcome.acceptance.mean() - 0.8 - 10 * outcome.diverged.mean()
    step_size = min(move.step_size * np.exp(gain * max(surplus, -1.0)), 1.0)
    duration = min(move.duration, most_steps * step_size)
    return replace(move, stride=float(stride), step_size=float(step_size), duration=duration)


def sweep(
    problem: Problem, move: LocalMove, walkers: Walkers, rng: Rng, power: float = 1.0
) -> tuple[Walkers, Outcome]:
    """Move every walker, leaving π to this power times the reference to the rest invariant."""
    new, correction, kind = _from_population(problem, move, walkers.x, rng)
    walkers, log_ratio = offer(problem, walkers, new, correction, rng, power)
    acceptance = _probability(log_ratio)
    strides = acceptance[kind == 0]
    diverged = np.zeros(len(new), bool)
    if move.duration:
        new, correction = _trajectory(problem, move, walkers.x, rng, power)
        walkers, log_ratio = offer(problem, walkers, new, correction, rng, power)
        acceptance = _probability(log_ratio)
        diverged = (log_ratio < -DIVERGENT) & ~(correction > -DIVERGENT)
    return walkers, Outcome(acceptance, diverged, strides.mean() if strides.size else 0.25)


def offer(
    problem: Problem, walkers: Walkers, new: Array, correction: Array, rng: Rng, power: float = 1.0
) -> tuple[Walkers, Array]:
    """Run the Metropolis test on proposals; also return its log ratios."""
    new = problem.space.rounded(new)
    logp = problem.log_density(new)
    if power < 1:
        reference = problem.reference.log_density
        correction = correction + (1 - power) * (reference(new) - reference(walkers.x))
    accepted, log_ratio = involutive.transition(
        power * walkers.logp, power * logp, correction, -rng.standard_exponential(len(new))
    )
    x = np.where(accepted[:, None], new, walkers.x)
    return Walkers(x, np.where(accepted, logp, walkers.logp)), np.fmax(log_ratio, -np.inf)


def _probability(log_ratio: Array) -> Array:
    return np.exp(np.minimum(log_ratio, 0))


def _trajectory(
    problem: Problem, move: LocalMove, x: Array, rng: Rng, power: float
) -> tuple[Array, Array]:
    """Propose by Hamiltonian dynamics, with the integers held."""
    frame, is_real = move.frame, ~problem.space.is_integer

    def force(z: Array) -> Array:
        points = x + is_real * frame.stretch(z)
        gradient = problem.differentiated(points)[1]
        if power < 1:
            gradient = power * gradient + (1 - power) * problem.reference.gradient(points)
        return frame.pull(is_real * gradient)

    # Some short steps let a walker into, and out of, a place where the usual ones diverge.
    step_size = move.step_size * np.exp(-1.5 * rng.random((len(x), 1)) ** 3)
    steps, v = int(rng.integers(move.steps // 2, move.steps)) + 1, rng.standard_normal(x.shape)
    z, end = hamiltonian.leapfrog(force, np.zeros_like(x), v, step_size, steps)
    energies = hamiltonian.kinetic_energy(end), hamiltonian.kinetic_energy(v)
    return x + is_real * frame.stretch(z), involutive.log_correction(-energies[0], -energies[1], 0)


def _from_population(
    problem: Problem, move: LocalMove, x: Array, rng: Rng
) -> tuple[Array, Array, Array]:
    """Propose a step of a random kind for each walker; also return the corrections and kinds."""
    kind = rng.choice(4, len(x), p=SHARES[int(problem.space.is_integer.any())])
    new, correction = x.copy(), np.zeros(len(x))
    kinds: tuple[Any, ...] = _difference, _crank_nicolson, _shift, _rescale
    for which, propose in enumerate(kinds):
        rows = np.flatnonzero(kind == which)
        if rows.size:
            new[rows], correction[rows] = propose(problem, move, x[rows], rng)
    return new, correction, kind


def _difference(problem: Problem, move: LocalMove, x: Array, rng: Rng) -> tuple[Array, float]:
    """Step along the difference of two members of the population (ter Braak, 2006)."""
    first, *others = move.population[rng.integers(len(move.population), size=(4, len(x)))]
    differences = np.array(others) - first
    # The nearest of a few partners is usually in the same mode.
    nearest = np.abs(differences / move.frame.scale).sum(axis=2).argmin(axis=0)
    strides = move.stride * np.exp(rng.uniform(-1.5, 1, len(x))) * rng.choice([-1, 1], len(x))
    steps = strides[:, None] * differences[nearest, np.arange(len(x))]
    return involutive.random_walk(x, steps)[0], 0.0


def _crank_nicolson(problem: Problem, move: LocalMove, x: Array, rng: Rng) -> tuple[Array, Array]:
    """Take a step that leaves a Student-t invariant (Grumitt, Karamanis and Seljak, 2024)."""
    frame, df, size = move.frame, CRANK_NICOLSON_DF, x.shape[1]
    z = frame.whiten(x - frame.mean)
    radius = (z**2).sum(axis=1)
    spread = np.sqrt((df + radius) / rng.chisquare(df + size, len(x)))[:, None]
    angle = np.pi / 2 * min(move.stride, 0.5) ** rng.random((len(x), 1))
    z = np.cos(angle) * z + np.sin(angle) * spread * rng.standard_normal(z.shape)
    correction = log_student(radius, df, size) - log_student((z**2).sum(axis=1), df, size)
    return frame.mean + frame.stretch(z), correction


def _shift(problem: Problem, move: LocalMove, x: Array, rng: Rng) -> tuple[Array, float]:
    """Step along one coordinate; an integer sometimes leaps across its prior."""
    column = rng.integers(problem.size, size=len(x))
    is_integer, scale = problem.space.is_integer[column], move.frame.scale[column]
    whole = np.where(rng.random(len(x)) < 0.2, problem.reference.scale[column], scale.clip(min=1))
    scale = np.where(is_integer, whole, scale * np.exp(rng.uniform(-3, 1, len(x))))
    x[np.arange(len(x)), column] += scale * rng.standard_normal(len(x))
    return x, 0.0


def _rescale(problem: Problem, move: LocalMove, x: Array, rng: Rng) -> tuple[Array, Array]:
    """Multiply one coordinate's distance from the centre, which is how a heavy tail is crossed."""
    rows, column = np.arange(len(x)), rng.integers(problem.size, size=len(x))
    log_factor, centre = rng.standard_normal(len(x)), move.frame.mean[column]
    x[rows, column] = centre + np.exp(log_factor) * (x[rows, column] - centre)
    return x, log_factor
