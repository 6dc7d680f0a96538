"""The one loop: refit a mixture to all trials so far, draw more from it, and forecast the chain.

It is adaptive multiple importance sampling (Cornuet and others, 2012). In each round every family
proposes densities, and stacking on held-out trials weighs them against the old ones.
"""

import logging
from dataclasses import replace

import numpy as np

from pymc_rdim.budgets import DRAW_SECONDS, POOR_TIME
from pymc_rdim.densities import FAMILIES
from pymc_rdim.densities.defensive import DefensiveMixture
from pymc_rdim.densities.family import Family, WeightedSample
from pymc_rdim.densities.screened.fit import is_screenable
from pymc_rdim.densities.stacking import restack
from pymc_rdim.densities.student.fit import refit_modes
from pymc_rdim.exact.proposals import Density
from pymc_rdim.exact.tuner import wants_gradient
from pymc_rdim.learning.forecast import Forecast, Pricing, Visits, choose_constant
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.search.first_round import first_round, least_round
from pymc_rdim.search.start import Findings
from pymc_rdim.stages import announce

_log = logging.getLogger(__name__)

# The rounds take about this long for their own arithmetic, which grows with the coordinates.
SECONDS, ROUNDS = 15.0, (3, 14)
SECONDS_PER_COORDINATE, SECONDS_PER_PAIR = 0.02, 0.001
# Past this for a point, the thorough treatment of a hard posterior takes minutes.
DEAR_SECONDS = 2e-3
PROGRESS = 0.85  # A round counts as a gain if it cuts a cost to this share.
LOST_ROUNDS, LOST_MASS = 5, 0.5  # So many in a row that leave this much unreached end the loop.
NEARLY_GAUSSIAN = 2.0  # Trials per ESS, past which a posterior counts as hard.
EVEN_TRIALS_PER_ESS = 1.6  # Under this, noisy trials have too little to teach.

# A fit has this many points at first, more each round up to a limit, and so many a coordinate.
FIRST_POINTS, MORE_POINTS, MOST_POINTS, POINTS_PER_COORDINATE = 2500, 1500, 7000, 60
BASE_POINTS, LEAST_PER_COORDINATE = 20, 4  # Fewer than these cannot show a shape.
FIRST_PARTS, MORE_PARTS, MOST_ENTRIES = 8, 6, 3e4  # Of a mixture, and of its covariances.
NORMAL_DF = 1000.0
EMPHASIS, MOST_EMPHASISED = 0.5, 6  # Where h falls short, points count more, by this power of W.

# A round's trials fill these seconds, more each round, up to a base and so many a coordinate.
ROUND_SECONDS, CHEAP_ROUND, DEAR_ROUND, LARGEST_ROUND = 0.02, (4000, 800), (6000, 40), 16_000
EVALUATIONS_OF_H = 4  # A pooled trial is weighed about this many times.

# Whether a round pays is judged against a run of this length, and a perfect envelope's cost.
TYPICAL_DRAWS, PERFECT_TRIALS = 10_000, 1.3
REMOVABLE, REMOVABLE_IF_SCREENED = 0.4, 0.1  # The share of the waste that one round can remove.
SAFE_POOL, SAFE_TIME = (100, 5), 1.7  # Short of either, rounds go on whatever they cost.
SCREENING_POOL, SCREENING_TRIALS_PER_ESS = 100, 3.0  # With these, a surrogate will do the rest.

# A hard posterior's tails, and integers' rare configurations, are worse than a sample shows.
HARD_MARGIN, INTEGER_MARGIN, HARD_DRAW_FACTOR = 1.15, 1.4, 3
FIT_SHARE = 0.2  # The fit's evaluations, for each draw of a typical run.

# Where local moves would be dearer still, the loop goes on for so many rounds more, of so many
# trials at least, until this many in a row gain little. A draw may then take this many trials.
MORE_ROUNDS, PERSISTENT_ROUND, PERSISTENT_STALL, PERSISTENT_TRIALS = 10, 8000, 4, 120


