"""From a posterior to a frozen envelope. `docs/rejection-chain.md` has the same outline.

Nothing here can make a draw inexact: a poor choice makes a run slow, or lets it miss mass.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from operator import attrgetter

import numpy as np

from pymc_rdim.budgets import JOINT_SIZE, SMALL_SIZE, TEMPERED_SIZE
from pymc_rdim.deadline import is_hurried
from pymc_rdim.errors import ImproperPosteriorError, LikelihoodError, ModelError
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.tuner import wants_gradient
from pymc_rdim.fit.envelope import Envelope
from pymc_rdim.fit.hybrid import LocalMoves, Unmixed
from pymc_rdim.learning.audit import audit
from pymc_rdim.learning.candidate import Candidate
from pymc_rdim.learning.learner import LOST_MASS, NEARLY_GAUSSIAN, Learner
from pymc_rdim.learning.refine import refine, resume, screened
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.reductions import REDUCTIONS
from pymc_rdim.reductions.reduction import Option, Preview, Reduction
from pymc_rdim.reductions.symmetry.reduction import one_labelling
from pymc_rdim.search.findings import search
from pymc_rdim.search.start import Findings, Start

_log = logging.getLogger(__name__)

# Two estimates of the log evidence may differ by so many standard errors, and so many nats more.
EVIDENCE_SIGMAS, EVIDENCE_NATS = 4, 0.02
MISSED_NATS = 1.0  # A poor candidate's estimate is far rougher, but seldom this much too high.


def fit(posterior: Posterior, start: Start, rng: Rng) -> Envelope:
    """Fit an envelope. If none is sound, tune local moves to be cycled with the best."""
    moves = LocalMoves(posterior, start)
    best = best_candidate(posterior, start, rng, moves)
    if best is not None and best.is_poor and _has_weak_moves(best):
        best = resume(best, rng)
    if best is not None and not best.is_poor:
        return Envelope.of(screened(best, rng))
    try:
        return Envelope.of(moves.carrying(best, rng))
    except Unmixed as unmixed:
        # Walkers may be in separate modes that are easy by themselves. The check weighs the rest.
        envelope = one_mode_of(unmixed.posterior, unmixed.walkers, start.effort, rng)
        if envelope is None:
            raise ModelError(*unmixed.args) from None
        return envelope


def one_mode_of(posterior: Posterior, walkers: Walkers, effort: float, rng: Rng) -> Envelope | None:
    """Return a sound envelope for the highest walker's mode, with the others left as leads."""
    local = local_candidate(posterior, walkers.x[walkers.logp.argmax()], effort, rng)
    return Envelope.of(local).with_landmarks(walkers) if local and local.can_weigh() else None


def local_candidate(
    posterior: Posterior, x: Array, effort: float, rng: Rng, log_known: float = -np.inf
) -> Candidate | None:
    """Return the best candidate for the mode that a point lies in, if there is any."""
    with _may_fail(posterior):
        start = Start(x[None], effort=effort, is_local=True, log_known=log_known)
        return best_candidate(posterior, start, rng)
    return None


def local_preview(posterior: Posterior, x: Array, effort: float, rng: Rng) -> Preview | None:
    """Show the mode that `local_candidate` would fit, if that can be done cheaply."""
    if posterior.structure is None or posterior.runs_user_code:
        return None
    for option in _options(posterior, Start(x[None], effort=effort, is_local=True), rng):
        with _may_fail(posterior):
            if (preview := option.preview()) is not None:
                return preview
    return None


def best_candidate(
    posterior: Posterior, start: Start, rng: Rng, moves: LocalMoves | None = None
) -> Candidate | None:
    """Return the first candidate that is good, or else the best of them all."""
    seen: list[Candidate] = []
    for candidate in _candidates(posterior, start, moves, rng):
        _log.debug("candidate: %s, %s", candidate.density, candidate.forecast)
        seen.append(candidate)
        best = min(seen, key=attrgetter("rank"))
        if _is_enough(best, start):
            break
    if not seen:
        return None
    heaviest = max(seen, key=attrgetter("forecast.log_evidence"))
    if heaviest.forecast.log_evidence < best.forecast.log_evidence + MISSED_NATS:
        return best
    # The other has seen mass that this one has not, so its draws go on as walkers and as leads.
    draws = Walkers.joined([best.draws, heaviest.draws])
    return replace(best, draws=draws.take(rng.permutation(len(draws.x))[: len(best.draws.x)]))


def _is_enough(best: Candidate, start: Start) -> bool:
    """Say whether to look no further. A local fit has only to weigh its mode."""
    if start.is_local:
        return best.can_weigh(start.log_known)
    return best.is_good or (is_hurried() and not best.is_poor)


