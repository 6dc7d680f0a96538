"""The fit where the log density is the log of an unbiased estimate (Andrieu and Roberts, 2009).

The weights stay unbiased, so the families and the choice of c need no change. But a high weight may
be luck, which says nothing against h: a place counts as unreached only if new estimates agree.
"""

import logging
from dataclasses import replace

import numpy as np

from pymc_rdim.densities.mixture import Density
from pymc_rdim.densities.triangular.fit import by_influence
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.fit.audit import STRAY, cover, witness
from pymc_rdim.fit.candidate import Fit
from pymc_rdim.fit.first_round import explore, least_round
from pymc_rdim.fit.forecast import UNREACHED, choose_constant
from pymc_rdim.fit.learn import KEPT_DRAWS, refit
from pymc_rdim.fit.pool import Pool
from pymc_rdim.numerics import Array, Rng, log_sum_exp, normalise

_log = logging.getLogger(__name__)

REPEATS, MOST_REPEATED = 4, 64


def fit_noisy(problem: Problem, rng: Rng) -> Fit:
    """Refit to rounds of trials until they are enough, and local moves find nothing new."""
    start = explore(problem, rng)
    problem, draft, pool = start.problem, start.draft, start.pool
    size = 2 * least_round(problem, draft)
    for turn in range(problem.effort.rounds):
        problem.announce("refining the envelope")
        draft = refit(problem, draft, pool, turn, by_influence, is_hard=False)
        pool.add(draft.density, size)
        _log.debug("noisy round %d: pool size %.0f", turn, pool.size)
        if pool.size < 100 * (1 + problem.size) / (1 + turn / 4):
            continue
        level = pool.log_evidence + 1
        strays = witness(problem, draft.density, level, pool, draft.main_mode, False, rng).strays
        strays = rng.permutation(strays)[:MOST_REPEATED]
        strays = strays[excess(problem, draft.density, strays) > level + STRAY]
        if len(strays):
            pool.add(covering := cover(strays, draft.main_mode), size // 2)
        missed = unreached_mass(problem, draft.density, level, pool)
        _log.debug("noisy witness: %d strays, %.2g", len(strays), missed)
        draft = draft.covering(covering) if len(strays) else draft
        if missed < 5 * problem.effort.tolerated_mass:
            break
    rows, weights = pool.validation()
    log_ratios, seconds = (pool.logp - pool.log_density(draft.density))[rows], problem.cost
    # Under noise, near-independence costs a third more calls than a cycled chain's looser aim.
    plan = choose_constant(log_ratios, weights, pool.log_evidence, seconds, 0.0, is_cycled=True)
    missed = unreached_mass(problem, draft.density, max(plan.log_c, pool.log_evidence + 1), pool)
    plan = replace(plan, unreached_mass=missed).resting_on(pool.size)
    return Fit(problem, draft.density, plan, pool.draws(KEPT_DRAWS, rng))


def estimates(problem: Problem, x: Array, count: int) -> Array:
    """Return new estimates of log π, of shape (row, count), from points a rounding error away."""
    nudges = 4 * problem.space.resolution * (np.abs(x) + problem.reference.scale / 100)
    near = x[:, None] + np.arange(1, count + 1)[:, None] * nudges[:, None]
    return problem.log_density(near.reshape(-1, problem.size)).reshape(len(x), count)


def excess(problem: Problem, density: Density, x: Array) -> Array:
    """Return log(π/h) at points that may have been chosen for their luck."""
    if not len(x):
        return np.empty(0)
    logp = log_sum_exp(estimates(problem, x, REPEATS), axis=1) - np.log(REPEATS)
    return logp - density.log_density(x)


def unreached_mass(problem: Problem, density: Density, log_c: float, pool: Pool) -> float:
    """Return the pool's mass where π itself, and not only its estimate, far exceeds c·h."""
    level, weights = log_c + np.log(UNREACHED), normalise(pool.log_weights)
    rows = np.flatnonzero(pool.logp - pool.log_density(density) > level)
    if problem.is_noisy:
        tried, rest = np.split(rows[np.argsort(-weights[rows])], [MOST_REPEATED])
        is_real = excess(problem, density, pool.x[tried]) > level
        return float(weights[tried] @ is_real + weights[rest].sum() * is_real.sum() / MOST_REPEATED)
    return float(weights[rows].sum())


def noise_size(problem: Problem, x: Array) -> float:
    """Return the standard deviation of the log estimate at these typical points."""
    logp = np.ma.masked_invalid(estimates(problem, x, 128 // len(x)))
    # An estimate that is often zero counts as the log-normal one with the same variance.
    positive = max(logp.count(), 1) / logp.size
    return float(np.sqrt(np.ma.filled(logp.var(axis=1, ddof=1).mean(), 0) - np.log(positive)))
