"""What the reductions share that integrate θ out, to leave the posterior of hyperparameters φ.

Their envelope is h(φ) h(θ | φ). The integral may be approximate, and its small errors add up over a
long θ. But one whole trial's W given φ is an unbiased estimate of π(φ), so the loop goes on with
those.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pymc_rdim.budgets import DRAW_SECONDS, SMALL_SIZE, Allowance
from pymc_rdim.densities.conditioned import Conditioned
from pymc_rdim.densities.defensive import DefensiveMixture
from pymc_rdim.densities.mixture import Mixture
from pymc_rdim.densities.pool import Pool
from pymc_rdim.densities.student.fit import robust_scale
from pymc_rdim.errors import ModelError
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.paths import FieldMove, Paths
from pymc_rdim.exact.proposals import POINT, Path
from pymc_rdim.exact.target.posterior import USUAL_CALL_SECONDS, Posterior
from pymc_rdim.exact.target.rough_prior import Independent
from pymc_rdim.learning.audit import Audit
from pymc_rdim.learning.candidate import KEPT_DRAWS, Candidate
from pymc_rdim.learning.forecast import Pricing, Visits, choose_constant
from pymc_rdim.learning.learner import NoisyLearner
from pymc_rdim.numerics import Array, Rng, effective_size, log_sum_exp, normalise
from pymc_rdim.reductions.reduction import Lift
from pymc_rdim.search.probes import scatter
from pymc_rdim.search.start import Findings, SearchReport, Start

_log = logging.getLogger(__name__)

PROBES = Allowance(0.003, 8, 32)  # Values of φ at which a fact about the model's structure is read.
NEGLIGIBLE_WEIGHT = 1e-2  # Of the mean, for a trial from which an audit's walker would start.
WHOLE_TRIALS = Allowance(0.3, 400, 3000)  # In a round.
WIDE_ODDS = 1 / 3  # Of the first round's φ from its far tails, against the rest.
CORRECTIONS, CAUTION = 3, 0.25  # Few and noisy trials must not undo the inner fit's tails.
DRAW_FACTOR, MARGIN = 5, 1.05  # A long draw costs more to record, and is worth a margin in c.
CYCLED_WORTH = 3  # A cycled chain rests on its audit too, so on this many times its trials.
SPLICE = 0.97  # Above this quantile of the trials' weights, the audit knows the tail better.
LEAST_BULK = 1e-3
TRIAL_FLOATS = 2**22


def is_worth_integrating(posterior: Posterior) -> bool:
    """Say whether to integrate θ out, which in few coordinates would not repay the user's calls."""
    return not posterior.runs_user_code or posterior.size > SMALL_SIZE


def marginal_posterior(
    posterior: Posterior,
    hyperparameters: Array,
    log_marginal: Callable[[Array], Array],
    cost: float,
    batches: int,
    centre: Callable[[Array], Array] | None = None,
) -> Posterior:
    """Return the posterior of φ, one evaluation of which takes this many batches of the model.

    If the integral may fail, ``centre`` gives the whole point at the middle of θ for one φ.
    """
    inner = posterior.restricted(
        hyperparameters, lambda phi: log_marginal(phi) if len(phi) else np.empty(0)
    )
    if centre is not None:
        inner = replace(
            inner, section=lambda phi: posterior.holding(centre(phi), hyperparameters).evaluate
        )
    return replace(inner, cost=cost, call_cost=batches * (posterior.call_cost + USUAL_CALL_SECONDS))


def marginal_start(inner: Posterior, start: Start, hyperparameters: Array, phi: Array) -> Start:
    """Return the start of the search for φ, from this point in place of the model's initial one."""
    if not np.isfinite(inner.log_density(phi[None])[0]):
        raise ModelError("The approximate integral fails at its start.")
    return start.restricted(hyperparameters, phi)