def _candidates(
    posterior: Posterior, start: Start, moves: LocalMoves | None, rng: Rng
) -> Iterator[Candidate]:
    """Yield a candidate through each reduction, easiest first, and then one for all coordinates."""
    is_searched_first = _is_searched_first(posterior)
    findings = search(posterior, start, rng) if is_searched_first else None
    is_covered = False
    if posterior.structure is not None and (findings is None or _wants_reduction(findings, rng)):
        for option in _options(posterior, start, rng):
            with _may_fail(posterior):
                for candidate in _through(option.prepare(), moves, rng):
                    candidate = candidate if findings is None else _beside(candidate, findings)
                    is_covered |= start.is_local or not candidate.is_poor
                    yield candidate
    if posterior.size > (SMALL_SIZE if is_covered else JOINT_SIZE):
        return
    if not is_searched_first:
        if _has_cheaper_moves(posterior):
            start = replace(start, may_temper=lambda: False)
        findings = search(posterior, start, rng)
    if findings is not None and findings.symmetric is not None:
        yield from _through(one_labelling(findings, rng), moves, rng)
    elif findings is not None:
        yield refine(findings, rng)


def _through(
    reduction: Reduction | None, moves: LocalMoves | None, rng: Rng
) -> Iterator[Candidate]:
    """Fit the inner posterior, lift it, audit it on the true π, and improve it while it can be."""
    while reduction is not None:
        if moves and (carried := moves.if_cheaper(reduction, rng)) is not None:
            yield carried
            return
        inner = best_candidate(reduction.inner, reduction.start, rng) if reduction.inner else None
        if reduction.inner and not inner:
            return
        if (lift := reduction.lift(inner, rng)) is None:
            return
        found = audit(lift.posterior, lift.proposal, lift.log_evidence + 1, lift.audit_plan, rng)
        if (candidate := reduction.price(lift, found, rng)) is not None:
            yield candidate
        reduction = reduction.improve(lift, found, rng)


def _options(posterior: Posterior, start: Start, rng: Rng) -> list[Option]:
    options = []
    for find in REDUCTIONS:
        with _may_fail(posterior):
            options += find(posterior, start, rng)
    return sorted(options, key=lambda option: option.difficulty)


@contextmanager
def _may_fail(posterior: Posterior) -> Iterator[None]:
    """Pass over a reduction or a local fit that meets a fault, unless that is the model's own."""
    try:
        yield
    except (ModelError, LikelihoodError, np.linalg.LinAlgError) as error:
        # A reduction reads terms where the prior is zero, but never calls the user's code there.
        is_users = isinstance(error, LikelihoodError) and posterior.runs_user_code
        # No other fit would confirm this.
        is_last_word = isinstance(error, ImproperPosteriorError) and posterior.size > JOINT_SIZE
        if is_users or is_last_word:
            raise
        _log.debug("passed over", exc_info=True)


def _is_searched_first(posterior: Posterior) -> bool:
    """Say whether to see first if Laplace's method will do. A hierarchy's funnel rules that out."""
    is_nested = posterior.structure is not None and posterior.structure.is_nested
    # An emulator is searched only where it was learned, so the true π is searched even then.
    return posterior.size <= SMALL_SIZE and (posterior.runs_user_code or not is_nested)


def _wants_reduction(findings: Findings, rng: Rng) -> bool:
    if findings.symmetric is not None or findings.report.modes > 1:
        return False
    trials_per_ess = Learner(findings, rng).forecast.trials_per_ess
    return not findings.is_gaussian or trials_per_ess >= 2 * NEARLY_GAUSSIAN


def _has_weak_moves(poor: Candidate) -> bool:
    """Say whether local moves would be random steps, or would have to pass between modes."""
    posterior = poor.posterior
    is_lost = poor.forecast.unreached_mass > LOST_MASS and wants_gradient(posterior)
    has_strong_moves = posterior.is_smooth and (poor.search.modes == 1 or is_lost)
    return not (has_strong_moves or posterior.is_noisy)


def _has_cheaper_moves(posterior: Posterior) -> bool:
    """Say whether Hamiltonian moves would teach more than a tempered population."""
    return posterior.size > TEMPERED_SIZE and posterior.is_smooth


def _beside(candidate: Candidate, findings: Findings) -> Candidate:
    """Count as unreached any mass that a search of all coordinates saw, and a reduction did not."""
    pool, forecast = findings.pool, candidate.forecast
    error = EVIDENCE_SIGMAS / np.sqrt(pool.size) + EVIDENCE_NATS
    gap = max(pool.log_evidence - forecast.log_evidence - error, 0)
    return replace(candidate, forecast=forecast.missing(-np.expm1(-gap)))
