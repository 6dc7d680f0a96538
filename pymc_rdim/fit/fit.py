"""From a log density to a frozen envelope: the kinds of fit, and the choice between them."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TypeVar

import numpy as np
from numpy.linalg import LinAlgError

from pymc_rdim.errors import BudgetError, ImproperPosteriorError, ModelError
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.fit.candidate import Exploration, Fit
from pymc_rdim.fit.envelope import Envelope, FitReport
from pymc_rdim.fit.first_round import explore
from pymc_rdim.fit.hybrid import with_local_moves
from pymc_rdim.fit.learn import forecast, refine, screened
from pymc_rdim.fit.noisy import fit_noisy
from pymc_rdim.numerics import Rng
from pymc_rdim.reductions.emulator.density import Emulated
from pymc_rdim.reductions.emulator.reduction import population
from pymc_rdim.reductions.groups.reduction import independent_groups
from pymc_rdim.reductions.latent.reduction import latent_gaussian
from pymc_rdim.reductions.marginal import Structure
from pymc_rdim.reductions.states.reduction import summed_states

_log = logging.getLogger(__name__)

# Each finds ways to split the model, for an envelope h(φ) h(θ | φ) with the loop run on φ alone.
STRUCTURES: tuple[Structure, ...] = (summed_states, independent_groups, latent_gaussian)
LANDMARKS = 4
T = TypeVar("T")


def fit(problem: Problem, rng: Rng) -> Envelope:
    """Fit an envelope. If none is sound, tune local moves to be cycled with the best."""
    if problem.is_noisy:
        # Long stays are then the noise's doing, and local moves would suffer them too.
        noisy = fit_noisy(problem, rng)
        is_reached = noisy.plan.unreached_mass <= problem.effort.poor_mass
        return frozen(noisy if is_reached else with_local_moves(problem, noisy, rng))
    if isinstance(problem.head_start, Emulated):
        problem = replace(problem, head_start=problem.head_start.base)
    best = _best(problem, rng)
    if best is None or best.is_poor:
        best = with_local_moves(problem, best, rng)
    return frozen(best)


def _best(problem: Problem, rng: Rng) -> Fit | None:
    best = None
    for candidate in _candidates(problem, rng):
        _log.debug("candidate: %s, %s", type(candidate.density).__name__, candidate.plan)
        best = min(best or candidate, candidate, key=lambda option: option.rank)
        if best.is_good:
            break
    return best


def _candidates(problem: Problem, rng: Rng) -> Iterator[Fit]:
    """Yield fits by structure and then of all coordinates, unless Laplace's method will do."""
    effort, start = problem.effort, None
    # An emulator is searched for modes only where it was learned, so a true search comes first.
    if problem.size <= effort.small_size and (problem.runs_user_code or not problem.is_nested):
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
    # Among few coordinates, only the structure that spares the user's code repays its calls.
    is_spared = problem.runs_user_code and problem.size <= problem.effort.tempered_size
    structures: list[Structure] = [partial(population, _best), *(() if is_spared else STRUCTURES)]
    found = [_guarded(problem, partial(structure, problem, rng)) or [] for structure in structures]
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
