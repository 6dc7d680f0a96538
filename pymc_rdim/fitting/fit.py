"""From a log density to a frozen envelope: the kinds of fit, and the choice between them."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TypeVar

import numpy as np
from numpy.linalg import LinAlgError

from pymc_rdim.envelopes.conditioned import Conditioned, FixedGaussian
from pymc_rdim.envelopes.density import Density
from pymc_rdim.envelopes.envelope import Envelope, FitReport
from pymc_rdim.envelopes.moves import POINT, Path
from pymc_rdim.errors import BudgetError, ImproperPosteriorError, ModelError
from pymc_rdim.fitting.constant import Plan
from pymc_rdim.fitting.draft import Exploration, Fit
from pymc_rdim.fitting.explore import explore
from pymc_rdim.fitting.families.hierarchy import independent_groups
from pymc_rdim.fitting.families.latent import latent_gaussian
from pymc_rdim.fitting.families.states import summed_states
from pymc_rdim.fitting.hybrid import WarmUp, dispersed, refuse_unmixed, warm_up
from pymc_rdim.fitting.marginal import Structure
from pymc_rdim.fitting.paths import choose_path, propose, weigh
from pymc_rdim.fitting.problem import Problem
from pymc_rdim.fitting.refine import forecast, refine, screened
from pymc_rdim.numerics import Rng

_log = logging.getLogger(__name__)

# Each finds ways to split the model, for an envelope h(φ) h(θ | φ) with the loop run on φ alone.
STRUCTURES: tuple[Structure, ...] = (summed_states, independent_groups, latent_gaussian)
LANDMARKS = 4
T = TypeVar("T")


def fit(problem: Problem, rng: Rng) -> Envelope:
    """Fit an envelope. If none is sound, tune local moves to be cycled with the best."""
    best = None
    for candidate in _candidates(problem, rng):
        _log.debug("candidate: %s, %s", type(candidate.density).__name__, candidate.plan)
        best = min(best or candidate, candidate, key=lambda option: option.rank)
        if best.is_good:
            break
    if best is None or best.is_poor:
        best = _with_local_moves(problem, best, rng)
    return frozen(best)


def _candidates(problem: Problem, rng: Rng) -> Iterator[Fit]:
    """Yield fits by structure and then of all coordinates, unless Laplace's method will do."""
    effort, start = problem.effort, None
    if problem.size <= effort.small_size and not problem.is_nested:
        start = explore(problem, rng)
    is_covered = False
    if start is None or _wants_structure(start):
        for candidate in _structured(problem, rng):
            if start is not None:
                # The exploration is a witness too: it may have seen mass that a structure misses.
                gap = start.pool.log_evidence - candidate.plan.log_evidence
                missed = -np.expm1(-max(gap - 4 / np.sqrt(start.pool.size) - 0.02, 0))
                candidate = replace(candidate, plan=candidate.plan.missing(missed))
            is_covered |= not candidate.is_poor
            yield candidate
    if problem.size <= (effort.small_size if is_covered else effort.joint_size):
        # Among many coordinates, a tempered population teaches less than Hamiltonian moves do.
        start = start or explore(problem, rng, tempers=not _has_cheaper_moves(problem))
        if start is not None:
            candidate, draft = refine(start, rng)
            yield screened(candidate, draft, start.pool, rng)


def _wants_structure(start: Exploration) -> bool:
    problem = start.problem
    mismatch = forecast(problem, start.pool, start.draft.density).mismatch
    is_simple = start.is_gaussian and mismatch < 2 * problem.effort.nearly_gaussian
    return start.modes == 1 and not is_simple


def _has_cheaper_moves(problem: Problem) -> bool:
    is_large = problem.size > problem.effort.tempered_size and not problem.space.is_integer.any()
    return is_large and problem.has_gradient


def _structured(problem: Problem, rng: Rng) -> Iterator[Fit]:
    if problem.runs_user_code and problem.size <= problem.effort.tempered_size:
        return
    found = [_guarded(problem, partial(structure, problem, rng)) or [] for structure in STRUCTURES]
    for proposal in sorted(chain(*found), key=lambda proposal: proposal.difficulty):
        if (candidate := _guarded(problem, proposal.fit)) is not None:
            yield candidate