def across_the_prior(posterior: Posterior, x: Array, hyperparameters: Array, rng: Rng) -> Array:
    """Return copies of a point, each with about half of φ from across its prior.

    What is read at one φ is not known everywhere: a bound, or which terms a coordinate touches, may
    move with it. So such facts are read at these points, and checked again `across_the_fit`.
    """
    count = PROBES.at(posterior.cost) if len(hyperparameters) else 0
    points, is_moved = np.tile(x, (count, 1)), np.isin(np.arange(len(x)), hyperparameters)
    is_moved = is_moved & (rng.random(points.shape) < rng.uniform(0.5, 1, (count, 1)))
    return posterior.space.rounded(np.where(is_moved, scatter(posterior, rng, count), points))


def across_the_fit(posterior: Posterior, inner: Candidate | None, rng: Rng) -> Array:
    """Return rows of φ from its fit and beyond, where a failing fact would have cut that short."""
    if inner is None:
        return np.empty((1, 0))
    return inner.posterior.space.rounded(_wide(inner).sample(rng, PROBES.at(posterior.cost)))


def _wide(inner: Candidate) -> Mixture:
    return Mixture.of([(1, inner.learned[0].widened()), (1, inner.density)])


def whole_posterior(
    posterior: Posterior, density: Conditioned, inner: Candidate | None
) -> Posterior:
    """Return the posterior with the angles of φ where the inner fit centred them."""
    centre = np.zeros(posterior.size)
    if inner is not None:
        centre[density.hyperparameters] = inner.posterior.angle_centre
    return replace(posterior, angle_centre=centre)


def wide_trials(
    posterior: Posterior,
    density: Conditioned,
    inner: Candidate | None,
    count: int,
    rng: Rng,
    path: Path = POINT,
) -> tuple[Walkers, Array, Array]:
    """Return trials whose φ go far into its tails, each with its log mass and estimate of log π(φ).

    There h(θ | φ) may fail, and the chain's own trials would all weigh little and raise no alarm.
    """
    wide = density if inner is None else replace(density, marginal=_wide(inner))
    x, log_h = wide.proposal(posterior, path).draw(rng, count)
    walkers = Walkers.at(posterior, x)
    log_mass = np.fmax(walkers.logp - log_h, -np.inf) - np.log(count)
    if not np.isfinite(log_mass).any():
        raise ModelError("No trial has positive density.")
    rows = normalise(log_mass) > NEGLIGIBLE_WEIGHT / count
    estimates = log_mass[rows] + wide.log_marginal(x[rows][:, density.hyperparameters])
    return walkers.take(rows), log_mass[rows], estimates


def price_marginal(
    lift: Lift,
    found: Audit,
    rng: Rng,
    hedge: float = 0.0,
    move: FieldMove | None = None,
    tail: Visits | None = None,
) -> Candidate | None:
    """Correct h(φ) by whole trials, and choose c.

    Parameters
    ----------
    hedge : float
        The odds at which h(φ) first gets wider tails.
    move : FieldMove, optional
        To be cycled with the trials.
    tail : Visits, optional
        An audit's sample that is large enough to stand for the highest weights.
    """
    posterior, density, inner = lift.posterior, lift.density, lift.inner
    assert isinstance(density, Conditioned)
    paths = density.proposal(posterior, lift.path)
    estimator, seconds = _Estimator(paths), posterior.cost + paths.cost
    if inner is None:
        marginal, trials, log_evidence = None, *estimator.alone(WHOLE_TRIALS.at(seconds), rng)
    else:
        mixture = inner.learned[0]
        learner = _corrected(
            inner, mixture.joined_by(mixture.widened(), hedge), estimator, seconds, rng
        )
        marginal, log_evidence = learner.mixture.density, learner.pool.log_evidence
        trials = learner.trials_of(marginal)
    if not len(estimator.draws.x):
        return None
    corrected = replace(density, marginal=marginal, outline=estimator.outline)

    def reweighed(visits: Visits) -> Visits:
        change = density.log_marginal(visits.x) - corrected.log_marginal(visits.x)
        return visits._replace(log_ratios=np.nan_to_num(visits.log_ratios + change, nan=np.inf))

    if tail is not None:
        trials, log_evidence = _spliced(trials, log_evidence, reweighed(tail))
    log_rise = inner.forecast.log_rise if inner else 0.0
    pricing = Pricing(seconds, DRAW_FACTOR * DRAW_SECONDS, MARGIN, log_rise=log_rise)
    worth = effective_size(trials.mass)
    if move is not None:
        moving = seconds + move.steps * paths.step_cost
        pricing = replace(pricing, draw_seconds=pricing.draw_seconds + moving, is_cycled=True)
        worth *= CYCLED_WORTH
    forecast = choose_constant(trials, log_evidence, pricing).resting_on(worth)
    if tail is None:
        forecast = forecast.missing(reweighed(found.visits).unreached_mass(forecast.log_c))
    if inner is not None:
        forecast = forecast.missing(inner.forecast.unreached_mass)
    _log.debug("lifted: %s, worth %.0f", forecast, worth)
    search = inner.search if inner else SearchReport()
    return Candidate(posterior, corrected, forecast, estimator.draws, search, lift.path, move)


