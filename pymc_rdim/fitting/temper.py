"""Tempering from the reference density to the posterior, for targets with no useful mode."""

import numpy as np

from pymc_rdim.fitting.problem import Problem
from pymc_rdim.fitting.students import fit_mixture
from pymc_rdim.fitting.walkers import Walkers
from pymc_rdim.numerics import Array, Rng, effective_size, flattened, normalise, resample

MAX_STAGES = 60


def temper(problem: Problem, seeds: Array, rng: Rng) -> Array:
    """Return points that roughly follow π; ``seeds`` are points known to have positive density."""
    problem.announce("tempering")
    size, reference = problem.size, problem.reference
    count = problem.affordable(0.004, min(200 + 20 * size, 600), min(800 + 60 * size, 2000))
    x = problem.space.rounded(np.concatenate([reference.sample(rng, count), seeds[:8]]))
    walkers = Walkers(problem, x, problem.log_density(x), rng)
    power = 0.0

    def score(x: Array, height: Array) -> Array:
        return power * height + (1 - power) * reference.log_density(x)

    for stage in range(MAX_STAGES):
        gap = (1 - power) * (walkers.height - reference.log_density(walkers.x))
        alive = np.isfinite(gap).sum()
        # A late stage takes longer strides, so that the schedule always ends.
        weights, share = flattened(gap, alive * 0.5 * (1 - stage / MAX_STAGES))
        if stage == MAX_STAGES - 1:
            weights, share = normalise(gap), 1.0
        power = 1.0 if share == 1 else power + share * (1 - power)
        distinct = effective_size(weights)
        kept = weights > 1e-3 / count
        before = walkers.x[kept], weights[kept]
        walkers.keep(resample(weights, count, rng))
        if distinct > 3 * size + 10:
            bridge = fit_mixture(*before, most=4, sweeps=1)
            for _ in range(2):
                walkers.propose(
                    bridge.sample(rng, count), lambda x, h, q=bridge: score(x, h) - q.log_density(x)
                )
        sweeps = 4 if problem.is_costly else min(6 + size, 24)
        guides = x if distinct < 10 else walkers.x
        for _ in range(sweeps * (2 if power == 1 or distinct < 10 else 1)):
            walkers.step(score, guides)
        if power == 1:
            break
    return walkers.x
