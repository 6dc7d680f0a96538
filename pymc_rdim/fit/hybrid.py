"""Where no envelope is sound, local moves carry the chain (Tierney, 1994, section 2.4).

Trials stay in the cycle, for long jumps and for the evidence. Their c is a quantile of their own W,
which keeps the inner loop short whatever h is.
"""

from dataclasses import replace

import numpy as np

from pymc_rdim.budgets import HOPELESS_TIME
from pymc_rdim.densities.conditioned import Conditioned, FixedGaussian
from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.proposals import POINT, Density, Path, Proposal
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.tuner import wants_gradient
from pymc_rdim.learning.candidate import Candidate
from pymc_rdim.learning.forecast import Forecast
from pymc_rdim.learning.path_length import PILOT_POINTS, PathAim, choose_path
from pymc_rdim.numerics import Rng, log_sum_exp
from pymc_rdim.reductions.reduction import Lift
from pymc_rdim.search.refusals import isolated_point_error
from pymc_rdim.search.start import SearchReport, Start
from pymc_rdim.search.walkers.warm_up import WALKERS, WarmUp, dispersed, warm_up

PATH_AIM = PathAim(spread=2.2)  # These trials give only the evidence, which tolerates more.
TRIALS, DOMINATED = 200, 0.8  # c is this quantile of the positive W of so many trials.
LEAST_POSSIBLE = 5  # With fewer of them positive, the inner loop would take too long.
SHRINKAGES = 10.0 ** -np.arange(1, 13)
# Paths are spaced out to take about this share of the moves' time, but a default run keeps 500.
TRIAL_SHARE, LONGEST_PERIOD = 0.5, 8

# Local moves are tried beside paths of this length, if an effective draw, which takes about so many
# paths, would take this long. They must be quicker by a factor, as their evidence is rougher.
LONG_PATH, PATHS_PER_DRAW, DEAR_DRAW_SECONDS, WORTHWHILE = 7, 4.0, 4e-3, 1.5


class Unmixed(Exception):
    """Even local moves would give next to no effective draws. Its message is for the user."""

    def __init__(self, warmed: WarmUp) -> None:
        self.posterior, self.walkers = warmed.posterior, warmed.walkers
        remedy = "Use pm.sample_smc, or give this step some variables and other steps the rest"
        if warmed.move.duration:
            remedy = "Try NUTS (plain pm.sample()) with a long warm-up, or pm.sample_smc for modes"
        space = warmed.posterior.space
        super().__init__(
            f"No envelope fits the posterior of {space.owners(np.ones(space.size, bool))}, and "
            "local moves from different starts do not come to agree. It probably has many separate "
            f"modes, or a long and narrow ridge. {remedy}."
        )


def with_local_moves(
    posterior: Posterior, start: Start, poor: Candidate | None, rng: Rng
) -> Candidate:
    """Tune local moves, and choose the trials to cycle with them."""
    is_useful = poor is not None and _is_useful(poor)
    posterior = poor.posterior if poor else posterior
    warmed = warm_up(posterior, _first_walkers(posterior, start, poor, rng), rng)
    if warmed.time > HOPELESS_TIME and poor and poor.is_better_than_nothing:
        return poor
    if warmed.time > HOPELESS_TIME:
        raise Unmixed(warmed)
    options = [(poor.density, poor.path)] if poor else []
    options += [] if is_useful else [_normal(warmed, rng)]
    priced = [candidate for option in options if (candidate := _cycled(*option, warmed, rng))]
    best = (
        min(priced, key=lambda c: c.forecast.trials_per_ess) if priced else _close_by(warmed, rng)
    )
    return replace(best, search=poor.search) if poor else best


def by_cheaper_moves(lift: Lift, rng: Rng) -> Candidate | None:
    """Return a chain that local moves carry, if they give draws sooner than these paths would."""
    posterior, plan, seconds = lift.posterior, lift.audit_plan, PATHS_PER_DRAW * lift.proposal.cost
    if lift.path.steps < LONG_PATH or seconds < DEAR_DRAW_SECONDS or posterior.has_integers:
        return None
    if lift.inner is not None and lift.inner.search.modes > 1:
        return None
    # The largest Gumbel keys are a weighted sample without replacement.
    rows = np.argsort(-plan.log_mass - rng.gumbel(size=len(plan.log_mass)))[: WALKERS.least]
    limit = seconds / posterior.gradient_cost / WORTHWHILE
    warmed = warm_up(posterior, plan.walkers.take(rows), rng, limit)
    if warmed.price > limit or warmed.has_diverged:
        return None
    carried = _cycled(lift.density, lift.path, warmed, rng)
    return carried and replace(carried, search=lift.inner.search if lift.inner else SearchReport())


