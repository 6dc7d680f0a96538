"""Trials: points from h, or the ends of annealed paths that start there.

Either comes with a log density, real or effective, such that W = π / exp(log_h) has
E[W f(x)] = ∫π f. The rejection-driven chain sees nothing but W.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_rdim.densities.conditioned import Conditioned, Gaussian
from pymc_rdim.densities.mixture import Density
from pymc_rdim.exact.frames import log_standard_normal
from pymc_rdim.exact.kernels import hamiltonian, involutive
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.exact.settings import Path
from pymc_rdim.fit.budgets import PathLimit
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.reductions.emulator.density import Emulated
from pymc_rdim.reductions.groups.density import Grouped

_log = logging.getLogger(__name__)

LONGEST_STEP, WANTED_REJECTION = 1.0, 0.15
REPEATS = 4


class Arrival(NamedTuple):
    """States, with their log π and log_h, and the share of Metropolis steps that were accepted."""

    x: Array
    logp: Array
    log_h: Array
    acceptance: Array


def step_cost(problem: Problem, density: Density) -> float:
    """Return a rough count of seconds for one step of a path."""
    solving = 1e-9 * density.conditional.floats if isinstance(density, Conditioned) else 0.0
    return problem.gradient_cost + solving + 5e-8 * problem.size


def trial_cost(problem: Problem, density: Density, path: Path) -> float:
    """Return a rough count of seconds for one trial."""
    steps = path.steps + 1 if path.steps else 0
    return problem.cost + density.cost + steps * step_cost(problem, density)


def propose(
    problem: Problem, density: Density, path: Path, rng: Rng, count: int
) -> tuple[Array, Array]:
    """Return trials and their log_h."""
    if isinstance(density, Emulated):
        return propose(density.model, density.base, path, rng, count)
    if not isinstance(density, Conditioned):
        x = problem.space.rounded(density.sample(rng, count))
        return x, density.log_density(x)
    shared = density.marginal.sample(rng, count) if density.marginal else np.empty((count, 0))
    x, log_h = complete(problem, density, path, shared, rng)
    return x, log_h + density.log_marginal(shared)


def complete(
    problem: Problem, density: Conditioned | Grouped, path: Path, shared: Array, rng: Rng
) -> tuple[Array, Array]:
    """Return a trial for each row of φ, and its log_h given φ."""
    if path.steps and isinstance(density, Conditioned):
        x, _, log_h, _ = _forwards(problem, density, path, shared, rng)
    else:
        x, log_h = density.complete(rng, shared)
    return problem.space.rounded(x), log_h


def weigh(problem: Problem, density: Density, path: Path, x: Array, rng: Rng) -> Array:
    """Return log_h for states that did not arrive as trials."""
    if isinstance(density, Emulated):
        return weigh(density.model, density.base, path, x, rng)
    if not (path.steps and isinstance(density, Conditioned)):
        return density.log_density(x)
    return refresh(problem, density, Path(path.steps, path.step_size), x, rng).log_h


def refresh(problem: Problem, density: Conditioned, path: Path, x: Array, rng: Rng) -> Arrival:
    """Make the path's local steps, then draw W anew by running it backwards."""

    def run(rows: slice) -> Arrival:
        given = _Given(problem, density, x[rows, density.shared])
        z = given.frame.whiten(x[rows, density.latent] - given.frame.mean)
        end, acceptance = x[rows], np.full(len(z), np.nan)
        if path.local_steps:
            ones = np.ones(path.local_steps)
            z, residuals, acceptance = hamiltonian.travel(
                given.residual, z, ones, path.step_size, rng
            )
            if path.stride is not None:
                given = given.walked(z, residuals[-1], path.stride, rng)
            end = problem.space.rounded(given.point(z))
        logp = problem.log_density(end)
        log_h = given.log_h(z)
        if path.steps:
            log_weight = hamiltonian.anneal_back(given.residual, z, path.steps, path.step_size, rng)
            log_h = np.where(logp > -np.inf, logp - log_weight, log_h)
        return Arrival(end, logp, log_h + density.log_marginal(given.shared), acceptance)

    return _in_blocks(run, density, len(x))


