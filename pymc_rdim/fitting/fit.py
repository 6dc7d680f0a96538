"""From a log density to an audited envelope."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pymc_rdim.envelopes.density import Density, Mixture
from pymc_rdim.envelopes.student import StudentT
from pymc_rdim.errors import ModelError
from pymc_rdim.fitting import families
from pymc_rdim.fitting.checks import refuse_improper
from pymc_rdim.fitting.constant import Plan
from pymc_rdim.fitting.problem import Problem
from pymc_rdim.fitting.refine import Refinement
from pymc_rdim.fitting.search import Peak, Survey, finite_points, search
from pymc_rdim.fitting.students import fit_student
from pymc_rdim.fitting.temper import temper
from pymc_rdim.numerics import Array, Rng, normalise

USELESS = 0.03  # Below this importance efficiency, Laplace's approximation is no place to start.


def begin(problem: Problem, rng: Rng) -> Refinement:
    """Find where the mass is, and draw a first round of trials there."""
    x, logp = finite_points(problem, rng)
    seeds = x[np.argsort(-logp)[: min(8, np.isfinite(logp).sum())]]
    survey = None if problem.space.is_integer.any() else search(problem, x, logp, rng)
    best = seeds[0] if survey is None else survey.peaks[0].laplace.mean
    problem = replace(problem, angle_centre=problem.space.wrapped(best))
    peaks = [] if survey is None else _peaks(problem, survey)
    refinement, efficiency = None, 0.0
    if survey is not None:
        top = survey.peaks[0].laplace
        refuse_improper(problem, top.mean, top, np.array([p.laplace.mean for p in survey.peaks]))
    if peaks:
        masses = normalise(np.array([peak.log_mass for peak in peaks]))
        laplace = Mixture.of(
            zip(masses + 0.1 / len(peaks), (p.laplace for p in peaks), strict=True)
        )
        refinement = Refinement(problem, laplace, laplace, rng)
        efficiency = refinement.draw(refinement.density, refinement.round_size(0))
    if refinement is None or survey is None or not survey.is_regular or efficiency < USELESS:
        modes = refinement.bulks if refinement is not None and efficiency > USELESS / 10 else None
        refinement = _from_population(problem, temper(problem, seeds, rng), modes, rng)
        _weigh_outliers(refinement, survey)
    refinement.modes = max(1, len(peaks))
    refinement.search_complete = survey is None or survey.is_complete
    return refinement


def fit_joint(
    problem: Problem,
    rng: Rng,
    wary: bool = False,
    structured: Callable[[Refinement], Density | None] = lambda refinement: None,
) -> tuple[Refinement, Plan]:
    """Fit one envelope over all coordinates.

    If ``wary``, anything but a normal counts as hard. If the posterior is hard, ``structured`` is
    asked for a density that uses the model's structure, to compete with the general families.
    """
    refinement = begin(problem, rng)
    if refinement.is_hard and (density := structured(refinement)) is not None:
        refinement.adopt(density)
    refinement.is_hard |= wary and refinement.plan().mismatch > 1.3
    plan = refinement.run()
    if refinement.is_hard:
        pool, bulk = refinement.pool, refinement.bulk
        heavy = np.argsort(-pool.log_weights)[:200]
        far = pool.x[heavy[np.argsort(-bulk.squared_radius(pool.x[heavy]))[:10]]]
        refuse_improper(problem, pool.x[heavy[0]], bulk, far)
    return refinement, plan


def _weigh_outliers(refinement: Refinement, survey: Survey | None) -> None:
    """Draw trials around the hints and peaks that tempering left uncovered."""
    problem, pool, bulk = refinement.problem, refinement.pool, refinement.bulk
    places = [(x, bulk.factor * scale) for x in problem.starts for scale in (0.05, 0.5)]
    places += [(p.laplace.mean, p.laplace.factor) for p in (survey.heavy if survey else [])]
    x = problem.space.wrapped(np.array([x for x, _ in places]), problem.angle_centre)
    logp = problem.log_density(x)
    excess = logp - refinement.density.log_density(x) - pool.log_evidence
    missed = np.flatnonzero((excess > np.log(100)) & (logp > np.median(pool.logp) - 10))
    if missed.size:
        refinement.explore(Mixture.of((1, StudentT(x[i], places[i][1], 4.0)) for i in missed))


def _peaks(problem: Problem, survey: Survey) -> list[Peak]:
    """Return the regular peaks with mass, with their angles inside the chosen turn."""
    regular = [peak for peak in survey.peaks if peak.regular]
    peaks = []
    for peak in Survey(problem, regular).heavy if regular else []:
        mean = problem.space.wrapped(peak.laplace.mean, problem.angle_centre)
        peaks.append(replace(peak, laplace=StudentT(mean, peak.laplace.factor, peak.laplace.df)))
    return peaks


def _from_population(problem: Problem, x: Array, modes: Mixture | None, rng: Rng) -> Refinement:
    """Start from tempering's points, without losing modes that only the search found."""
    weights = np.full(len(x), 1 / len(x))
    whole = Mixture.of([(1.0, fit_student(x, weights))])
    parts = families.mixture_components(x, weights, whole, 6)
    parts = [t.widened(1.2, min(t.df, 6.0)) for t in parts if isinstance(t, StudentT)]
    shaped = (
        families.transports(problem, whole, x, weights, 0)
        if problem.size <= families.MAX_TRANSPORT_SIZE
        else []
    )
    core = [(0.5 / len(group), part) for group in (parts, shaped) for part in group]
    bulks = whole
    if modes is not None:
        core.append((0.4, modes))
        bulks = Mixture.of([(1.0, whole), (1.0, modes)]) if len(modes.components) > 1 else whole
    refinement = Refinement(problem, Mixture.of(core), bulks, rng, is_hard=True)
    if not refinement.draw(refinement.density, refinement.round_size(0)):
        raise ModelError(
            f"The density is positive at {problem.space.describe(x[0])} but at almost no point "
            "near it. Write an equality constraint into the parameters, not into a Potential."
        )
    return refinement
