"""Finding where the mass is: by climbing where that works, and by tempering where it does not."""

from dataclasses import replace
from typing import overload

import numpy as np

from pymc_rdim.envelopes.conditioned import Conditioned
from pymc_rdim.envelopes.density import Density, Mixture
from pymc_rdim.envelopes.student import StudentT
from pymc_rdim.errors import ModelError
from pymc_rdim.fitting.checks import refuse_improper
from pymc_rdim.fitting.draft import Draft, Exploration
from pymc_rdim.fitting.families import Knowledge
from pymc_rdim.fitting.families.students import fit_mixture, fit_student, mixture_components
from pymc_rdim.fitting.families.transport import by_influence
from pymc_rdim.fitting.pool import Pool
from pymc_rdim.fitting.problem import Problem
from pymc_rdim.fitting.search import Peak, Survey, finite_points, search
from pymc_rdim.fitting.walkers import Walkers, adapted, first_move, offer, sweep
from pymc_rdim.numerics import Array, Rng, effective_size, flattened, normalise, resample


@overload
def explore(problem: Problem, rng: Rng) -> Exploration: ...
@overload
def explore(problem: Problem, rng: Rng, tempers: bool) -> Exploration | None: ...
def explore(problem: Problem, rng: Rng, tempers: bool = True) -> Exploration | None:
    """Find the mass, and draw a first round of trials there.

    A head start spares the tempering if it is of use, but never the search. Returns None if
    tempering is needed and not allowed.
    """
    head_start = None if isinstance(problem.head_start, Conditioned) else problem.head_start
    x, logp = finite_points(problem, rng)
    seeds = x[np.argsort(-logp)[: min(8, np.isfinite(logp).sum())]]
    survey = None if problem.space.is_integer.any() else search(problem, x, logp, rng)
    best = seeds[0] if survey is None else survey.peaks[0].laplace.mean
    problem = replace(problem, angle_centre=problem.space.wrapped(best))
    if survey is not None:
        top = survey.peaks[0].laplace
        refuse_improper(problem, top.mean, top, np.array([p.laplace.mean for p in survey.peaks]))
    laplace = _laplace(problem, survey)
    found = len(laplace.components) if laplace else 1, survey is None or survey.is_complete
    useless, efficiency = problem.effort.useless_efficiency, 0.0
    if laplace is not None and survey is not None:
        draft, pool = Draft(laplace, laplace), Pool(problem, rng)
        draft = draft if head_start is None else draft.joined_by(head_start)
        efficiency = pool.add(draft.density, first_round(problem, draft))
        if efficiency > useless and (survey.is_regular or head_start is not None):
            return Exploration(problem, draft, pool, survey.is_regular, *found)
    if not tempers:
        return None
    draft = _from_population(
        problem, temper(problem, seeds, rng).x, laplace if efficiency > useless / 10 else None
    )
    draft, pool = draft if head_start is None else draft.joined_by(head_start), Pool(problem, rng)
    if not pool.add(draft.density, 2 * first_round(problem, draft)):
        raise ModelError(
            f"The density is positive at {problem.space.describe(seeds[0])} but at almost no point "
            "near it. Write an equality constraint into the parameters, not into a Potential."
        )
    if (cover := _around_neglected(problem, draft, pool, survey)) is not None:
        draft = draft.covering(cover)
        pool.add(cover, first_round(problem, draft))
    return Exploration(problem, draft, pool, False, *found)


def least_round(problem: Problem, draft: Draft) -> int:
    """Return the fewest trials from which a draft can be improved."""
    return 300 + 40 * problem.size + 150 * min(len(draft.modes.components), 8)


def first_round(problem: Problem, draft: Draft) -> int:
    """Return how many trials a first round draws."""
    least = least_round(problem, draft)
    return problem.affordable(0.004, least, 2000 + least)


