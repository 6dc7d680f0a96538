"""Walkers that fill several peaks at once, each group learning its own peak's shape."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_rdim.budgets import TOLERATED_MASS, Allowance
from pymc_rdim.densities.defensive import DefensiveMixture
from pymc_rdim.densities.mixture import Mixture
from pymc_rdim.densities.pool import Pool
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.densities.student.fit import fit_student
from pymc_rdim.exact.moves import Walkers, metropolis
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng, flattened, normalise, resample
from pymc_rdim.search.first_round import MOST_DF, USELESS_EFFICIENCY, first_round, fit_to_walkers
from pymc_rdim.search.peaks.survey import Survey
from pymc_rdim.search.start import Findings, SearchReport
from pymc_rdim.search.walkers.tuner import Tuner, frame_of

WALKERS, SWEEPS = Allowance(0.01, 400, 1500), Allowance(0.3, 24, 60)
TRAVELLERS, TRAVELLING_SWEEPS = Allowance(0.03, 150, 400), 30
REDRAWS = 6  # For each walker.


class Seeds(NamedTuple):
    """For each peak with mass: its share of the walkers, their starts, and draws of its shape."""

    shares: Array
    starts: list[Array]
    clouds: list[Array]


def seed_peaks(survey: Survey, rng: Rng) -> Seeds:
    """Share walkers among the peaks by the roots of their masses, so that light ones have some."""
    posterior, size = survey.posterior, survey.posterior.size
    masses = normalise(np.array([peak.log_mass for peak in survey.heavy]))
    peaks = survey.heavy[: np.count_nonzero(masses > TOLERATED_MASS)]
    shares = normalise(np.log(masses[: len(peaks)]) / 2)
    total = max(WALKERS.at(posterior.cost), 6 * min(size, 16) ** 2)
    counts = np.maximum(shares * total, 4 * size + 8).astype(int)
    means = posterior.wrapped(np.array([peak.laplace.mean for peak in peaks]))
    starts = [
        spread(posterior, x, n, survey.loose, rng) for x, n in zip(means, counts, strict=True)
    ]
    clouds = [survey.ordered(p.laplace.sample(rng, n)) for p, n in zip(peaks, counts, strict=True)]
    return Seeds(shares, starts, clouds)


def fill_peaks(
    posterior: Posterior,
    seeds: Seeds,
    report: SearchReport,
    rng: Rng,
    travel: Callable[[Array], Array | None] | None = None,
) -> Findings:
    """Settle each peak's walkers, and fit a first mixture to them.

    If that is poor they `travel`, which a posterior with no gradient of its own may do elsewhere.
    """
    travel = travel or partial(travelled, posterior, rng=rng)
    sweeps = SWEEPS.at(posterior.cost * sum(map(len, seeds.starts)))
    frames = [fit_student(cloud).factor for cloud in seeds.clouds]
    groups = [walkers.x for walkers in settle(posterior, seeds.starts, frames, sweeps, rng)]
    findings = _from_groups(posterior, groups, seeds.shares, report, rng)
    if findings.pool.size >= 2 * USELESS_EFFICIENCY * len(findings.pool.x):
        return findings
    counts = np.maximum(seeds.shares * TRAVELLERS.at(posterior.cost), 2 * posterior.size)
    moved = (travel(x[-int(count) :]) for x, count in zip(groups, counts, strict=True))
    groups = [x for x in moved if x is not None]
    return _from_groups(posterior, groups, seeds.shares, report, rng) if groups else findings


def _from_groups(
    posterior: Posterior, groups: list[Array], shares: Array, report: SearchReport, rng: Rng
) -> Findings:
    """Start from each peak's walkers. Groups that have met are one mode."""
    shapes: list[StudentT] = []
    masses: list[float] = []
    for x, share in zip(groups, shares, strict=True):
        radii = [np.median(shape.squared_radius(x)) for shape in shapes]
        if min(radii, default=np.inf) < 1.5 * posterior.size + 4:
            masses[int(np.argmin(radii))] += share
        else:
            shapes.append(fit_student(x, most_df=MOST_DF))
            masses.append(share)
    modes, x = Mixture.of(zip(masses, shapes, strict=True)), np.concatenate(groups)
    core = Mixture.of([(1.0, fit_to_walkers(posterior, x, modes)), (0.3, modes)])
    mixture, pool = DefensiveMixture(core, modes), Pool(posterior, rng)
    pool.add(mixture.density, 2 * first_round(posterior, mixture))
    return Findings(posterior, mixture, pool, replace(report, modes=len(shapes)))


