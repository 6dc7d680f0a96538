"""The random walk that is cycled with a poor envelope: Tierney's hybrid kernel."""

import numpy as np

from pymc_rdim.fitting.problem import Problem
from pymc_rdim.kernels import involutive
from pymc_rdim.numerics import Array, Rng

STEPS = 2


def walk(
    problem: Problem, x: Array, logp: float, factor: Array, rng: Rng
) -> tuple[Array, float, float]:
    """Take a few steps; return the state, its log density, and the share accepted."""
    accepted_steps = 0
    for _ in range(STEPS):
        z = np.exp(rng.uniform(-2.5, 0.5)) * (factor @ rng.standard_normal(len(x)))
        new = problem.space.rounded(involutive.random_walk(x, z)[0])
        new_logp = float(problem.log_density(new[None])[0])
        if involutive.transition(logp, new_logp, 0.0, -rng.standard_exponential())[0]:
            x, logp, accepted_steps = new, new_logp, accepted_steps + 1
    return x, logp, accepted_steps / STEPS