class Learner:
    """A mixture that is being fitted to a posterior, and the trials that it learns from.

    Attributes
    ----------
    forecast : Forecast
        For the mixture as it stands.
    is_hard : bool
        Whether the posterior has shown itself to be far from Gaussian.
    turn, most_rounds : int
        The rounds so far, and in all.
    """

    _STALL = 2

    def __init__(
        self, findings: Findings, rng: Rng, families: tuple[Family, ...] = FAMILIES
    ) -> None:
        self.findings, self._rng, self._families = findings, rng, families
        self.posterior, self.mixture, self.pool = (
            findings.posterior,
            findings.mixture,
            findings.pool,
        )
        self.turn, self.is_hard, self._has_drawn = 0, False, False
        self.most_rounds = int(np.clip(SECONDS / self._arithmetic, *ROUNDS))
        self.forecast = self.forecast_for(self.mixture.density)
        self._history = [self.forecast]

    def learn(self) -> None:
        """Make rounds, at least one, until another would not repay its cost."""
        while True:
            announce("refining the envelope")
            self._round()
            self.turn += 1
            self._history.append(self.forecast)
            _log.debug("round %d: %s, pool size %.0f", self.turn, self.forecast, self.pool.size)
            if self.is_spent or not self._wants_another():
                return

    @property
    def is_spent(self) -> bool:
        """Whether no round is left."""
        return self.turn >= self.most_rounds

    @property
    def is_hopeless(self) -> bool:
        """Whether the chain would be very slow, and the rounds have stopped helping."""
        return self._is_very_slow and self._is_stalled

    def trials_of(self, density: Density) -> Visits:
        """Return the trials that no fit has seen, as a sample of π weighed against a density."""
        rows, weights = self.pool.validation()
        log_ratios = (self.pool.logp - self.pool.log_density(density))[rows]
        return Visits(self.pool.x[rows], log_ratios, weights)

    def forecast_for(self, density: Density, log_c: float | None = None) -> Forecast:
        """Choose c for a density, or predict for a given one."""
        trials, pricing = self.trials_of(density), self.pricing(density)
        return choose_constant(trials, self.pool.log_evidence, pricing, log_c).resting_on(
            self.pool.size
        )

    def pricing(self, density: Density) -> Pricing:
        """Return the costs of a chain under a density."""
        posterior = self.posterior
        draw_seconds = DRAW_SECONDS * (HARD_DRAW_FACTOR if self.is_hard else 1)
        margin = INTEGER_MARGIN if posterior.has_integers else HARD_MARGIN if self.is_hard else 1.0
        return Pricing(
            posterior.cost + density.cost, draw_seconds + FIT_SHARE * posterior.cost, margin
        )

    def round_size(self, turn: int) -> int:
        """Return how many trials a round draws."""
        posterior, size = self.posterior, self.posterior.size
        if not turn:
            return first_round(posterior, self.mixture)
        needed = least_round(posterior, self.mixture) * (2 + turn // 2)
        seconds = posterior.cost + EVALUATIONS_OF_H * self.mixture.density.cost
        affordable = ROUND_SECONDS * (1 + turn) / seconds
        cheap = min(affordable, _linear(CHEAP_ROUND, size), LARGEST_ROUND)
        return int(max(min(needed, _linear(DEAR_ROUND, size)), cheap))

    def _round(self) -> None:
        self.is_hard = self._looks_hard(self._history)
        self.mixture = self._refitted(self.is_hard or self._is_worth_shaping, self.is_hard)
        self.forecast = self.forecast_for(self.mixture.density)
        self.is_hard = self._looks_hard([*self._history, self.forecast])
        self._size = self.round_size(self.turn + 1)
        # A good ellipsoid can be judged by old trials, but a flexible fit needs its own.
        self._has_drawn = self.is_hard or self._is_worth_trials
        if self._has_drawn:
            self.pool.add(self.mixture.density, self._size)
            self.forecast = self.forecast_for(self.mixture.density)

    def _wants_another(self) -> bool:
        # Local moves can take over within a mode, but not between modes.
        if self._is_very_slow and self.findings.report.modes > 1 and not self._is_lost:
            self.pool.add(self.mixture.density, self._size)
            return True
        if self._is_stalled or not self._has_drawn:
            return False
        return not self.is_hard or self._is_worth_trials

    def _refitted(self, is_shaped: bool, leans_to_shortfall: bool) -> DefensiveMixture:
        """Refit each mode's Student-t, let the families propose too if ``is_shaped``, and stack."""
        mixture, pool, size = self.mixture, self.pool, self.posterior.size
        points = min(FIRST_POINTS + MORE_POINTS * self.turn, MOST_POINTS)
        points = max(points, POINTS_PER_COORDINATE * size)
        x, weights = pool.training(points)
        modes = refit_modes(mixture.modes, x, weights)
        proposed = [*modes.components, *(t for patch in mixture.patches for t in patch.components)]
        if not self.turn:
            # Laplace's own normal has no sampling noise.
            proposed += [mode.widened(1, NORMAL_DF) for _, mode in mixture.students]
        if is_shaped and len(x) > BASE_POINTS + LEAST_PER_COORDINATE * size:
            most = int(np.clip(FIRST_PARTS + MORE_PARTS * self.turn, 1, MOST_ENTRIES / size**2 + 1))
            shortfall = self._shortfall(points) if leans_to_shortfall else None
            sample = WeightedSample(self.posterior, modes, x, weights, most, self.turn, shortfall)
            proposed += [density for family in self._families for density in family(sample)]
        return replace(mixture, core=restack(mixture.core, proposed, modes, pool), modes=modes)

    def _shortfall(self, points: int) -> tuple[Array, Array]:
        pool = self.pool
        excess = pool.logp - pool.log_density(self.mixture.density) - pool.log_evidence
        return pool.training(points, EMPHASIS * excess.clip(0, MOST_EMPHASISED))

    def _looks_hard(self, forecasts: list[Forecast]) -> bool:
        # The first forecast is Laplace's own. A dear model's second rests on few trials, and so
        # does its first patch.
        excused = 1 if self.posterior.cost > DEAR_SECONDS else 0
        is_uneven = any(f.trials_per_ess > NEARLY_GAUSSIAN for f in forecasts[1 + excused :])
        return not self.findings.is_gaussian or is_uneven or len(self.mixture.patches) > excused

    @property
    def _is_very_slow(self) -> bool:
        return self.forecast.autocorrelation_time > 2 * POOR_TIME

    @property
    def _is_lost(self) -> bool:
        """Whether round after round has missed most of the mass, where trajectories could go on."""
        recent = [forecast.unreached_mass for forecast in self._history[-LOST_ROUNDS:]]
        is_missing = len(recent) == LOST_ROUNDS and min(recent) > LOST_MASS
        return is_missing and wants_gradient(self.posterior)

    @property
    def _is_stalled(self) -> bool:
        """Whether the last few rounds gained little."""
        costs, last = [forecast.seconds for forecast in self._history], self._STALL
        return len(costs) > last and min(costs[-last:]) > PROGRESS * min(costs[:-last])

    @property
    def _arithmetic(self) -> float:
        """The seconds that the families take in a round."""
        size = self.posterior.size
        return SECONDS_PER_COORDINATE * size + SECONDS_PER_PAIR * size**2

    @property
    def _trial_seconds(self) -> float:
        return self.posterior.cost + self.mixture.density.cost

    @property
    def _waste(self) -> float:
        """The seconds that a typical run would save under a perfect envelope."""
        excess = self.forecast.trials * self.forecast.autocorrelation_time - PERFECT_TRIALS
        return TYPICAL_DRAWS * self._trial_seconds * excess

    @property
    def _is_worth_shaping(self) -> bool:
        return REMOVABLE * self._waste > self._arithmetic

    @property
    def _is_worth_trials(self) -> bool:
        """Whether another round of trials would repay its cost, or is needed to be safe."""
        size, pool, forecast = self.posterior.size, self.pool, self.forecast
        if pool.size < _linear(SAFE_POOL, size) or forecast.autocorrelation_time > SAFE_TIME:
            return True
        removable = REMOVABLE
        if forecast.trials_per_ess <= NEARLY_GAUSSIAN:
            # Once the family fits, more trials remove only the noise in its parameters.
            removable = min(removable, 3 * size * (size + 8) / pool.size)
        is_enough = pool.size > SCREENING_POOL * size
        is_enough &= forecast.trials_per_ess < SCREENING_TRIALS_PER_ESS
        if is_enough and is_screenable(self.posterior):
            removable = min(removable, REMOVABLE_IF_SCREENED)
        return self._is_worth_shaping and removable * self._waste > self._size * self._trial_seconds


class PersistentLearner(Learner):
    """The loop, resumed with more patience, as no gradient would make local moves cheap."""

    _STALL = PERSISTENT_STALL

    def __init__(self, findings: Findings, rng: Rng) -> None:
        super().__init__(findings, rng)
        self.turn = ROUNDS[0]
        self.most_rounds = self.turn + min(self.most_rounds, MORE_ROUNDS)

    def pricing(self, density: Density) -> Pricing:
        """Return the costs, with room for a higher c."""
        pricing = super().pricing(density)
        return replace(pricing, most_trials=max(PERSISTENT_TRIALS, pricing.trial_limit))

    def round_size(self, turn: int) -> int:
        """Return how many trials a round draws."""
        return max(super().round_size(turn), PERSISTENT_ROUND)

    def _wants_another(self) -> bool:
        return self._is_very_slow and not self._is_stalled


class NoisyLearner(Learner):
    """The loop where log π is the log of an unbiased estimate (Andrieu and Roberts, 2009).

    The weights stay unbiased, so the families need no change. But noise keeps them uneven however
    good h is, so a refit is kept only if new trials favour it, and rounds end when they stop
    gaining.

    Parameters
    ----------
    trials : int
        In each round.
    least_pool : float
        The effective trials that the first round must reach; later ones need fewer.
    caution : float
        The odds at which the old core stays in the new.
    """

    def __init__(
        self, findings: Findings, rng: Rng, trials: int, least_pool: float = 0, caution: float = 0
    ) -> None:
        super().__init__(findings, rng)
        self._size, self._least_pool, self._caution = trials, least_pool, caution
        self._has_gained = True

    @property
    def is_hopeless(self) -> bool:
        """Never: long stays may be the noise's doing."""
        return False

    @property
    def is_uneven(self) -> bool:
        """Whether the weights leave enough room for a round to gain."""
        return self.forecast.trials_per_ess > EVEN_TRIALS_PER_ESS

    def pricing(self, density: Density) -> Pricing:
        """Return the costs. Near-independence would take a third more calls than the looser aim."""
        return Pricing(self.posterior.cost, 0.0, is_cycled=True)

    def _round(self) -> None:
        old, new = self.mixture, self._refitted(True, leans_to_shortfall=bool(self._caution))
        new = new.joined_by(old.core, self._caution)
        self.pool.add(new.density, self._size)
        before, after = self.forecast_for(old.density), self.forecast_for(new.density)
        self._has_gained = after.trials_per_ess < PROGRESS * before.trials_per_ess
        is_better = after.trials_per_ess < before.trials_per_ess
        self.mixture, self.forecast = (new, after) if is_better else (old, before)

    def _wants_another(self) -> bool:
        is_small = self.pool.size < self._least_pool / (1 + (self.turn - 1) / 4)
        return is_small or (self._has_gained and self.is_uneven)


def _linear(terms: tuple[int, int], size: int) -> int:
    """Return a base, plus so many for each coordinate."""
    return terms[0] + terms[1] * size