def _first_walkers(posterior: Posterior, start: Start, poor: Candidate | None, rng: Rng) -> Walkers:
    # Trajectories soon spread walkers that start together, and spare them the climb to the mass.
    if poor is not None and (_is_useful(poor) or wants_gradient(posterior)):
        return poor.draws
    return dispersed(posterior, start.points, rng)


def _is_useful(poor: Candidate) -> bool:
    """Trials weigh separate modes as moves cannot, but few effective ones make a poor start."""
    has_modes = poor.search.modes > 1 or poor.posterior.has_integers
    return has_modes or poor.forecast.autocorrelation_time < HOPELESS_TIME


def _gaussian(frame: Ellipsoid) -> Conditioned:
    return Conditioned(np.empty(0, int), np.arange(len(frame.mean)), None, FixedGaussian(frame))


def _normal(warmed: WarmUp, rng: Rng) -> tuple[Density, Path]:
    """Return the normal density of the move's own frame, with a path if one helps."""
    posterior, normal = warmed.posterior, _gaussian(warmed.move.frame)
    if not warmed.move.duration or posterior.has_integers:
        return normal, POINT
    return normal, choose_path(
        posterior, normal, np.empty((PILOT_POINTS, 0)), PATH_AIM, rng
    ) or POINT


def _close_by(warmed: WarmUp, rng: Rng) -> Candidate:
    """Where nearly all trials are impossible, draw them near one walker, so that some are not."""
    frame = replace(warmed.move.frame, mean=warmed.walkers.x[warmed.walkers.logp.argmax()])
    for shrinkage in SHRINKAGES:
        density = _gaussian(replace(frame, scale=shrinkage * frame.scale))
        if candidate := _cycled(density, POINT, warmed, rng):
            return candidate
    raise isolated_point_error(warmed.posterior, frame.mean)


def _cycled(density: Density, path: Path, warmed: WarmUp, rng: Rng) -> Candidate | None:
    """Return these trials with the move, or None if too few of them are possible."""
    posterior, move = warmed.posterior, warmed.move
    proposal = density.proposal(posterior, path)
    if (forecast := _forecast(proposal, warmed, rng)) is None:
        return None
    if path.steps:
        # The state is weighed by a path of its own.
        trials = (forecast.trials + 1) * proposal.cost
        moves = warmed.evaluations * posterior.gradient_cost
        move = replace(
            move, trial_period=min(int(trials / moves / TRIAL_SHARE) + 1, LONGEST_PERIOD)
        )
    return Candidate(posterior, density, forecast, warmed.walkers, SearchReport(), path, move)


def _forecast(proposal: Proposal, warmed: WarmUp, rng: Rng) -> Forecast | None:
    """Choose c, and bridge trials and walkers (Chib and Jeliazkov, 2005) for the evidence."""
    x, log_h = proposal.draw(rng, TRIALS)
    log_ratios = warmed.posterior.log_density(x) - log_h
    log_ratios = log_ratios[np.isfinite(log_ratios)]
    if len(log_ratios) < LEAST_POSSIBLE:
        return None
    log_c = float(np.quantile(log_ratios, DOMINATED, method="lower"))
    log_kept = log_sum_exp(np.minimum(log_ratios - log_c, 0)) - np.log(TRIALS)
    x, logp = warmed.walkers
    excess = np.fmin(logp - proposal.weigh(rng, x) - log_c, np.log(np.finfo(float).max) / 2)
    overlap = np.mean(np.exp(-excess.clip(min=0)))
    return Forecast(
        log_c=log_c,
        log_evidence=log_c + log_kept - np.log(overlap),
        trials=np.exp(-log_kept),
        autocorrelation_time=warmed.time,
        unreached_mass=np.nan,
        seconds=warmed.price * warmed.posterior.gradient_cost,
        trials_per_ess=1 / overlap,
    )