def _forwards(
    problem: Problem, density: Conditioned, path: Path, shared: Array, rng: Rng
) -> Arrival:
    def run(rows: slice) -> Arrival:
        given = _Given(problem, density, shared[rows])
        start = rng.standard_normal((len(given.shared), len(density.latent)))
        z, log_weight, acceptance = hamiltonian.anneal(
            given.residual, start, path.steps, path.step_size, rng
        )
        # A path cannot start at zero density, so that trial stays a point: if the problem is an
        # emulated one, the true density may be positive there.
        is_path = log_weight > -np.inf
        logp = problem.log_density(x := given.point(np.where(is_path[:, None], z, start)))
        log_h = np.where(is_path, logp - log_weight, given.log_h(start))
        return Arrival(x, logp, log_h, acceptance)

    return _in_blocks(run, density, len(shared))


def _in_blocks(run: Callable[[slice], Arrival], density: Conditioned, count: int) -> Arrival:
    return Arrival(*map(np.concatenate, zip(*map(run, density.blocks(count)), strict=True)))


class _Given:
    """π given rows of φ, in the coordinates z in which h(θ | φ) is a standard normal."""

    def __init__(self, problem: Problem, density: Conditioned, shared: Array) -> None:
        assert isinstance(density.conditional, Gaussian)
        self._problem, self._density, self.shared = problem, density, shared
        self.frame = density.conditional.frames(shared)

    def point(self, z: Array) -> Array:
        return self._density.joined(self.shared, self.frame.mean + self.frame.stretch(z))

    def log_h(self, z: Array) -> Array:
        return log_standard_normal(z) - self.frame.log_volume

    def walked(self, z: Array, residual: Array, stride: Array, rng: Rng) -> "_Given":
        """Return π given φ after a Metropolis step in φ, with z held."""
        steps = rng.uniform(0.2, 1, (len(z), 1)) * rng.standard_normal(self.shared.shape) @ stride.T
        new = _Given(self._problem, self._density, involutive.random_walk(self.shared, steps)[0])
        proposed = self._problem.log_density(new.point(z)) - new.log_h(z)
        accepted, _ = involutive.transition(
            residual, proposed, 0.0, -rng.standard_exponential(len(z))
        )
        return _Given(
            self._problem, self._density, np.where(accepted[:, None], new.shared, self.shared)
        )

    def residual(self, z: Array) -> tuple[Array, Array]:
        logp, gradient = self._problem.differentiated(self.point(z))
        return logp - self.log_h(z), self.frame.pull(gradient[:, self._density.latent]) + z


def choose_path(
    problem: Problem, density: Conditioned, shared: Array, limit: PathLimit, rng: Rng
) -> Path | None:
    """Lengthen the path for as long as that makes an effective draw cheaper.

    ``shared`` holds typical rows of φ. Returns None if no path is within the limits.
    """
    effort, shared = problem.effort, shared.repeat(REPEATS, axis=0)

    def spread(log_weights: Array) -> float:
        first, second = (
            log_weights.reshape(-1, REPEATS)[:, i] for i in np.triu_indices(REPEATS, 1)
        )
        gaps = np.nan_to_num(np.abs(first - second), nan=1e10)
        return float(np.quantile(gaps, 0.6) / (0.84 * np.sqrt(2)))

    def log_price(path: Path) -> float:
        # The cost of an effective draw grows about this fast with the spread, which is wider
        # in the tails of φ.
        seconds = trial_cost(problem, density, path) + 2 * step_cost(problem, density)
        return np.log(seconds + effort.draw_seconds) + 2 * spreads[path]

    path, (x, log_h) = Path(0, LONGEST_STEP), density.complete(rng, shared)
    spreads, step_size = {path: spread(problem.log_density(x) - log_h)}, LONGEST_STEP
    while spreads[path] > limit.spread / 3 and path.steps < limit.steps:
        path = Path(max(3, 2 * path.steps + 1), step_size)
        _, logp, log_h, acceptance = _forwards(problem, density, path, shared, rng)
        spreads[path] = spread(logp - log_h)
        _log.debug("%s: spread %.3g, %.2f accepted", path, spreads[path], acceptance.mean())
        # A rejection turns a path round, so it must be rare; its rate goes as the step's square.
        change = np.sqrt(WANTED_REJECTION / (1.01 - acceptance.mean()))
        step_size = float(min(step_size * np.clip(change, 0.3, 1.5), LONGEST_STEP))
        best_hope = spreads[path] * np.sqrt(path.steps / limit.steps)
        is_dearer = log_price(path) > min(map(log_price, spreads))
        if (is_dearer and spreads[path] < limit.spread) or best_hope > limit.spread:
            break
    usable = [path for path, value in spreads.items() if value < limit.spread]
    return Path(min(usable, key=log_price).steps, step_size) if usable else None
