"""From a search's findings to a confirmed candidate: learn, audit, and patch what was missed."""

import logging
from dataclasses import replace
from itertools import islice

import numpy as np

from pymc_rdim.budgets import TOLERATED_MASS, Allowance
from pymc_rdim.densities.mixture import Mixture
from pymc_rdim.densities.screened.fit import fit_screen, is_screenable, normalised
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.densities.student.fit import fit_mixture, fit_student, students_of
from pymc_rdim.exact.proposals import Density
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.learning.audit import SPLIT_RANGE, Audit, audit, plan_from_pool, without_luck
from pymc_rdim.learning.candidate import KEPT_DRAWS, Candidate
from pymc_rdim.learning.forecast import HEAVY_MASS, Forecast
from pymc_rdim.learning.learner import Learner, NoisyLearner, PersistentLearner
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.search.first_round import least_round
from pymc_rdim.search.refusals import refuse_improper
from pymc_rdim.search.start import Findings
from pymc_rdim.search.walkers.tempering import temper

_log = logging.getLogger(__name__)

NOISY_POOL = 100  # Effective trials for each coordinate, and for the evidence.
PATIENT_ROUNDS = 7  # Until then, a cheap model goes on while a chain would stay for a few draws.
EXTRA_TRIALS = Allowance(0.12, 100, 40_000)  # From a hard posterior's mixture, before its audit.
AUDITED_TRIALS = 4  # Walkers look for W that is high for a c of so many trials per ESS, or less.
COSTLY_MASS = 5 * TOLERATED_MASS  # What confirms a model whose calls are dear.
LOG_RISES = np.log([2, 4, 8, 16])  # Of c, if the rounds end with more than that unreached.
# After this many audits, the median of the recent ones stands for the unreached mass. The
# evidence's error allows for what so many more like them would find.
STUBBORN_AUDITS, RECENT_AUDITS, LATER_AUDITS = 5, 3, 4
STEADY = 1.15  # A patch's trials must not raise the trials per ESS by more than this factor.

# A patch around few outliers is Student-t densities at some of them, at these multiples of the main
# mode's scale. Around more than a base and so many a coordinate, it is fitted, and then widened.
FEW_OUTLIERS, OUTLIERS_PER_COORDINATE, CENTRES, SCALES, PATCH_DF = 10, 4, 3, (0.2, 0.8), 4.0
PARTS, OVERALL_ODDS, WIDENING, MOST_DF = 4, 0.3, 1.25, 5.0

HEAVIEST, FARTHEST = 200, 10  # Of the heaviest trials, the farthest show where π may be improper.
WORTH_SCREENING = 1.45  # Trials for an effective draw, under which a screen cannot pay.

# A hard posterior is also explored by walkers that are tempered to these powers of π: an allowance,
# and so many more for each of the first coordinates. They stop at these logs of W / c.
POWERS, TEMPERED = (2.0, 0.45), Allowance(0.001, 40, 300)
TEMPERED_PER_COORDINATE, COUNTED_COORDINATES = 12, 20
TEMPERED_SWEEPS, TEMPERED_STAGES = (2, 4), (6, 12)
FARTHEST_STRAY, FARTHEST_MEDIAN = 3 * SPLIT_RANGE[1], 2 * SPLIT_RANGE[1]


def refine(findings: Findings, rng: Rng) -> Candidate:
    """Refit to rounds of trials until more would not pay, and an audit confirms the result."""
    return _confirmed(learner_for(findings, rng), rng)


def resume(poor: Candidate, rng: Rng) -> Candidate:
    """Go on refining a mixture of all coordinates, and return the better of before and after."""
    if poor.mixture is None or poor.density is not poor.mixture.density:
        return poor
    findings = Findings(poor.posterior, *poor.learned, poor.search)
    resumed = _confirmed(PersistentLearner(findings, rng), rng)
    return min(poor, resumed, key=lambda candidate: candidate.rank)


def _confirmed(learner: Learner, rng: Rng) -> Candidate:
    found, masses = _learn_and_audit(learner, rng)
    posterior, mixture, pool = learner.posterior, learner.mixture, learner.pool
    search = replace(learner.findings.report, elusive_mass=0.0)
    if _is_stubborn(learner, masses):
        # The last audit may have been lucky, and later ones would have gone on finding mass.
        usual = float(np.median(masses[-RECENT_AUDITS:]))
        learner.forecast = learner.forecast.missing(usual)
        search = replace(search, elusive_mass=LATER_AUDITS * usual)
    forecast = learner.forecast if found is None else _reaching(learner, found, rng)
    if learner.is_hard:
        heavy, mode = pool.x[np.argsort(-pool.log_weights)[:HEAVIEST]], mixture.main_mode
        far = heavy[np.argsort(-mode.squared_radius(heavy))[:FARTHEST]]
        refuse_improper(posterior, heavy[0], mode, far)
    candidate = Candidate(posterior, mixture.density, forecast, pool.draws(KEPT_DRAWS, rng), search)
    return replace(candidate, mixture=mixture, pool=pool, audit=found)