def _corrected(
    inner: Candidate, mixture: DefensiveMixture, estimator: "_Estimator", seconds: float, rng: Rng
) -> NoisyLearner:
    """Go on with the loop, on estimates of π(φ) in place of the approximate integral."""
    noisy = replace(inner.posterior, evaluate=lambda phi: estimator(phi, rng), cost=seconds)
    pool, count = Pool(noisy, rng), WHOLE_TRIALS.at(seconds)
    if not pool.add(Mixture.of([(1, mixture.density), (WIDE_ODDS, mixture.widened())]), count):
        raise ModelError("No trial has positive density.")
    learner = NoisyLearner(
        Findings(noisy, mixture, pool, inner.search), rng, count, caution=CAUTION
    )
    learner.most_rounds = CORRECTIONS
    if learner.is_uneven:
        learner.learn()
    return learner


def _spliced(trials: Visits, log_evidence: float, tail: Visits) -> tuple[Visits, float]:
    """Take the usual weights from trials, and those that they seldom reach from an audit."""
    cut = np.quantile(trials.log_ratios, SPLICE, method="lower")
    high = tail.mass / tail.mass.sum() * (tail.log_ratios > cut)
    low = np.maximum(trials.mass, np.finfo(float).tiny) * (trials.log_ratios <= cut)
    factor = max(1 - high.sum(), LEAST_BULK) / low.sum()
    spliced = Visits.joined([trials._replace(mass=low * factor), tail._replace(mass=high)])
    return spliced, log_evidence - float(np.log(factor))


class _Estimator:
    """Estimates log π(φ) by one whole trial for each row, and keeps a few of those as draws."""

    def __init__(self, paths: Paths) -> None:
        self._paths, self._keys = paths, np.empty(0)
        self.draws = Walkers(np.empty((0, paths.posterior.size)), np.empty(0))

    def __call__(self, phi: Array, rng: Rng) -> Array:
        posterior, estimates = self._paths.posterior, []
        for part in np.array_split(phi, 1 + len(phi) * posterior.size // TRIAL_FLOATS):
            x, log_h = self._paths.complete(rng, part)
            logp = posterior.log_density(x)
            estimates.append(np.fmax(logp - log_h, -np.inf))
            # The largest Gumbel keys are a weighted sample without replacement.
            keys = estimates[-1] - self._paths.field.log_marginal(part) + rng.gumbel(size=len(part))
            keys = np.r_[self._keys, keys]
            best = np.argsort(-keys)[: min(KEPT_DRAWS, np.isfinite(keys).sum())]
            both = Walkers(np.vstack([self.draws.x, x]), np.r_[self.draws.logp, logp])
            self.draws, self._keys = both.take(best), keys[best]
        return np.concatenate(estimates)

    def alone(self, count: int, rng: Rng) -> tuple[Visits, float]:
        """Return trials, and the log evidence, where there is no φ."""
        nothing = np.empty((count, 0))
        log_ratios = self(nothing, rng)
        log_evidence = float(log_sum_exp(log_ratios) - np.log(count))
        return Visits(nothing, log_ratios, normalise(log_ratios)), log_evidence

    @property
    def outline(self) -> Independent:
        """θ's centres and scales, which a file can hold."""
        latent = self.draws.x[:, self._paths.field.latent]
        centre, scale = robust_scale(latent, np.ones(len(latent)))
        return Independent(centre, scale, np.zeros(len(scale), bool))
