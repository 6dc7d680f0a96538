"""Growing an envelope by rounds of importance sampling, until it is good and passes its audit."""

import logging
from dataclasses import dataclass

import numpy as np

from pymc_rdim.envelopes.density import Density, Mixture
from pymc_rdim.envelopes.student import StudentT
from pymc_rdim.fitting import families
from pymc_rdim.fitting.audit import cover, find_suspects
from pymc_rdim.fitting.constant import Plan, choose_constant
from pymc_rdim.fitting.pool import Pool
from pymc_rdim.fitting.problem import Problem
from pymc_rdim.fitting.students import fit_mixture
from pymc_rdim.numerics import Array, Rng

_log = logging.getLogger(__name__)

MAX_ROUNDS = 12
TOLERATED_MASS = 3e-4  # The audit passes when no more posterior mass than this is unreached.
TYPICAL_DRAWS = 10_000  # Effort in the fit is weighed against a run of this length.
DRAW_SECONDS = 1e-4  # What a draw costs apart from its trials, with PyMC's set-up shared out.


@dataclass
class Refinement:
    """An envelope under construction.

    Attributes
    ----------
    core : Mixture
        The envelope without its defensive tails.
    bulks : Mixture
        One Student-t for each mode.
    is_hard : bool
        Whether the posterior has shown itself to be far from Gaussian.
    """

    problem: Problem
    core: Mixture
    bulks: Mixture
    rng: Rng
    is_hard: bool = False
    modes: int = 1
    search_complete: bool = True

    def __post_init__(self) -> None:
        self.pool = Pool(self.problem, self.rng)
        self.density = families.defended(self.core, self.bulks)
        self._covers: list[Density] = []
        self._spent = 0.0

    @property
    def bulk(self) -> StudentT:
        """The heaviest mode's Student-t."""
        bulk = self.bulks.components[int(np.argmax(self.bulks.weights))]
        assert isinstance(bulk, StudentT)
        return bulk

    def round_size(self, turn: int) -> int:
        """Return how many trials a round draws."""
        size, modes = self.problem.size, min(len(self.bulks.components), 8)
        least = 300 + 40 * size + 150 * modes
        if not self.is_hard and turn == 0:
            return self.problem.affordable(0.004, least, 2000 + least)
        least = min(least * (2 + turn // 2), 6000 + 40 * size)
        seconds = self.problem.cost + 4 * self.density.cost
        return int(max(least, min(0.02 * (1 + turn) / seconds, 4000 + 800 * size, 16_000)))

    def draw(self, density: Density, count: int) -> float:
        """Add trials to the pool; return their effective sample size per trial."""
        self._spent += count * (self.problem.cost + 4 * density.cost)
        return self.pool.add(density, count)

    def plan(self) -> Plan:
        """Choose c for the present density, from trials that it was not fitted to."""
        rows, weights = self.pool.judges()
        log_ratios = (self.pool.height - self.pool.log_density(self.density))[rows]
        fixed = DRAW_SECONDS * (3 if self.is_hard else 1) + self._spent / TYPICAL_DRAWS
        seconds = self.problem.cost + self.density.cost
        return choose_constant(log_ratios, weights, self.pool.log_evidence, seconds, fixed)

    def run(self) -> Plan:
        """Refine until more rounds would not pay and the audit finds nothing; needs one round."""
        best, idle = np.inf, 0
        for turn in range(MAX_ROUNDS):
            self.problem.announce("refining the envelope")
            before = self.plan()
            _log.debug("round %d: %s, pool size %.0f", turn, before, self.pool.size)
            idle = 0 if before.seconds < 0.85 * best else idle + 1
            best = min(best, before.seconds)
            settled = not self._is_worth_more(before, turn) or idle >= 2
            if idle >= 3 and self.pool.size < 30:
                break
            if not self.is_hard and before.trials * before.autocorrelation_time < 4:
                # The trials at hand are good enough to judge a refit without new ones.
                self.refit(turn, flexible=not settled)
                before = self.plan()
                settled = settled or not self._is_worth_more(before, turn)
                if not settled:
                    self.draw(self.density, self.round_size(turn + 1))
                    continue
            if settled and (turn >= 1 or not self.is_hard):
                plan = self._audit(before)
                if plan.unreached_mass < TOLERATED_MASS and plan.seconds < 2 * before.seconds:
                    return plan
                self.is_hard = True
            self.refit(turn, flexible=self.is_hard or not settled)
            self.draw(self.density, self.round_size(turn + 1))
        return self._audit(self.plan())

    def _is_worth_more(self, plan: Plan, turn: int) -> bool:
        if self.pool.size < 100 + 5 * self.problem.size:
            return True
        seconds = self.problem.cost + self.density.cost
        waste = TYPICAL_DRAWS * seconds * (plan.trials * plan.autocorrelation_time - 1.4)
        arithmetic = 0.02 * self.problem.size + 0.001 * self.problem.size**2
        price = self.round_size(turn + 1) * seconds + arithmetic
        return 0.4 * waste > price or plan.autocorrelation_time > 1.6

    def refit(self, turn: int, flexible: bool) -> None:
        """Fit to the pool: the bulks alone, or also the ``flexible`` families."""
        problem, pool = self.problem, self.pool
        most_rows = max(min(2500 + 1000 * turn, 6000), 60 * problem.size)
        x, weights = pool.training(most_rows)
        earlier = self.bulks
        self.bulks = families.refit_bulks(earlier, x, weights)
        candidates = [*self.core.components, *self.bulks.components, *self._covers]
        if turn == 0:
            candidates += [
                t.widened(1, 1000.0) for t in earlier.components if isinstance(t, StudentT)
            ]
        if flexible and len(x) > 4 * problem.size + 20:
            most = int(np.clip(8 + 6 * turn, 1, 3e4 / problem.size**2 + 1))
            if problem.size <= families.MAX_TRANSPORT_SIZE:
                split = self.is_hard and turn % 4 == 3
                cells = fit_mixture(x, weights, 3) if split else self.bulks
                candidates += families.transports(problem, cells, x, weights, turn)
            if self.is_hard:
                # Components go where the present envelope falls short.
                excess = pool.height - pool.log_density(self.density) - pool.log_evidence
                x, weights = pool.training(most_rows, 0.5 * excess.clip(0, 6))
            candidates += families.mixture_components(x, weights, self.bulks, most)
        rows, weights = pool.judges()
        if pool.size < 50:
            # Too few trials carry weight to judge by, so move on with what is new.
            fresh = candidates[len(self.core.components) :]
            self.core = Mixture.of([(0.3, self.core), *((0.7 / len(fresh), c) for c in fresh)])
        else:
            stacked = families.stack(candidates, pool.x[rows], pool.height[rows], weights, 64)
            # A light mode must not vanish because few judges fell in it.
            several = len(self.bulks.components) > 1
            self.core = Mixture.of([(1.0, stacked), (0.02 * several, self.bulks)])
        self._covers = []
        self.density = families.defended(self.core, self.bulks)

    def _audit(self, plan: Plan) -> Plan:
        """Return the plan as it stands once any suspect region has been weighed."""
        thorough = self.is_hard or plan.trials * plan.autocorrelation_time > 8 * (
            1 + self._is_cheap
        )
        suspects: Array = find_suspects(
            self.problem, self.density, plan.log_c, self.pool, thorough, self.rng
        )
        _log.debug("audit: %d suspects", len(suspects))
        if not len(suspects):
            return plan
        self.explore(cover(suspects, self.bulk))
        return self.plan()

    def explore(self, covering: Mixture) -> None:
        """Weigh a region that the envelope neglects, and offer its cover to the next refit."""
        self._covers += covering.components
        self.draw(covering, self.round_size(0) // 2)

    @property
    def _is_cheap(self) -> bool:
        return not self.problem.is_costly