def _learn_and_audit(learner: Learner, rng: Rng) -> tuple[Audit | None, list[float]]:
    """Return the last audit, and the mass that each one found unreached."""
    is_costly, found = learner.posterior.is_costly, None
    masses: list[float] = []
    while not learner.is_spent:
        learner.learn()
        if learner.is_hopeless:
            break
        # Where one gap was found there are often more, and one audit can miss a gap.
        is_wary = _is_stubborn(learner, masses) or (learner.mixture.patches and not is_costly)
        for _ in range(2 if is_wary else 1):
            found, is_confirmed = _confirm(learner, rng)
            masses.append(learner.forecast.unreached_mass)
            if not is_confirmed:
                break
        is_light = learner.forecast.heavy_mass < HEAVY_MASS or learner.turn >= PATIENT_ROUNDS
        if is_confirmed and (is_light or is_costly):
            break
    return found, masses


def _is_stubborn(learner: Learner, masses: list[float]) -> bool:
    """Say whether audit after audit has found mass, in this fit or in one that it resumes."""
    return len(masses) >= (1 if isinstance(learner, PersistentLearner) else STUBBORN_AUDITS)


def learner_for(findings: Findings, rng: Rng) -> Learner:
    """Return the loop that suits a posterior."""
    posterior = findings.posterior
    if not posterior.is_noisy:
        return Learner(findings, rng)
    trials = 2 * least_round(posterior, findings.mixture)
    return NoisyLearner(findings, rng, trials, least_pool=NOISY_POOL * (1 + posterior.size))


