"""Having an envelope checked, and weighing what the check finds.

Height is not mass, so a lead is neither a verdict nor a straggler. An envelope is fitted locally
from it, and that envelope's trials measure the mass which the first did not reach. If there is any,
the two are added together and checked again. A lead that cannot be weighed flags the run.
"""

import logging
import time
from dataclasses import replace

import numpy as np

from pymc_rdim.budgets import TOLERATED_MASS
from pymc_rdim.check.opinion import DRAWS, Opinion, second_opinion
from pymc_rdim.check.territory import HEAVY_NATS, Territory
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.tuner import Tuner, wants_gradient
from pymc_rdim.fit.envelope import Envelope
from pymc_rdim.fit.fit import local_candidate, local_preview, one_mode_of
from pymc_rdim.learning.candidate import KEPT_DRAWS
from pymc_rdim.learning.forecast import CYCLED_UNREACHED, UNREACHED, Visits
from pymc_rdim.numerics import Array, Rng, normalise
from pymc_rdim.stages import announce, foresee

_log = logging.getLogger(__name__)

LOCAL_FITS = 6  # For a run. The user's effort multiplies it.
REFUND = 0.5  # Of one that adds a mode.
MODES_PER_ROUND = 2  # For so many that are added, scouts must come back empty once more.
WARINESS = 3  # Where there are several modes there are often more, so scouts are more by this.
# Walkers that try to go from a lead to the draws, and their rounds of sweeps.
RETURNING, RETURN_ROUNDS, RETURN_SWEEPS = 8, 8, 4
WEIGHING_TRIALS, STRAY_TRIALS = 200, 2
UNSURE_NATS = 3.0  # By how much a poor local fit may understate its mode's mass.
NAMED_LEADS = 2  # Unweighed ones, which are enough to flag a run and name its variables.


def checked(
    posterior: Posterior, envelope: Envelope, hints: Array, effort: float, may_mend: bool, rng: Rng
) -> Envelope:
    """Return the envelope with any modes that it missed, and the check's verdict in its report."""
    posterior = replace(posterior, angle_centre=envelope.angle_centre)
    fits = int(np.ceil(LOCAL_FITS * effort)) if may_mend else 0
    weigher, scouts = _Weigher(posterior, envelope.bound(posterior), fits, effort, rng), 0
    first_modes, clean_rounds = envelope.report.modes, 0
    while True:
        envelope = weigher.envelope
        opinion = _opinion_of(posterior, envelope, hints, effort, rng)
        scouts += opinion.scouts
        unweighed = weigher.weigh(opinion)
        clean_rounds = clean_rounds + 1 if weigher.envelope is envelope else 0
        # The more modes the fit is seen to have missed, the less one round without any shows.
        if unweighed or clean_rounds > (envelope.report.modes - first_modes) // MODES_PER_ROUND:
            break
    doubted = np.zeros(posterior.size, bool)
    for x in (*unweighed, *opinion.wild):
        doubted |= opinion.territory.differences(x)
    report = replace(
        weigher.envelope.report,
        scouts=scouts,
        doubted=posterior.space.names_at(doubted),
        drifting=posterior.space.names_at(opinion.drifting),
    )
    return replace(weigher.envelope, report=report)


def _opinion_of(
    posterior: Posterior, envelope: Envelope, hints: Array, effort: float, rng: Rng
) -> Opinion:
    announce("sending out scouts")
    chain, began = envelope.chain(posterior, rng), time.perf_counter()
    draws = chain.few_draws(DRAWS.at(posterior.cost), envelope.burn_in)
    foresee((time.perf_counter() - began) / chain.draws_made)
    if envelope.report.modes > 1 and not posterior.is_costly:
        effort *= WARINESS
    hints = np.vstack([envelope.landmarks[:, :-1], hints])
    return second_opinion(posterior, draws, hints, effort, rng)