def _guarded(problem: Problem, attempt: Callable[[], T]) -> T | None:
    """Return None if a structure fails: that may be its own fault, and not the model's."""
    try:
        return attempt()
    except (ModelError, LinAlgError) if problem.runs_user_code else Exception as error:  # noqa: B030
        is_last_word = problem.size > problem.effort.joint_size
        if isinstance(
            error, (BudgetError, ImproperPosteriorError) if is_last_word else BudgetError
        ):
            raise
        _log.debug("a structure proposes nothing", exc_info=True)
        return None


def _with_local_moves(problem: Problem, poor: Fit | None, rng: Rng) -> Fit:
    """Tune local moves to carry the chain, and keep trials for long jumps and for the evidence."""
    problem, effort = poor.problem if poor else problem, problem.effort
    # Trials weigh separate modes as local moves cannot, but few effective ones make a poor start.
    is_modal = poor is not None and (poor.modes > 1 or problem.space.is_integer.any())
    is_near = poor is not None and poor.plan.autocorrelation_time < effort.hopeless_time
    starts = poor.draws if poor and (is_modal or is_near) else dispersed(problem, rng)
    warmed = warm_up(problem, starts, rng)
    if warmed.time > effort.hopeless_time and poor and poor.plan.unreached_mass < effort.poor_mass:
        return poor
    refuse_unmixed(problem, warmed)
    nothing, frame = np.empty(0, int), warmed.move.frame
    normal = Conditioned(nothing, np.arange(problem.size), None, FixedGaussian(frame))
    options = [(poor.density, Path(poor.path.steps, poor.path.step_size))] if poor else []
    if not is_modal and not is_near:
        path, pilot = None, np.empty((effort.pilot_points, 0))
        if warmed.move.duration and not problem.space.is_integer.any():
            path = choose_path(problem, normal, pilot, effort.evidence_path, rng)
        options.append((normal, path or POINT))
    plans = [_cycled_plan(problem, density, path, warmed, rng) for density, path in options]
    (density, path), plan = min(zip(options, plans, strict=True), key=lambda pair: pair[1].mismatch)
    hybrid = poor or Fit(problem, density, plan, warmed.walkers)
    return replace(
        hybrid, density=density, plan=plan, draws=warmed.walkers, path=path, move=warmed.move
    )


def _cycled_plan(problem: Problem, density: Density, path: Path, warmed: WarmUp, rng: Rng) -> Plan:
    """Choose c to keep the inner loop short whatever h is, and see if h reaches the walkers."""
    x, log_h = propose(problem, density, path, rng, 200)
    log_ratios = np.fmax(problem.log_density(x) - log_h, -1e300)
    log_c = float(np.quantile(log_ratios, 0.8, method="lower"))
    log_kept = np.log(np.mean(np.exp(np.minimum(log_ratios - log_c, 0))))
    x, logp = warmed.walkers
    excess = np.fmin(logp - weigh(problem, density, path, x, rng) - log_c, 700).clip(min=0)
    overlap = np.mean(np.exp(-excess))
    log_evidence = log_c + log_kept - np.log(overlap)
    return Plan(
        log_c, log_evidence, np.exp(-log_kept), warmed.time, np.nan, np.inf, 1 / overlap, 0.0
    )


def frozen(chosen: Fit) -> Envelope:
    """Return a fit as an envelope."""
    problem, plan = chosen.problem, chosen.plan
    report = FitReport(
        evaluations=0,
        modes=chosen.modes,
        search_complete=chosen.search_complete,
        log_evidence=plan.log_evidence,
        trials_per_draw=plan.trials,
        autocorrelation_time=plan.autocorrelation_time,
        unreached_mass=plan.unreached_mass,
        normaliser_mcse=chosen.normaliser_mcse,
    )
    centre = np.zeros(problem.size) if problem.angle_centre is None else problem.angle_centre
    landmarks = np.column_stack(chosen.draws)[:LANDMARKS]
    return Envelope(
        problem.space,
        chosen.density,
        plan.log_c,
        report,
        centre,
        landmarks,
        chosen.path,
        chosen.move,
    )
