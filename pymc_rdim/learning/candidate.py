"""An envelope that has been audited and priced, and the verdicts that choose among several."""

import math
from dataclasses import dataclass

import scipy

from pymc_rdim.budgets import POOR_MASS, POOR_TIME, SMALL_SIZE, TOLERATED_MASS
from pymc_rdim.densities.defensive import DefensiveMixture
from pymc_rdim.densities.pool import Pool
from pymc_rdim.exact.moves import Move, Walkers
from pymc_rdim.exact.proposals import POINT, Density, Path
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.learning.audit import Audit
from pymc_rdim.learning.forecast import Forecast
from pymc_rdim.search.start import SearchReport

KEPT_DRAWS = 64  # Enough to start walkers from.
GOOD_TIME, GOOD_CYCLED_TIME = 2.0, 2.3  # Autocorrelation times that no other fit would halve.
GOOD_TRIALS_PER_ESS = 2.2  # A sound envelope with fewer ends the choice,
GOOD_SECONDS = 1e-3  # and so does a small one that gives an effective draw this soon.
GOOD_CYCLED_TRIALS_PER_ESS = 6.0  # With more, local steps only hide how poor the trials are.
WEIGHING_TIME = 2 * POOR_TIME  # Between modes no local move can take over, so more is tolerated.
LIGHTEST_SHARE = 0.005  # A fit may understate its mode, so none counts as lighter than this.
TRACE = 3 * TOLERATED_MASS  # Unreached masses under this are mostly noise.


@dataclass(frozen=True, eq=False)
class Candidate:
    """A candidate for the envelope.

    Attributes
    ----------
    draws : Walkers
        Rough draws from π.
    move : Move, optional
        To be cycled with the trials.
    normaliser_mcse : float
        The error of h's own log normalising constant, where that is estimated.
    has_copies : bool
        Whether its trials share themselves among the labellings of a mode.
    good_trials_per_ess : float
        Under this, its weights count as even.
    mixture, pool, audit : optional
        What it was learned from, for a reduction that has it as its inner fit.
    """

    posterior: Posterior
    density: Density
    forecast: Forecast
    draws: Walkers
    search: SearchReport
    path: Path = POINT
    move: Move | None = None
    normaliser_mcse: float = 0.0
    has_copies: bool = False
    good_trials_per_ess: float = GOOD_TRIALS_PER_ESS
    mixture: DefensiveMixture | None = None
    pool: Pool | None = None
    audit: Audit | None = None

    @property
    def learned(self) -> tuple[DefensiveMixture, Pool]:
        """The mixture and its trials, of a posterior that has no structure."""
        assert self.mixture is not None and self.pool is not None
        return self.mixture, self.pool

    @property
    def is_carried(self) -> bool:
        """Whether local moves make the draws, so that what the trials reach was not measured."""
        return math.isnan(self.forecast.unreached_mass)

    @property
    def is_poor(self) -> bool:
        """Whether it would give unsound draws without local moves to carry the chain."""
        # Long stays that are the noise's doing would hold local moves too.
        is_slow = self.forecast.autocorrelation_time > POOR_TIME and not self.posterior.is_noisy
        return not self.is_carried and (is_slow or self.forecast.unreached_mass > POOR_MASS)

    @property
    def is_better_than_nothing(self) -> bool:
        """Whether to keep it, though poor, where local moves cannot pass between modes."""
        return self.has_copies or self.forecast.unreached_mass < POOR_MASS

    def can_weigh(self, log_known: float = -math.inf) -> bool:
        """Say whether it can stand for one mode, beside others that have this log mass."""
        forecast = self.forecast
        share = scipy.special.expit(forecast.log_evidence - log_known)
        # A light mode's own error counts for little in the whole.
        most = max(POOR_MASS, TRACE / max(share, LIGHTEST_SHARE))
        is_quick = forecast.autocorrelation_time < WEIGHING_TIME
        return not self.is_poor or bool(is_quick and forecast.unreached_mass <= most)

    @property
    def is_good(self) -> bool:
        """Whether no other kind of fit is likely to repay its cost."""
        forecast = self.forecast
        if self.is_carried:
            return True
        if self.move is not None:
            is_even = forecast.trials_per_ess < GOOD_CYCLED_TRIALS_PER_ESS
            return is_even and not self.is_poor and forecast.autocorrelation_time < GOOD_CYCLED_TIME
        if forecast.unreached_mass >= POOR_MASS / 2 or forecast.autocorrelation_time >= GOOD_TIME:
            return False
        is_cheap = forecast.seconds < GOOD_SECONDS and self.posterior.size <= SMALL_SIZE
        return is_cheap or forecast.trials_per_ess < self.good_trials_per_ess

    @property
    def rank(self) -> tuple[bool, bool, float, float]:
        """Orders candidates by soundness, by what they miss beyond a trace, and then by speed."""
        missed = 0 if self.is_carried else max(self.forecast.unreached_mass - TRACE, 0)
        return self.is_poor, not self.is_good, missed, self.forecast.seconds
