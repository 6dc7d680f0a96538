"""Tempering from the reference density to the posterior, for targets with no useful mode."""

import numpy as np

from pymc_rdim.fitting.problem import Problem
from pymc_rdim.fitting.walkers import Walkers
from pymc_rdim.numerics import Array, Rng, flattened, normalise

MAX_STAGES = 60


def temper(problem: Problem, seeds: Array, rng: Rng) -> Array:
    """Return points that roughly follow π; ``seeds`` are points known to have positive density."""
    problem.announce("tempering")
    size, reference = problem.size, problem.reference
    count = problem.affordable(0.004, min(200 + 20 * size, 600), min(600 + 25 * size, 2000))
    x = problem.space.rounded(np.concatenate([reference.sample(rng, count), seeds[:8]]))
    walkers = Walkers(problem, x, problem.log_density(x), rng)
    power = 0.0

    def score(x: Array, logp: Array) -> Array:
        return power * logp + (1 - power) * reference.log_density(x)

    for stage in range(MAX_STAGES):
        gap = (1 - power) * (walkers.logp - reference.log_density(walkers.x))
        alive = np.isfinite(gap).sum()
        # A late stage takes longer strides, so that the schedule always ends.
        weights, share = flattened(gap, alive * 0.5 * (1 - stage / MAX_STAGES))
        if stage == MAX_STAGES - 1:
            weights, share = normalise(gap), 1.0
        power = 1.0 if share == 1 else power + share * (1 - power)
        sweeps = problem.sweeps(4, min(4 + size // 2, 24))
        walkers.advance(weights, score, sweeps * (2 if power == 1 else 1))
        if power == 1:
            break
    return walkers.x