def _confirm(learner: Learner, rng: Rng) -> tuple[Audit, bool]:
    """Audit the mixture, then weigh and patch what was found; say whether that was negligible."""
    posterior, pool, before = learner.posterior, learner.pool, learner.forecast
    density, mode = learner.mixture.density, learner.mixture.main_mode
    if learner.is_hard and not posterior.is_costly:
        pool.add(density, EXTRA_TRIALS.at(posterior.cost + 2 * density.cost))
    forecast = learner.forecast_for(density)
    level = min(
        forecast.log_c, pool.log_evidence + np.log(AUDITED_TRIALS * forecast.trials_per_ess)
    )
    plan = plan_from_pool(posterior, pool, mode, learner.is_hard, rng)
    found = audit(posterior, density.proposal(posterior), level, plan, rng)
    outliers = [
        found.outliers,
        *(_tempered(learner, level, p, rng) for p in POWERS if learner.is_hard),
    ]
    if patches := [(1.0, patch_around(x, mode)) for x in outliers if len(x)]:
        pool.add(patch := Mixture.of(patches), learner.round_size(2 if learner.is_hard else 0) // 2)
        learner.mixture = learner.mixture.patched(patch)
    # A patch reaches what it found by construction, so the old density's figure stands.
    forecast = steady_forecast(learner, density, rng)
    forecast = forecast.missing(found.visits.unreached_mass(forecast.log_c))
    learner.forecast = (
        steady_forecast(learner, learner.mixture.density, rng) if patches else forecast
    )
    learner.forecast = learner.forecast.missing(forecast.unreached_mass)
    _log.debug("audit: %d outliers, %s", len(found.outliers), forecast)
    # A higher c hides mass from the test above, though more may lie beyond it. So the mass that is
    # high for the audit's own c counts too, for as much as the higher c would still make it stay.
    suspected = found.visits.unreached_mass(level) * min(1, np.exp(level - forecast.log_c))
    doubt = max(forecast.unreached_mass, suspected)
    is_steady = forecast.trials_per_ess < STEADY * before.trials_per_ess
    return found, is_steady and doubt < _tolerated(posterior)


def _tolerated(posterior: Posterior) -> float:
    return COSTLY_MASS if posterior.is_costly else TOLERATED_MASS


def _reaching(learner: Learner, found: Audit, rng: Rng) -> Forecast:
    """Raise c to reach what the rounds left, if that is affordable and new audits bear it out."""
    posterior, first, mixture = learner.posterior, learner.forecast, learner.mixture
    density, tolerated = mixture.density, _tolerated(posterior)
    for log_rise in LOG_RISES if first.unreached_mass > tolerated else ():
        log_c = first.log_c + log_rise
        higher = steady_forecast(learner, density, rng, log_c)
        if higher.trials > learner.pricing(density).trial_limit:
            break
        if max(higher.unreached_mass, found.visits.unreached_mass(log_c)) > tolerated:
            continue
        # In a funnel's neck, each higher c only shows the walkers more mass beyond it.
        for _ in range(2):
            plan = plan_from_pool(posterior, learner.pool, mixture.main_mode, True, rng)
            found = audit(posterior, density.proposal(posterior), log_c, plan, rng)
            higher = higher.missing(found.visits.unreached_mass(log_c))
        _log.debug("a higher c: %s", higher)
        if higher.unreached_mass < tolerated:
            return replace(higher, log_rise=log_rise)
    return first


def steady_forecast(
    learner: Learner, density: Density, rng: Rng, log_c: float | None = None
) -> Forecast:
    """Forecast, counting as unreached only where π, and not just its estimate, far exceeds c·h."""
    posterior, forecast = learner.posterior, learner.forecast_for(density, log_c)
    if not posterior.is_noisy:
        return forecast
    level = max(forecast.log_c, forecast.log_evidence + 1)
    trials = without_luck(
        posterior, density.proposal(posterior), learner.trials_of(density), level, rng
    )
    return replace(forecast, unreached_mass=trials.unreached_mass(level)).resting_on(
        learner.pool.size
    )


def _tempered(learner: Learner, log_c: float, power: float, rng: Rng) -> Array:
    """Return the places where walkers on their way to a power of π found W above c."""
    posterior, density = learner.posterior, learner.mixture.density
    count = TEMPERED.at(posterior.cost)
    count += TEMPERED_PER_COORDINATE * min(posterior.size, COUNTED_COORDINATES)
    walkers, strays = learner.pool.draws(count, rng, least=count), []
    sweeps = posterior.affordable_batches(*TEMPERED_SWEEPS)
    stages = temper(posterior, walkers, (1, power), sweeps, rng)
    for walkers in islice(stages, posterior.affordable_batches(*TEMPERED_STAGES)):
        log_weights = walkers.logp - density.log_density(walkers.x) - log_c
        strays.append(walkers.x[(log_weights > 0) & (log_weights < FARTHEST_STRAY)])
        if np.median(log_weights) > FARTHEST_MEDIAN:
            break
    return np.unique(np.concatenate(strays), axis=0)


def patch_around(outliers: Array, mode: StudentT) -> Mixture:
    """Return a density around the outliers, whose trials will show how much mass is there."""
    count, size = outliers.shape
    if count <= FEW_OUTLIERS + OUTLIERS_PER_COORDINATE * size:
        centres = outliers[:: max(1, count // CENTRES)]
        return Mixture.of(
            (1, StudentT(x, mode.factor * s, PATCH_DF)) for x in centres for s in SCALES
        )
    mixture = fit_mixture(outliers, np.full(count, 1 / count), most=PARTS, sweeps=1)
    parts = [*zip(mixture.weights, students_of(mixture), strict=True)]
    parts.append((OVERALL_ODDS, fit_student(outliers)))
    return Mixture.of((w, t.widened(WIDENING, min(t.df, MOST_DF))) for w, t in parts)


def screened(candidate: Candidate, rng: Rng) -> Candidate:
    """Thin a costly model's trials by a surrogate, if they are a mixture's and that saves calls."""
    posterior, forecast, mixture = candidate.posterior, candidate.forecast, candidate.mixture
    if mixture is None or candidate.density is not mixture.density or not is_screenable(posterior):
        return candidate
    if forecast.trials * forecast.autocorrelation_time < WORTH_SCREENING:
        return candidate
    mixture, pool = candidate.learned
    density = fit_screen(candidate.density, mixture.modes, mixture.main_mode, pool, rng)
    if density is None:
        return candidate
    better = Learner(Findings(posterior, mixture, pool, candidate.search), rng).forecast_for(
        density
    )
    if better.seconds > forecast.seconds or better.unreached_mass > TOLERATED_MASS:
        return candidate
    density, error = normalised(density, rng)
    better = better.missing(forecast.unreached_mass)
    return replace(candidate, density=density, forecast=better, normaliser_mcse=error)