def temper(problem: Problem, seeds: Array, rng: Rng) -> Walkers:
    """Move a population from the reference to π (Del Moral, Doucet and Jasra, 2006).

    ``seeds`` are points that are known to have positive density.
    """
    problem.announce("tempering")
    effort, size, reference = problem.effort, problem.size, problem.reference
    count = min(
        effort.tempered_walkers.at(problem.cost), (200 if problem.is_costly else 600) + 25 * size
    )
    x = problem.space.rounded(np.concatenate([reference.sample(rng, count), seeds]))
    walkers, power, move = Walkers(x, problem.log_density(x)), 0.0, None
    for remaining in range(effort.tempering_stages - 1, -1, -1):
        gap = (1 - power) * (walkers.logp - reference.log_density(walkers.x))
        # A late stage takes longer strides, so that the schedule always ends.
        kept = np.isfinite(gap).sum() * 0.5 * remaining / effort.tempering_stages
        weights, share = flattened(gap, kept)
        power = 1.0 if share == 1 else power + share * (1 - power)
        old, walkers = walkers.x, walkers.take(resample(weights, len(x), rng))
        distinct = effective_size(weights)
        if distinct > 3 * size + 10:
            walkers = _redistributed(problem, walkers, old, weights, power, rng)
        population = old if distinct < 10 else walkers.x
        fresh = first_move(problem, population, fit_student(population[::2], steps=1))
        move = replace(move or fresh, population=population, frame=fresh.frame)
        move = replace(move, duration=min(fresh.duration, effort.exploring_steps * move.step_size))
        sweeps = 2 if move.duration else problem.sweeps(4, min(4 + size // 2, 24))
        for _ in range(sweeps * (2 if power == 1 or distinct < 10 else 1)):
            walkers, outcome = sweep(problem, move, walkers, rng, power)
            move = adapted(move, outcome, effort.exploring_steps)
        if power == 1:
            break
    return walkers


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


def _laplace(problem: Problem, survey: Survey | None) -> Mixture | None:
    """Mix Laplace's approximations at the regular peaks with mass, inside the chosen turn."""
    regular = [peak for peak in survey.peaks if peak.regular] if survey else []
    if not regular:
        return None
    peaks: list[Peak] = Survey(problem, regular).heavy
    masses = normalise(np.array([peak.log_mass for peak in peaks])) + 0.1 / len(peaks)
    return Mixture.of(
        (mass, replace(p.laplace, mean=problem.space.wrapped(p.laplace.mean, problem.angle_centre)))
        for mass, p in zip(masses, peaks, strict=True)
    )


def _from_population(problem: Problem, x: Array, laplace: Mixture | None) -> Draft:
    """Start from tempering's points, without losing modes that only the search found."""
    weights = np.full(len(x), 1 / len(x))
    modes = Mixture.of([(1.0, fit_student(x, weights))])
    known = Knowledge(problem, modes, x, weights, most_parts=6)
    parts = [t.widened(1.2, min(t.df, 6.0)) for t in mixture_components(known)]
    core: list[tuple[float, Density]] = [(0.5 / len(parts), part) for part in parts]
    core += [(0.5, shaped) for shaped in by_influence(known)]
    if laplace is not None:
        core.append((0.4, laplace))
        if len(laplace.components) > 1:
            modes = Mixture.of([(1.0, modes), (1.0, laplace)])
    return Draft(Mixture.of(core), modes)


def _around_neglected(
    problem: Problem, draft: Draft, pool: Pool, survey: Survey | None
) -> Mixture | None:
    """Return a density around the hints and peaks that tempering left uncovered."""
    places = [(x, draft.main_mode.factor * scale) for x in problem.starts for scale in (0.05, 0.5)]
    places += [(p.laplace.mean, p.laplace.factor) for p in (survey.heavy if survey else [])]
    x = problem.space.wrapped(np.array([x for x, _ in places]), problem.angle_centre)
    logp = problem.log_density(x)
    excess = logp - draft.density.log_density(x) - pool.log_evidence
    missed = np.flatnonzero((excess > np.log(100)) & (logp > np.median(pool.logp) - 10))
    return (
        Mixture.of((1, StudentT(x[i], places[i][1], 4.0)) for i in missed) if missed.size else None
    )