class _Weigher:
    """An envelope that grows by local fits, and those that turned out to add nothing."""

    def __init__(
        self, posterior: Posterior, envelope: Envelope, fits: int, effort: float, rng: Rng
    ) -> None:
        self._posterior, self.envelope, self._rng = posterior, envelope, rng
        self._fits_left, self._effort = float(fits), effort
        self._massless: list[Envelope] = []
        self._slid_back = np.empty((0, posterior.size))

    def weigh(self, opinion: Opinion) -> list[Array]:
        """Add the modes that the leads stand for; return any that may matter and are unweighed."""
        territory, unweighed = opinion.territory, []
        for lead, height in self._unreached(opinion):
            if self._is_explained(territory, lead):
                continue
            _log.debug("check: a lead %.1f nats above the floor", height)
            if self._fits_left >= 1 and self.envelope.is_carried:
                self._fit_without_moves(territory.draws.take(slice(KEPT_DRAWS)))
            if not self._is_weighed(territory, lead) and height > HEAVY_NATS:
                unweighed.append(lead.x[0])
            if len(unweighed) == NAMED_LEADS:
                break
        return unweighed

    def _unreached(self, opinion: Opinion) -> list[tuple[Walkers, float]]:
        """Return the scouts that trials seldom reach, with their heights above the floor."""
        scouts, heights = opinion.leads, opinion.heights
        if not self.envelope.is_carried:
            arrived = opinion.arrived.take(opinion.arrived.logp > opinion.territory.level)
            scouts, heights = Walkers.joined([scouts, arrived]), np.r_[heights, arrived.logp]
        rows = np.flatnonzero(~self._reaches(self.envelope, scouts)) if len(heights) else ()
        return [(scouts.take(slice(i, i + 1)), heights[i] - opinion.territory.floor) for i in rows]

    def _is_explained(self, territory: Territory, lead: Walkers) -> bool:
        """Say whether a lead needs no fit of its own. The cheaper tests come first."""
        if self._is_reached(lead):
            return True
        # Local moves may jump a valley. That makes a chain that they carry right, but not trials.
        trials_must_reach = not (self.envelope.is_carried or self._posterior.is_noisy)
        if trials_must_reach and territory.valley(lead.x[0]) is not None:
            return False
        if territory.rare_integer(lead.x[0]) is not None:  # No slope leads back from there.
            return self._is_on_a_tail(territory, lead)
        if territory.lies_towards(lead.x[0], self._slid_back):
            return True
        return self._is_on_a_tail(territory, lead) or self._slides_back(territory, lead.x[0])

    def _is_reached(self, lead: Walkers) -> bool:
        return any(self._reaches(known, lead)[0] for known in (self.envelope, *self._massless))

    def _log_ratios(self, envelope: Envelope, x: Array, logp: Array) -> Array:
        log_h = envelope.inner_loop(self._posterior).proposal.weigh(self._rng, x)
        return np.fmin(logp - log_h, np.inf)

    def _reaches(self, envelope: Envelope, walkers: Walkers) -> Array:
        x, logp = walkers
        logp = self._posterior.steady_log_density(x) if self._posterior.is_noisy else logp
        return self._log_ratios(envelope, x, logp) < envelope.log_c + np.log(UNREACHED)

    def _is_on_a_tail(self, territory: Territory, lead: Walkers) -> bool:
        """Say whether most walkers from a lead return, or wander where nothing holds them."""
        posterior = self._posterior
        move = self.envelope.move or Tuner(posterior, territory.draws.x, territory.frame)
        walkers, sweeps = lead.take(np.zeros(RETURNING, int)), max(move.sweeps, RETURN_SWEEPS)
        if not wants_gradient(posterior):
            sweeps = max(sweeps, posterior.affordable_batches(posterior.size, 3 * posterior.size))
        visited = []
        for _ in range(RETURN_ROUNDS):
            walkers = move.run(posterior, walkers, sweeps, self._rng)
            is_back = territory.holds(walkers)
            if not self.envelope.is_carried:
                is_back = self._reaches(self.envelope, walkers)
            walkers = walkers.take(~is_back)
            if len(walkers.x) <= RETURNING // 2:
                return True
            visited.append(walkers)
        # Trials would have to reach a heavy tail, but local moves need only time.
        return self.envelope.is_carried and territory.adjoins(Walkers.joined(visited))

    def _slides_back(self, territory: Territory, x: Array) -> bool:
        """Say whether a fit from a lead would end among the draws.

        A hierarchy has places that are high and have no room, which local moves are slow to leave.
        With its latent variables integrated out, they are only slopes.
        """
        preview = local_preview(self._posterior, x, self._effort, self._rng)
        # A Gaussian can slide off a true mode of θ, so it is believed only about φ.
        if preview is None or not territory.is_beyond(x)[preview.hyperparameters].any():
            return False
        if territory.covers(preview.points).mean() <= 0.5:
            # A long climb may stall on a ridge, where a fresh one goes on. At a mode, that stays.
            preview = local_preview(self._posterior, preview.points[0], self._effort, self._rng)
        if preview is None or territory.covers(preview.points).mean() <= 0.5:
            return False
        self._slid_back = np.vstack([self._slid_back, x])
        return True

    def _fit_without_moves(self, draws: Walkers) -> None:
        """Fit the draws' own mode, as a chain that local moves carry cannot weigh it."""
        own = one_mode_of(self._posterior, draws, self._effort, self._rng)
        if own is None:
            self._fits_left = 0
        else:
            self.envelope = own.bound(self._posterior)

    def _is_weighed(self, territory: Territory, lead: Walkers) -> bool:
        """Fit from a lead, and add that envelope if it has mass that is new."""
        posterior, x = self._posterior, lead.x[0]
        # A fit that crossed a valley would only describe the heavier mode again.
        if (valley := territory.valley(x)) and self._fit_from(valley.beyond(posterior), lead):
            return True
        is_weighed = self._fit_from(posterior, lead)
        if (is_weighed and self._is_reached(lead)) or not (rare := territory.rare_integer(x)):
            return is_weighed
        # A fit that slides off a lead shows it to be a slope, but one that jumps off shows nothing.
        return self._fit_from(rare.beyond(posterior), lead)

    def _fit_from(self, posterior: Posterior, lead: Walkers) -> bool:
        if self._fits_left < 1:
            return False
        self._fits_left -= 1
        announce("weighing a lead")
        log_known = self.envelope.report.log_evidence
        candidate = local_candidate(posterior, lead.x[0], self._effort, self._rng, log_known)
        if candidate is None:
            return False
        local = Envelope.of(candidate)
        new_share = self._new_share(posterior, local)
        log_odds = local.report.log_evidence - log_known
        log_share = np.log(new_share) + log_odds
        _log.debug("check: its log share is %.1f, %s", log_share, candidate.forecast)
        if not candidate.can_weigh(log_known):
            return log_share + UNSURE_NATS < np.log(TOLERATED_MASS)
        # A fit that slid off its lead is of a known mode, and a trial or two of it fall anywhere.
        is_repeat = not self._reaches(local, lead)[0] and new_share < STRAY_TRIALS / WEIGHING_TRIALS
        if is_repeat or log_share < np.log(TOLERATED_MASS):
            self._massless.append(local)
            self._slid_back = np.vstack([self._slid_back, lead.x])
        else:
            self.envelope = self.envelope.plus(local, log_share).bound(self._posterior)
            self._fits_left += REFUND
        return True

    def _new_share(self, posterior: Posterior, local: Envelope) -> float:
        """Return the share of a local fit's mass that lies where the envelope does not reach."""
        x, log_h = local.inner_loop(posterior).proposal.draw(self._rng, WEIGHING_TRIALS)
        logp = posterior.log_density(x)
        if not (is_possible := np.isfinite(logp - log_h)).any():
            return 1.0
        x, logp, log_h = x[is_possible], logp[is_possible], log_h[is_possible]
        visits = Visits(x, self._log_ratios(self.envelope, x, logp), normalise(logp - log_h))
        factor = CYCLED_UNREACHED if self.envelope.is_hybrid else UNREACHED
        return visits.unreached_mass(self.envelope.log_c, factor)
