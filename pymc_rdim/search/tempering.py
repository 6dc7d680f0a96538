"""Moving a population through powers of π (Del Moral, Doucet and Jasra, 2006)."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pymc_rdim.densities.student.fit import fit_mixture, fit_student
from pymc_rdim.exact.moves import Walkers, adapted, first_move, offer, sweep
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.numerics import Array, Rng, effective_size, flattened, resample


def temper(
    problem: Problem,
    walkers: Walkers,
    powers: tuple[float, float],
    stages: int,
    sweeps: int,
    rng: Rng,
) -> Iterator[Walkers]:
    """Yield the population at each stage on the way from one power to another.

    Under a power of one, the reference density makes up the rest.
    """
    (power, goal), size, move = powers, problem.size, None
    steps = problem.effort.exploring_steps
    for remaining in range(stages - 1, -1, -1):
        reference = problem.reference.log_density(walkers.x) if min(powers) < 1 else 0
        gain = (goal - power) * (walkers.logp - reference)
        # A late stage takes longer strides, so that the schedule always ends.
        weights, share = flattened(gain, np.isfinite(gain).sum() * min(remaining / 10, 0.5))
        power = goal if share == 1 else power + share * (goal - power)
        old, walkers = walkers.x, walkers.take(resample(weights, len(weights), rng))
        distinct = effective_size(weights)
        if distinct > 3 * size + 10:
            walkers = _redistributed(problem, walkers, old, weights, power, rng)
        population = old if distinct < 10 else walkers.x
        fresh = first_move(problem, population, fit_student(population[::2], steps=1))
        move = replace(move or fresh, population=population, frame=fresh.frame)
        move = replace(move, duration=min(fresh.duration, steps * move.step_size))
        for _ in range(
            (2 if move.duration else sweeps) * (2 if share == 1 or distinct < 10 else 1)
        ):
            walkers, outcome = sweep(problem, move, walkers, rng, power)
            move = adapted(move, outcome, steps)
        yield walkers
        if share == 1:
            return


def _redistributed(
    problem: Problem, walkers: Walkers, x: Array, weights: Array, power: float, rng: Rng
) -> Walkers:
    """Offer draws from a fit to the weighted population, as local moves cannot change modes."""
    kept = weights > 1e-3 / len(x)
    fitted = fit_mixture(x[kept], weights[kept], most=4, sweeps=1)
    for _ in range(2):
        new = fitted.sample(rng, len(x))
        correction = fitted.log_density(walkers.x) - fitted.log_density(new)
        walkers, _ = offer(problem, walkers, new, correction, rng, power)
    return walkers