def spread(posterior: Posterior, x: Array, count: int, loose: Sequence[Array], rng: Rng) -> Array:
    """Return starts for a peak's walkers, spread over its ridges and its lesser summits.

    Each mask in ``loose`` marks coordinates that are drawn afresh together, and then resampled.
    """
    starts = np.tile(x, (count, 1))
    for mask in loose:
        fresh = posterior.rough_prior.sample(rng, REDRAWS * count)
        new = np.vstack([x, np.where(mask, fresh, x)])
        log_weights = posterior.log_density(new) - posterior.rough_prior.log_density(new)
        rows = resample(flattened(log_weights, count / 3)[0], count, rng)
        starts[:, mask] = new[rng.permutation(rows)][:, mask]
    starts[: count // 4 + 1] = x
    return starts


def settle(
    posterior: Posterior, starts: Sequence[Array], frames: Sequence[Array], sweeps: int, rng: Rng
) -> list[Walkers]:
    """Move each group of starts until it roughly follows π. A group's frame may be far too wide."""
    counts, size = np.array([len(x) for x in starts]), posterior.size
    group, first = np.repeat(np.arange(len(starts)), counts), np.cumsum(counts) - counts
    distinct, rows = np.unique(np.concatenate(starts), axis=0, return_inverse=True)
    walkers = Walkers(distinct, posterior.log_density(distinct)).take(rows)
    roots = np.array(frames)[group]
    for turn in range(sweeps):
        x, everyone = walkers.x, np.arange(len(group))
        partners = first[group] + rng.integers(counts[group], size=(2, len(x)))
        # Differential evolution (ter Braak, 2006), once the group has spread.
        steps = x[partners[0]] - x[partners[1]]
        by_frame = ~steps.any(axis=1) | (rng.random(len(x)) < max(0.15, 1 - turn / 8))
        steps[by_frame] = np.einsum("sij,sj->si", roots, rng.standard_normal(x.shape))[by_frame]
        steps *= 10 ** (-2.5 * rng.random((len(x), 1)) ** 4) * 2 / size**0.5
        walkers, _ = metropolis(posterior, walkers, posterior.wrapped(x + steps), 0.0, rng)
        # A walker left far below its group is on a ledge with no mass.
        depth = (size + 8) * max(1, 4 - turn / 4)
        is_low = walkers.logp < np.maximum.reduceat(walkers.logp, first)[group] - depth
        walkers = walkers.take(np.where(is_low, partners[0], everyone))
    return [walkers.take(group == i) for i in range(len(starts))]


def travelled(posterior: Posterior, x: Array, rng: Rng) -> Array | None:
    """Return many draws by Hamiltonian moves from these, for ridges that random steps creep on."""
    if not posterior.has_gradient:
        return None
    tuner, visited = Tuner(posterior, x, frame_of(fit_student(x)), least_reals=0), []
    tuner.refit(x, tuner.move.frame, duration=np.inf)
    walkers = Walkers.at(posterior, x)
    for _ in range(TRAVELLING_SWEEPS):
        walkers, _ = tuner.sweep(posterior, walkers, rng)
        visited.append(walkers.x)
        later = np.concatenate(visited[len(visited) // 3 :])
        tuner.refit(later, frame_of(fit_student(later, steps=1)), duration=np.inf)
    return later
