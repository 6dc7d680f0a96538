"""Confirming an envelope by local moves, which share nothing with it.

Exact draws stay exact under any valid kernel. So if walkers that start from the chain's own draws
drift to where π far exceeds c·h, the chain is missing mass there.
"""

from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from pymc_rdim.densities.mixture import Density, Mixture
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.densities.student.fit import fit_mixture, fit_student
from pymc_rdim.exact.moves import adapted, first_move, sweep
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.fit.forecast import UNREACHED
from pymc_rdim.fit.pool import Pool
from pymc_rdim.numerics import Array, Rng, normalise, resample
from pymc_rdim.search.tempering import temper

STRAY = np.log(5.0)  # A walker has strayed where π exceeds c·h by this much.
# Walkers are split in proportion to their weight under the envelope, between these limits.
SPLIT_RANGE = -3.0, np.log(300.0)
SWEEPS_BETWEEN_SPLITS = 4


@dataclass(frozen=True)
class Testimony:
    """The places where walkers strayed, and their share of time where π > 10 c·h."""

    strays: Array
    unreached_mass: float


def witness(
    problem: Problem,
    density: Density,
    log_c: float,
    pool: Pool,
    shape: StudentT,
    thorough: bool,
    rng: Rng,
) -> Testimony:
    """Move walkers from the pool's draws until they have travelled.

    They form a weighted ensemble (Huber and Kim, 1996): those that climb in weight are split and
    share their mass, so that a rare region is soon crowded and still weighed without bias.
    """
    problem.announce("confirming")
    effort = problem.effort
    count = (effort.full_witness if thorough else effort.light_witness).at(problem.cost)
    walkers = pool.draws(8 * count, rng, least=count)
    move = first_move(problem, walkers.x, shape)
    least = problem.sweeps(4, 8) if thorough else problem.sweeps(2, 3)
    most = effort.witness_sweeps // SWEEPS_BETWEEN_SPLITS if thorough else 2 * least
    least, most = (2, 4) if move.duration else (least, least if problem.is_costly else most)
    start, origins, log_mass = walkers.x, walkers.x, np.zeros(len(walkers.x))
    log_weights = walkers.logp - density.log_density(walkers.x) - log_c
    strays, shares = [], []
    for split in range(1, most + 1):
        tilt = log_weights.clip(*SPLIT_RANGE)
        rows = resample(normalise(log_mass + tilt), count, rng)
        walkers, origins, log_mass = walkers.take(rows), origins[rows], -tilt[rows]
        if split > 2:
            move = replace(move, population=np.concatenate([start[:count], walkers.x]))
        for _ in range(SWEEPS_BETWEEN_SPLITS):
            walkers, outcome = sweep(problem, move, walkers, rng)
            move = adapted(move, outcome, effort.exploring_steps)
        log_weights = walkers.logp - density.log_density(walkers.x) - log_c
        strays.append(walkers.x[log_weights > STRAY])
        shares.append(normalise(log_mass) @ (log_weights > np.log(UNREACHED)))
        # Between independent draws, the mean squared step is 2.
        if split >= least and np.median(move.frame.whiten(walkers.x - origins) ** 2) > 0.5:
            break
    return Testimony(np.unique(np.concatenate(strays), axis=0), np.mean(shares[len(shares) // 2 :]))


def tempered_strays(
    problem: Problem, density: Density, log_c: float, pool: Pool, power: float, rng: Rng
) -> Array:
    """Temper from π towards another power of it, and return where walkers outweighed c·h.

    A higher power runs down a funnel's neck, and a lower one out of its mouth and along ridges. At
    the posterior's own, walkers only creep in either.
    """
    count = problem.effort.tempered_witness.at(problem.cost) + 12 * min(problem.size, 20)
    walkers, strays = pool.draws(count, rng, least=count), []
    stages = temper(problem, walkers, (1, power), 60, problem.sweeps(2, 4), rng)
    for walkers in islice(stages, problem.sweeps(6, 12)):
        log_weights = walkers.logp - density.log_density(walkers.x) - log_c
        # Far past the envelope's edge there is little mass, and a cover there would be wasted.
        strays.append(walkers.x[(log_weights > 0) & (log_weights < 3 * SPLIT_RANGE[1])])
        if np.median(log_weights) > 2 * SPLIT_RANGE[1]:
            break
    return np.unique(np.concatenate(strays), axis=0)


def cover(strays: Array, mode: StudentT) -> Mixture:
    """Return a density around the strays, whose trials will show how much mass is there."""
    count, size = strays.shape
    if count <= 4 * size + 10:
        centres = strays[:: max(1, count // 3)]
        return Mixture.of(
            (1, StudentT(x, mode.factor * s, 4.0)) for x in centres for s in (0.2, 0.8)
        )
    weights = np.full(count, 1 / count)
    fitted = [*fit_mixture(strays, weights, most=4, sweeps=1).parts(), (0.3, fit_student(strays))]
    return Mixture.of(
        (w, t.widened(1.25, min(t.df, 5.0))) for w, t in fitted if isinstance(t, StudentT)
    )
