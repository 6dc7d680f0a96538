"""Growing an envelope by rounds of importance sampling, until it is good and passes its audit."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from pymc_rdim.envelopes.density import Density, Mixture
from pymc_rdim.envelopes.student import StudentT
from pymc_rdim.fitting import families
from pymc_rdim.fitting.audit import anneal, cover, find_suspects
from pymc_rdim.fitting.constant import HEAVY_MASS, Plan, choose_constant
from pymc_rdim.fitting.pool import Pool
from pymc_rdim.fitting.problem import Problem
from pymc_rdim.fitting.screen import fit_screen, is_screenable, normalised
from pymc_rdim.fitting.students import fit_mixture
from pymc_rdim.numerics import Rng

_log = logging.getLogger(__name__)

MAX_ROUNDS = 14
NEARLY_GAUSSIAN = 2.0  # The largest mismatch at which a light audit is enough.
GUARD_SHARE = 0.02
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
    unseen_mass : float
        Mass that is known to lie where no trial goes.
    """

    problem: Problem
    core: Mixture
    bulks: Mixture
    rng: Rng
    is_hard: bool = False
    modes: int = 1
    search_complete: bool = True
    unseen_mass: float = 0.0

    def __post_init__(self) -> None:
        self.pool = Pool(self.problem, self.rng)
        self.density = families.defended(self.core, self.bulks)
        self._covers: list[Density] = []
        self._guards: list[Mixture] = []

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
        return self.pool.add(density, count)

    def adopt(self, density: Density) -> None:
        """Make a density that was fitted elsewhere half of the core, and draw a round."""
        self.core = Mixture.of([(1.0, density), (1.0, self.core)])
        self._assemble()
        self.draw(self.density, self.round_size(1))

    def screen(self, plan: Plan) -> tuple[Density, Plan, float]:
        """Return the density, screened if that saves calls, its plan and normaliser's error."""
        if is_screenable(self.problem) and plan.trials * plan.autocorrelation_time > 1.45:
            # Only the held-out trials are left to judge a surrogate.
            self.pool.fresh[:] = False
            screened = fit_screen(self.density, self.bulks, self.bulk, self.pool, self.rng)
            if screened is not None:
                better = self.plan(screened)
                _log.debug("screened: %s", better)
                if better.seconds < plan.seconds and better.unreached_mass < TOLERATED_MASS:
                    screened, error = normalised(screened, self.rng)
                    return screened, better, error
        return self.density, plan, 0.0

    def plan(self, density: Density | None = None) -> Plan:
        """Choose c for a density, by default the present one, from trials it was not fitted to."""
        density = density or self.density
        rows, weights = self.pool.judges()
        log_ratios = (self.pool.logp - self.pool.log_density(density))[rows]
        fixed = DRAW_SECONDS * (3 if self.is_hard else 1) + 0.2 * self.problem.cost
        seconds = self.problem.cost + density.cost
        # Integers have rare configurations, which no sample of this size shows.
        margin = 1.4 if self.problem.space.is_integer.any() else 1.15 if self.is_hard else 1.0
        return choose_constant(
            log_ratios, weights, self.pool.log_evidence, seconds, fixed, margin=margin
        )

    def run(self) -> Plan:
        """Refine until more rounds would not pay and the audit finds nothing; needs one round."""
        best, idle, largest = np.inf, 0, 0.0
        for turn in range(MAX_ROUNDS):
            self.problem.announce("refining the envelope")
            plan = self.plan()
            _log.debug("round %d: %s, pool size %.0f", turn, plan, self.pool.size)
            idle = 0 if plan.seconds < 0.85 * best else idle + 1
            best = min(best, plan.seconds)
            largest = max(largest, self.pool.size)
            if idle >= 3 and largest < 30 + self.problem.size:
                break
            self.is_hard |= turn > self.problem.is_costly and plan.mismatch > NEARLY_GAUSSIAN
            # Trials from a good envelope can judge a refit without new ones.
            is_refitted = not self.is_hard and plan.mismatch < NEARLY_GAUSSIAN
            if is_refitted:
                self.refit(turn, flexible=self._is_worth_shaping(plan))
                plan = self.plan()
            if (idle >= 2 or not self._is_worth_more(plan, turn)) and (
                is_refitted or (turn > 0 and self.is_hard)
            ):
                audited = self._audit(plan)
                if self.is_hard and not self.problem.is_costly and self._is_sound(audited, plan):
                    # The walkers crowd into one weak place, which is now covered: find the next.
                    audited = self._audit(audited, wide=True)
                is_lumpy = (
                    audited.heavy_mass > HEAVY_MASS and not self.problem.is_costly and turn < 6
                )
                if self._is_sound(audited, plan) and not is_lumpy:
                    return self._final(audited)
                if self.problem.is_costly and audited.unreached_mass < 5 * TOLERATED_MASS:
                    self.refit(turn, flexible=False)
                    return self.plan()
                self.is_hard, is_refitted, best = True, False, np.inf
            if not is_refitted:
                self.refit(turn, flexible=self.is_hard or self._is_worth_shaping(plan))
            self.draw(self.density, self.round_size(turn + 1))
        return self._final(self._audit(self.plan()))

    def _final(self, audited: Plan) -> Plan:
        # A cover reaches the mass that it found by construction, so the audit's own figure stands.
        return replace(self.plan(), unreached_mass=max(audited.unreached_mass, self.unseen_mass))

    @staticmethod
    def _is_sound(audited: Plan, before: Plan) -> bool:
        # A higher c would hide new mass from the first test, though more may lie beyond it.
        return audited.unreached_mass < TOLERATED_MASS and audited.mismatch < 1.15 * before.mismatch

    def _waste(self, plan: Plan) -> float:
        """Return the seconds that a typical run would save under a perfect envelope."""
        seconds = self.problem.cost + self.density.cost
        return TYPICAL_DRAWS * seconds * (plan.trials * plan.autocorrelation_time - 1.3)

    def _is_worth_shaping(self, plan: Plan) -> bool:
        """Say whether the flexible families would repay their arithmetic."""
        return 0.4 * self._waste(plan) > 0.02 * self.problem.size + 0.001 * self.problem.size**2

    def _is_worth_more(self, plan: Plan, turn: int) -> bool:
        """Say whether another round of trials would repay its cost, or is needed to be safe."""
        size = self.problem.size
        if self.pool.size < 100 + 5 * size or plan.autocorrelation_time > 1.7:
            return True
        # Once the family fits, more trials remove only the noise in its parameters.
        noise = 3 * size * (size + 8) / self.pool.size
        removable = 0.4 if plan.mismatch > NEARLY_GAUSSIAN else min(0.4, noise)
        if is_screenable(self.problem) and self.pool.size > 100 * size and plan.mismatch < 3:
            removable = min(removable, 0.1)
        price = self.round_size(turn + 1) * (self.problem.cost + self.density.cost)
        return self._is_worth_shaping(plan) and removable * self._waste(plan) > price

    def refit(self, turn: int, flexible: bool) -> None:
        """Fit to the pool: the bulks alone, or also the ``flexible`` families."""
        problem, pool = self.problem, self.pool
        most_rows = max(min(2500 + 1500 * turn, 7000), 60 * problem.size)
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
                excess = pool.logp - pool.log_density(self.density) - pool.log_evidence
                x, weights = pool.training(most_rows, 0.5 * excess.clip(0, 6))
            candidates += families.mixture_components(x, weights, self.bulks, most)
        rows, weights = pool.judges()
        if pool.size < 50:
            # Too few trials carry weight to judge by, so move on with what is new.
            fresh = candidates[len(self.core.components) :]
            self.core = Mixture.of([(0.3, self.core), *((0.7 / len(fresh), c) for c in fresh)])
        else:
            stacked = families.stack(candidates, pool.x[rows], pool.logp[rows], weights, 64)
            # A light mode must not vanish because few judges fell in it.
            several = len(self.bulks.components) > 1
            self.core = Mixture.of([(1.0, stacked), (0.02 * several, self.bulks)])
        self._covers = []
        self._assemble()

    def _assemble(self) -> None:
        # A region where suspects were seen keeps its cover, however little mass it seemed to hold.
        guards = [(GUARD_SHARE, guard) for guard in self._guards[-3:]]
        self.density = Mixture.of([(1.0, families.defended(self.core, self.bulks)), *guards])

    def _audit(self, plan: Plan, wide: bool = False) -> Plan:
        """Weigh any suspect region, and cover it; return the plan for the envelope as it was."""
        problem, pool = self.problem, self.pool
        if wide:
            self.draw(
                self.density, int(min(0.12 / (problem.cost + 2 * self.density.cost), 40_000)) + 100
            )
        # Walkers look for weights that are high for any c, not only for a generous one.
        level = min(plan.log_c, pool.log_evidence + np.log(4 * plan.mismatch))
        found = [find_suspects(problem, self.density, level, pool, self.is_hard, self.rng)]
        if self.is_hard and not wide:
            found += [anneal(problem, self.density, level, pool, way, self.rng) for way in (1, -1)]
        _log.debug("audit: %s suspects", [len(suspects) for suspects in found])
        covers = [(1.0, cover(suspects, self.bulk)) for suspects in found if len(suspects)]
        if not covers:
            return self.plan() if wide else plan
        self.explore(Mixture.of(covers))
        audited = self.plan()
        self._assemble()
        return audited

    def explore(self, covering: Mixture) -> None:
        """Weigh a region that the envelope neglects, and offer its cover to the next refit."""
        self._covers += covering.components
        self._guards.append(covering)
        self.draw(covering, self.round_size(2 * self.is_hard) // 2)
