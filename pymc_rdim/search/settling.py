"""Walkers that fill several peaks at once, each group learning its own peak's shape."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_rdim.densities.student.fit import fit_student
from pymc_rdim.exact.moves import Walkers, adapted, first_move, offer, sweep
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.numerics import Array, Rng, flattened, resample

REDRAWS = 6  # For each walker.


def spread(problem: Problem, x: Array, count: int, loose: Sequence[Array], rng: Rng) -> Array:
    """Return starts for a peak's walkers, spread over its ridges and its lesser summits.

    Each mask in ``loose`` marks coordinates that are drawn afresh together, and then resampled.
    """
    starts = np.tile(x, (count, 1))
    for mask in loose:
        fresh = problem.reference.sample(rng, REDRAWS * count)
        new = np.vstack([x, np.where(mask, fresh, x)])
        log_weights = problem.log_density(new) - problem.reference.log_density(new)
        rows = resample(flattened(log_weights, count / 3)[0], count, rng)
        starts[:, mask] = new[rng.permutation(rows)][:, mask]
    starts[: count // 4 + 1] = x
    return starts


def settle(
    problem: Problem, starts: Sequence[Array], frames: Sequence[Array], sweeps: int, rng: Rng
) -> list[Walkers]:
    """Move each group of starts until it roughly follows π. A group's frame may be far too wide."""
    counts, size = np.array([len(x) for x in starts]), problem.size
    group, first = np.repeat(np.arange(len(starts)), counts), np.cumsum(counts) - counts
    distinct, rows = np.unique(np.concatenate(starts), axis=0, return_inverse=True)
    walkers = Walkers(distinct, problem.log_density(distinct)).take(rows)
    roots = np.array(frames)[group]
    for turn in range(sweeps):
        x, everyone = walkers.x, np.arange(len(group))
        partners = first[group] + rng.integers(counts[group], size=(2, len(x)))
        # Differential evolution (ter Braak, 2006), once the group has spread.
        steps = x[partners[0]] - x[partners[1]]
        by_frame = ~steps.any(axis=1) | (rng.random(len(x)) < max(0.15, 1 - turn / 8))
        steps[by_frame] = np.einsum("sij,sj->si", roots, rng.standard_normal(x.shape))[by_frame]
        steps *= 10 ** (-2.5 * rng.random((len(x), 1)) ** 4) * 2 / size**0.5
        walkers, _ = offer(problem, walkers, x + steps, np.zeros(len(x)), rng)
        # A walker left far below its group is on a ledge with no mass.
        depth = (size + 8) * max(1, 4 - turn / 4)
        is_low = walkers.logp < np.maximum.reduceat(walkers.logp, first)[group] - depth
        walkers = walkers.take(np.where(is_low, partners[0], everyone))
    return [walkers.take(group == i) for i in range(len(starts))]


def travel(problem: Problem, x: Array, rng: Rng) -> Array:
    """Return many draws by Hamiltonian moves from these, for ridges that random steps creep on."""
    effort, visited = problem.effort, []
    problem = replace(problem, effort=replace(effort, hamiltonian_size=0))
    walkers, move = Walkers(x, problem.log_density(x)), first_move(problem, x, fit_student(x))
    for _ in range(effort.travelling_sweeps):
        move = replace(move, duration=effort.exploring_steps * move.step_size)
        walkers, outcome = sweep(problem, move, walkers, rng)
        visited.append(walkers.x)
        later = np.concatenate(visited[len(visited) // 3 :])
        frame = first_move(problem, later, fit_student(later, steps=1)).frame
        move = replace(
            adapted(move, outcome, effort.exploring_steps), frame=frame, population=later
        )
    return later
