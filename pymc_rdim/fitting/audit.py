"""Looking for mass where the envelope proposes too little, by moves that do not use it."""

from functools import partial

import numpy as np

from pymc_rdim.envelopes.density import Density, Mixture
from pymc_rdim.envelopes.student import StudentT
from pymc_rdim.fitting.pool import Pool
from pymc_rdim.fitting.problem import Problem
from pymc_rdim.fitting.students import fit_mixture, fit_student, robust_scale
from pymc_rdim.fitting.walkers import Walkers
from pymc_rdim.numerics import Array, Rng, flattened, normalise, resample

SUSPECT = np.log(5.0)  # A point is suspect where π exceeds c·h by this much.
CEILING = np.log(300.0)  # Walkers are drawn towards weights up to this.


def find_suspects(
    problem: Problem, density: Density, log_c: float, pool: Pool, thorough: bool, rng: Rng
) -> Array:
    """Walk from the pool's points towards high weights; return the suspect points visited."""
    problem.announce("auditing")
    if thorough:
        count, steps = problem.affordable(0.001, 64, 400), 4 * problem.sweeps(4, 8)
    else:
        count, steps = problem.affordable(0.0003, 32, 128), 4 * problem.sweeps(2, 3)
    weights, _ = flattened(pool.log_weights, min(count, len(pool.x) / 2))
    guide_rows = resample(weights, 4 * count, rng)
    guides = pool.x[guide_rows]
    rows = resample(weights, 8 * count, rng)
    walkers = Walkers(problem, pool.x[rows], pool.logp[rows], rng)
    suspects, pull = [np.empty((0, problem.size))], np.zeros(len(rows))
    for step in range(0, steps + 1, 4):
        log_weights = walkers.logp - density.log_density(walkers.x) - log_c
        if step:
            suspects.append(walkers.x[log_weights > SUSPECT])
        if step == steps:
            break
        # Splitting: walkers that climb in weight multiply, so rare regions are soon crowded.
        lure = log_weights.clip(-3, CEILING)
        rows = resample(normalise(lure - pull), count, rng)
        walkers.keep(rows)
        pull = lure[rows]
        for _ in range(4):
            walkers.step(partial(_powered, 1.0), walkers.x if step > 8 and step % 8 else guides)
    floor = np.quantile(pool.logp[guide_rows], 0.05) - 6
    x, logp = _along_axes(problem, guides, rng)
    suspects.append(x[(logp > floor) & (logp - density.log_density(x) - log_c > SUSPECT)])
    return np.unique(np.concatenate(suspects), axis=0)


def anneal(
    problem: Problem, density: Density, log_c: float, pool: Pool, direction: int, rng: Rng
) -> Array:
    """Anneal from π to π^β, and return the points visited where h falls short.

    A rising β (direction 1) runs down a funnel's neck, and a falling one out of its mouth and along
    ridges. A walk only creeps in either.
    """
    problem.announce("auditing")
    count = problem.affordable(
        0.001, 40 + 12 * min(problem.size, 20), 200 + 30 * min(problem.size, 20)
    )
    rows = resample(flattened(pool.log_weights, min(count, len(pool.x) / 2))[0], count, rng)
    walkers, power, suspects = Walkers(problem, pool.x[rows], pool.logp[rows], rng), 1.0, []
    for _ in range(problem.sweeps(6, 12)):
        gains = np.where(np.isfinite(walkers.logp), 0.25 * direction * walkers.logp, -np.inf)
        weights, share = flattened(gains, 0.6 * count)
        power += 0.25 * direction * share
        walkers.advance(weights, partial(_powered, power), problem.sweeps(2, 4))
        log_weights = walkers.logp - density.log_density(walkers.x) - log_c
        # Far past the envelope's edge there is little mass, and a cover there would be wasted.
        suspects.append(walkers.x[(log_weights > 0) & (log_weights < 3 * CEILING)])
        if np.median(log_weights) > 2 * CEILING or not 0.45 < power < 2:
            break
    return np.unique(np.concatenate(suspects), axis=0)


def _powered(power: float, x: Array, logp: Array) -> Array:
    return power * logp


def _along_axes(problem: Problem, points: Array, rng: Rng) -> tuple[Array, Array]:
    """Push one coordinate at a time far out. Among many, no walk would pick the right one."""
    rows = np.arange(problem.affordable(0.002, 8 * problem.size, 32 * problem.size))
    columns, side = rows % problem.size, np.where(rows // problem.size % 2, 1, -1)
    spread = robust_scale(points, np.ones(len(points)))[1]
    x = points[rng.integers(len(points), size=len(rows))]
    x[rows, columns] += side * spread[columns] * np.exp(rng.uniform(1, 2.3, len(rows)))
    x = problem.space.rounded(x)
    return x, problem.log_density(x)


def cover(suspects: Array, bulk: StudentT) -> Mixture:
    """Return a density around the suspects, whose trials will show how much mass is there."""
    count, size = suspects.shape
    if count > 4 * size + 10:
        weights = np.full(count, 1 / count)
        fitted = [
            *fit_mixture(suspects, weights, most=4, sweeps=1).parts(),
            (0.3, fit_student(suspects, weights)),
        ]
        parts = [(w, t.widened(1.25, min(t.df, 5.0))) for w, t in fitted if isinstance(t, StudentT)]
    else:
        centres = suspects[:: max(1, count // 3)]
        parts = [(0.2, StudentT(x, bulk.factor * s, 4.0)) for x in centres for s in (0.2, 0.8)]
    return Mixture.of(parts + _shifted(suspects, bulk))


def _shifted(suspects: Array, bulk: StudentT) -> list[tuple[float, StudentT]]:
    """Return copies of the bulk, each moved out along a coordinate in which suspects stand out."""
    spread = np.linalg.norm(bulk.factor, axis=1)
    z = (suspects - bulk.mean) / spread
    z = np.hstack([z, -z])
    votes = np.bincount(z.argmax(axis=1), z.max(axis=1) > 3.5, z.shape[1])
    parts = []
    for choice in np.argsort(-votes)[: min(3, np.count_nonzero(votes))]:
        column, side = choice % len(spread), 1 - 2 * (choice >= len(spread))
        distance = spread[column] * np.quantile(z[z[:, choice] > 3.5, choice], 0.25)
        mean, frame = bulk.mean.copy(), np.column_stack([bulk.factor, np.zeros(len(spread))])
        mean[column] += side * distance
        frame[column] = 0
        frame[column, -1] = distance / 3
        parts.append((0.4, StudentT.from_frame(mean, frame, bulk.df)))
    return parts
