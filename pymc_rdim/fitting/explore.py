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
from pymc_rdim.fitting.families.students import fit_student, mixture_components
from pymc_rdim.fitting.families.transport import by_influence
from pymc_rdim.fitting.pool import Pool
from pymc_rdim.fitting.problem import Problem
from pymc_rdim.fitting.search import Peak, Survey, finite_points, search
from pymc_rdim.fitting.tempering import temper
from pymc_rdim.fitting.walkers import Walkers
from pymc_rdim.numerics import Array, Rng, normalise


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
    is_rough = problem.space.is_integer.any() or problem.is_noisy
    survey = None if is_rough else search(problem, x, logp, rng)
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
        # One Student-t comes from the user's draws, which may have missed what tempering finds.
        is_confirmed = not isinstance(head_start, StudentT | None)
        if efficiency > useless and (survey.is_regular or is_confirmed):
            return Exploration(problem, draft, pool, survey.is_regular, *found)
    if not tempers:
        return None
    draft = _from_population(
        problem, _tempered(problem, seeds, rng), laplace if efficiency > useless / 10 else None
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


def _tempered(problem: Problem, seeds: Array, rng: Rng) -> Array:
    """Return points that roughly follow π; ``seeds`` are points known to have positive density."""
    problem.announce("tempering")
    effort, size = problem.effort, problem.size
    most = (200 if problem.is_costly else 600) + 25 * size
    x = problem.reference.sample(rng, min(effort.tempered_walkers.at(problem.cost), most))
    x = problem.space.rounded(np.concatenate([x, seeds]))
    walkers, sweeps = Walkers(x, problem.log_density(x)), problem.sweeps(4, min(4 + size // 2, 24))
    *_, last = temper(problem, walkers, (0, 1), effort.tempering_stages, sweeps, rng)
    return last.x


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
