"""Walkers that fill several peaks at once, each group learning its own peak's shape.

A walker proposes x + γ (a − b), for two others a and b of its group: differential evolution (ter
Braak, 2006). A group starts at one point, so its first steps come from a frame instead. Stragglers
are moved to their fellows, so the walkers follow π only roughly: they are a start, and never draws.
"""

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
from pymc_rdim.exact.tuner import Tuner
from pymc_rdim.numerics import Array, Rng, flattened, normalise, resample
from pymc_rdim.search.first_round import MOST_DF, USELESS_EFFICIENCY, first_round, fit_to_walkers
from pymc_rdim.search.peaks.survey import Survey, first_frame
from pymc_rdim.search.start import Findings, SearchReport

WALKERS, SWEEPS = Allowance(0.01, 400, 1500), Allowance(0.3, 24, 60)
TRAVELLERS, TRAVELLING_SWEEPS = Allowance(0.03, 150, 400), 30
# A covariance has about size² entries, so the walkers grow as that does, while it is affordable.
WALKERS_PER_ENTRY, COUNTED_SIZE = 6, 16
BASE_GROUP, GROUP_PER_COORDINATE = 8, 4  # The lightest peak's group must still span its space.
# Loose coordinates: draws for each walker, and walkers for each effective draw among those.
REDRAWS, WALKERS_PER_EFFECTIVE = 6, 3
HELD_SHARE = 0.25  # These walkers start at the summit, in case no redrawn point is any good.

FRAME_SWEEPS, LEAST_FRAME_SHARE = 8, 0.15  # Steps from the frame fade, but a flat group needs some.
# Most steps are near the usual 2 / √size. A few are far shorter, for a frame that is far too wide.
STEP_DECADES, STEP_SKEW = 2.5, 4
# A draw lies about size / 2 nats below the summit, so one size + LEDGE below is on a ledge with no
# mass. The first sweeps allow several times that, and one time less every few sweeps.
LEDGE, FIRST_LENIENCE, SWEEPS_PER_LENIENCE = 8, 4, 4
BURN_IN = 3  # The first of these many parts of a journey is dropped.

MET_SLOPE, MET_BASE = 1.5, 4  # Groups have met if one's squared radii in the other are like χ².
# Of one Student-t for each mode, against one for the flexible fit to all walkers.
MODES_WEIGHT = 0.3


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
    total = max(WALKERS.at(posterior.cost), WALKERS_PER_ENTRY * min(size, COUNTED_SIZE) ** 2)
    counts = np.maximum(shares * total, BASE_GROUP + GROUP_PER_COORDINATE * size).astype(int)
    means = posterior.wrapped(np.array([peak.laplace.mean for peak in peaks]))
    starts = [
        spread(posterior, x, n, survey.loose, rng) for x, n in zip(means, counts, strict=True)
    ]
    clouds = [survey.ordered(p.laplace.sample(rng, n)) for p, n in zip(peaks, counts, strict=True)]
    return Seeds(shares, starts, clouds)


def seed_point(posterior: Posterior, x: Array, rng: Rng) -> Seeds:
    """Start all the walkers at one point, where nothing is known of the shape."""
    starts = np.tile(x, (WALKERS.at(posterior.cost), 1))
    cloud = starts + rng.standard_normal(starts.shape) @ first_frame(posterior)
    return Seeds(np.ones(1), [starts], [cloud])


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
        if min(radii, default=np.inf) < MET_SLOPE * posterior.size + MET_BASE:
            masses[int(np.argmin(radii))] += share
        else:
            shapes.append(fit_student(x, most_df=MOST_DF))
            masses.append(share)
    modes, x = Mixture.of(zip(masses, shapes, strict=True)), np.concatenate(groups)
    core = Mixture.of([(1.0, fit_to_walkers(posterior, x, modes)), (MODES_WEIGHT, modes)])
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
        rows = resample(flattened(log_weights, count / WALKERS_PER_EFFECTIVE)[0], count, rng)
        starts[:, mask] = new[rng.permutation(rows)][:, mask]
    starts[: int(HELD_SHARE * count) + 1] = x
    return starts


def settle(
    posterior: Posterior, starts: Sequence[Array], frames: Sequence[Array], sweeps: int, rng: Rng
) -> list[Walkers]:
    """Move each group of starts until it roughly follows π. A group's frame may be far too wide."""
    counts, size = np.array([len(x) for x in starts]), posterior.size
    group, first = np.repeat(np.arange(len(starts)), counts), np.cumsum(counts) - counts
    distinct, rows = np.unique(np.concatenate(starts), axis=0, return_inverse=True)
    walkers = Walkers.at(posterior, distinct).take(rows)
    roots = np.array(frames)[group]
    for sweep in range(sweeps):
        partners = first[group] + rng.integers(counts[group], size=(2, len(group)))
        frame_share = max(LEAST_FRAME_SHARE, 1 - sweep / FRAME_SWEEPS)
        steps = _steps(walkers.x[partners[0]] - walkers.x[partners[1]], roots, frame_share, rng)
        walkers, _ = metropolis(posterior, walkers, posterior.wrapped(walkers.x + steps), 0.0, rng)
        depth = (size + LEDGE) * max(1, FIRST_LENIENCE - sweep / SWEEPS_PER_LENIENCE)
        is_low = walkers.logp < np.maximum.reduceat(walkers.logp, first)[group] - depth
        walkers = walkers.take(np.where(is_low, partners[0], np.arange(len(group))))
    return [walkers.take(group == i) for i in range(len(starts))]


def _steps(differences: Array, frames: Array, frame_share: float, rng: Rng) -> Array:
    """Return a step for each walker: along its partners' difference, or else from its frame."""
    count, size = differences.shape
    by_frame = ~differences.any(axis=1) | (rng.random(count) < frame_share)
    normal = np.einsum("sij,sj->si", frames, rng.standard_normal((count, size)))
    shortening = 10 ** (-STEP_DECADES * rng.random((count, 1)) ** STEP_SKEW)
    return np.where(by_frame[:, None], normal, differences) * (shortening * 2 / size**0.5)


def travelled(posterior: Posterior, x: Array, rng: Rng) -> Array | None:
    """Return many draws by Hamiltonian moves from these, for ridges that random steps creep on."""
    if not posterior.has_gradient:
        return None
    tuner, visited = Tuner(posterior, x, fit_student(x).frame, least_reals=0), []
    tuner.refit(x, tuner.move.frame, duration=np.inf)
    walkers = Walkers.at(posterior, x)
    for _ in range(TRAVELLING_SWEEPS):
        walkers, _ = tuner.sweep(posterior, walkers, rng)
        visited.append(walkers.x)
        later = np.concatenate(visited[len(visited) // BURN_IN :])
        tuner.refit(later, fit_student(later, steps=1).frame, duration=np.inf)
    return later
