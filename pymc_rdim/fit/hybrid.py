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
from pymc_rdim.learning.path_length import MOST_STEPS, PILOT_POINTS, PathAim, choose_path
from pymc_rdim.numerics import Rng, log_sum_exp
from pymc_rdim.reductions.reduction import Reduction
from pymc_rdim.search.refusals import isolated_point_error
from pymc_rdim.search.start import SearchReport, Start
from pymc_rdim.search.walkers.warm_up import WALKERS, Contender, WarmUp, dispersed

PATH_SPREAD = 2.2  # These trials give only the evidence, which tolerates more.
TRIALS, DOMINATED = 200, 0.8  # c is this quantile of the positive W of so many trials.
LEAST_POSSIBLE = 5  # With fewer of them positive, the inner loop would take too long.
SHRINKAGES = 10.0 ** -np.arange(1, 13)
# Paths are spaced out to take about this share of the moves' time, but a default run keeps 500. If
# they would then take more than the second share, the evidence waits until it is asked for.
TRIAL_SHARE, MOST_TRIAL_SHARE, LONGEST_PERIOD = 0.2, 0.3, 8
PATHS_PER_TRIAL = 3  # About two for each that is kept, and one to weigh the state.
WORTHWHILE = 1.5  # Local moves must be quicker than paths by this, as their evidence is rougher.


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


class LocalMoves:
    """What every fit is measured against: one warm-up, which goes only as far as it might win."""

    def __init__(self, posterior: Posterior, start: Start) -> None:
        self._posterior, self._start = posterior, start
        self._contender: Contender | None = None

    def if_cheaper(self, reduction: Reduction, rng: Rng) -> Candidate | None:
        """Return a chain that they carry, if it gives draws sooner than this reduction would."""
        posterior = self._posterior
        if posterior.has_integers or (outlook := reduction.outlook(rng)) is None:
            return None
        if self._contender is None:
            walkers = Walkers.at(posterior, outlook.draw(WALKERS.at(posterior.cost)))
            if not np.isfinite(walkers.logp).all():
                return None
            self._contender = Contender(posterior, walkers)
        limit = outlook.seconds / posterior.gradient_cost / WORTHWHILE
        warmed = self._contender.warmed(rng, limit)
        if warmed.price > limit or warmed.has_diverged:
            return None
        return _carried(warmed, [_normal(warmed, rng)], rng)

    def carrying(self, poor: Candidate | None, rng: Rng) -> Candidate:
        """Finish their warm-up, and choose the trials to cycle with them."""
        contender = self._contender
        if contender is None or (poor is not None and poor.search.modes > 1):
            posterior = poor.posterior if poor else self._posterior
            contender = Contender(posterior, _first_walkers(posterior, self._start, poor, rng))
        warmed = contender.warmed(rng)
        if warmed.time > HOPELESS_TIME and poor and poor.is_better_than_nothing:
            return poor
        if warmed.time > HOPELESS_TIME:
            raise Unmixed(warmed)
        if poor is None:
            return _carried(warmed, [_normal(warmed, rng)], rng)
        options = [(poor.density, poor.path), *([] if _is_useful(poor) else [_normal(warmed, rng)])]
        return replace(_carried(warmed, options, rng), search=poor.search)


def _carried(warmed: WarmUp, options: list[tuple[Density, Path]], rng: Rng) -> Candidate:
    """Return the move with the trials that overlap its draws most."""
    priced = [candidate for option in options if (candidate := _cycled(*option, warmed, rng))]
    best = min(priced, key=lambda candidate: candidate.forecast.trials_per_ess, default=None)
    return best or _close_by(warmed, rng)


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
    longest = MOST_TRIAL_SHARE * LONGEST_PERIOD * warmed.evaluations / PATHS_PER_TRIAL
    aim = PathAim(PATH_SPREAD, most_steps=int(min(longest, MOST_STEPS)))
    return normal, choose_path(posterior, normal, np.empty((PILOT_POINTS, 0)), aim, rng) or POINT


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
    """Choose c, and compare trials and walkers (Chib and Jeliazkov, 2005) for the evidence."""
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
