"""Having an envelope checked, and weighing what the check finds.

Height is not mass, so a lead is neither a verdict nor a straggler. An envelope is fitted locally from
it, and that envelope's trials measure the mass which the first did not reach. If there is any, the two
are added together and checked again. A lead that cannot be weighed flags the run.
"""

import logging
from dataclasses import replace

import numpy as np

from pymc_rdim.budgets import TOLERATED_MASS
from pymc_rdim.check.opinion import DRAWS, Opinion, second_opinion
from pymc_rdim.check.territory import Territory
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.tuner import Tuner, wants_gradient
from pymc_rdim.fit.envelope import Envelope
from pymc_rdim.fit.fit import local_candidate
from pymc_rdim.learning.forecast import UNREACHED, Visits
from pymc_rdim.numerics import Array, Rng, normalise
from pymc_rdim.stages import announce

_log = logging.getLogger(__name__)

LOCAL_FITS = 6  # For a run. The user's effort multiplies it.
RETURNING, RETURN_ROUNDS, RETURN_SWEEPS = (
    8,
    8,
    4,
)  # Walkers that try to go from a lead to the draws.
WARINESS = (
    3  # Where there are several modes there are often more, so scouts are this many times more.
)
NAMED_LEADS = 2  # Unweighed ones, which are enough to flag a run and name its variables.
WEIGHING_TRIALS = 200
LIGHT_NATS = 4.0  # A lead this far above the check's floor may hold more than a trace of the mass.
UNSURE_NATS = 3.0  # By how much a poor local fit may understate its mode's mass.


def checked(
    posterior: Posterior, envelope: Envelope, hints: Array, effort: float, may_mend: bool, rng: Rng
) -> Envelope:
    """Return the envelope with any modes that it missed, and the check's verdict in its report."""
    posterior = replace(posterior, angle_centre=envelope.angle_centre)
    # Where local moves carry the chain, no trial could weigh one mode against another.
    fits = int(np.ceil(LOCAL_FITS * effort)) if may_mend and not envelope.is_carried else 0
    weigher, scouts = _Weigher(posterior, envelope.bound(posterior), fits, effort, rng), 0
    while True:
        announce("sending out scouts")
        envelope = weigher.envelope
        draws = envelope.chain(posterior, rng).few_draws(DRAWS.at(posterior.cost), envelope.burn_in)
        is_wary = envelope.report.modes > 1 and not posterior.is_costly
        opinion = second_opinion(
            posterior, draws, hints, effort * (WARINESS if is_wary else 1), rng
        )
        scouts += opinion.scouts
        unweighed = weigher.weigh(opinion)
        if unweighed or weigher.envelope is envelope:
            break
    envelope = weigher.envelope
    doubted = np.zeros(posterior.size, bool)
    for x in (*unweighed, *opinion.wild):
        doubted |= opinion.territory.differences(x)
    names_at = posterior.space.names_at
    report = replace(
        envelope.report,
        scouts=scouts,
        doubted=names_at(doubted),
        drifting=names_at(opinion.drifting),
    )
    return replace(envelope, report=report)


class _Weigher:
    """An envelope that grows by local fits, and those that turned out to add nothing."""

    def __init__(
        self, posterior: Posterior, envelope: Envelope, fits: int, effort: float, rng: Rng
    ) -> None:
        self._posterior, self.envelope, self._rng = posterior, envelope, rng
        self._fits_left, self._effort = fits, effort
        self._massless: list[Envelope] = []

    def weigh(self, opinion: Opinion) -> list[Array]:
        """Add the modes that the leads stand for; return any that may matter and were not weighed."""
        leads, unweighed = opinion.leads, []
        for i in range(len(leads.x)):
            lead, height = leads.take(slice(i, i + 1)), opinion.heights[i] - opinion.territory.floor
            if any(self._reaches(known, lead) for known in (self.envelope, *self._massless)):
                continue
            if self._is_on_a_tail(opinion.territory, lead):
                continue
            _log.debug("check: a lead %.1f nats above the floor", height)
            if not self._is_weighed(lead.x[0]) and height > LIGHT_NATS:
                unweighed.append(lead.x[0])
            if len(unweighed) == NAMED_LEADS:
                break
        return unweighed

    def _is_on_a_tail(self, territory: Territory, lead: Walkers) -> bool:
        """Say whether most walkers from a lead find their way back, under a move that suits it.

        Then as many would come the other way if it had mass, which the test of drift would show.
        """
        posterior, move = self._posterior, self.envelope.move
        move = move or Tuner(posterior, territory.draws.x, territory.frame)
        walkers, sweeps = lead.take(np.zeros(RETURNING, int)), max(move.sweeps, RETURN_SWEEPS)
        if not wants_gradient(posterior):
            sweeps = max(sweeps, posterior.affordable_batches(posterior.size, 3 * posterior.size))
        for _ in range(RETURN_ROUNDS):
            walkers = move.run(posterior, walkers, sweeps, self._rng)
            walkers = walkers.take(~territory.holds(walkers))
            if len(walkers.x) <= RETURNING // 2:
                return True
        return False

    def _log_ratios(self, envelope: Envelope, x: Array, logp: Array) -> Array:
        log_h = envelope.inner_loop(self._posterior).proposal.weigh(self._rng, x)
        return np.fmin(logp - log_h, np.inf)

    def _reaches(self, envelope: Envelope, lead: Walkers) -> bool:
        logp = self._posterior.steady_log_density(lead.x) if self._posterior.is_noisy else lead.logp
        return self._log_ratios(envelope, lead.x, logp)[0] < envelope.log_c + np.log(UNREACHED)

    def _is_weighed(self, x: Array) -> bool:
        """Fit from a lead, and add that envelope if it has mass that is new."""
        if not self._fits_left:
            return False
        self._fits_left -= 1
        announce("weighing a lead")
        candidate = local_candidate(self._posterior, x, self._effort, self._rng)
        if candidate is None:
            return False
        local = Envelope.of(candidate)
        log_share = self._log_new_mass(local) - self.envelope.report.log_evidence
        _log.debug("check: its log share is %.1f, %s", log_share, candidate.forecast)
        if log_share + (UNSURE_NATS if candidate.is_poor else 0) < np.log(TOLERATED_MASS):
            self._massless.append(local)
        elif candidate.is_poor:
            return False
        else:
            self.envelope = self.envelope.plus(local, log_share).bound(self._posterior)
        return True

    def _log_new_mass(self, local: Envelope) -> float:
        """Return the log of a local fit's mass where the envelope does not reach."""
        x, log_h = local.inner_loop(self._posterior).proposal.draw(self._rng, WEIGHING_TRIALS)
        logp = self._posterior.log_density(x)
        if not (is_possible := np.isfinite(logp - log_h)).any():
            return local.report.log_evidence
        x, logp, log_h = x[is_possible], logp[is_possible], log_h[is_possible]
        visits = Visits(x, self._log_ratios(self.envelope, x, logp), normalise(logp - log_h))
        return local.report.log_evidence + np.log(visits.unreached_mass(self.envelope.log_c))
