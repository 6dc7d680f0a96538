"""The audit of any kind of trial, by local moves on the true π.

Exact draws stay exact under any valid kernel. So if walkers that start from draws of π drift to
where W far exceeds c, the chain is missing mass there. They form a weighted ensemble (Huber and
Kim, 1996): those that climb in W are split and share their mass, so that a rare region is soon
crowded, and is still weighed without bias.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from pymc_rdim.budgets import Allowance
from pymc_rdim.densities.pool import Pool
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.moves import Move, Outcome, Walkers
from pymc_rdim.exact.proposals import Proposal
from pymc_rdim.exact.target.posterior import REPEATS, Posterior
from pymc_rdim.exact.tuner import Tuner
from pymc_rdim.learning.forecast import Visits
from pymc_rdim.numerics import Array, Rng, log_sum_exp, normalise, resample
from pymc_rdim.stages import announce

OUTLYING = np.log(5.0)  # A walker is an outlier where W exceeds c by this much.
SPLIT_RANGE = -3.0, np.log(300.0)  # Walkers are split in proportion to W / c, within these logs.
SWEEPS = 4  # Between splits.
MOST_REPEATED = 64  # Outliers whose random weights are drawn again.

# Walkers, and the least and most rounds that they get if batches are cheap.
LIGHT, THOROUGH = Allowance(0.0003, 32, 128), Allowance(0.001, 64, 400)
LIGHT_ROUNDS, THOROUGH_ROUNDS, HAMILTONIAN_ROUNDS = (2, 3), (4, 8), (2, 4)
MOST_ROUNDS = 16  # For walkers that are slow to forget their starts.
STARTS_PER_WALKER = 8  # The first split chooses among these.


@dataclass(frozen=True, eq=False)
class AuditPlan:
    """Where an audit's walkers start, and how they move.

    Attributes
    ----------
    walkers, log_mass
        A weighted sample of π.
    count : int
        The walkers after each split.
    rounds : tuple of int
        The least and the most. Between them, the audit ends once the walkers have travelled.
    is_cycled : bool
        Whether the chain will have this move too, so that no weight lasts unless it outlasts it.
    recorded : array or slice
        The coordinates that `Visits` keep.
    """

    walkers: Walkers
    log_mass: Array
    move: Move
    count: int
    rounds: tuple[int, int] = (2, 2)
    sweeps: int = SWEEPS
    is_cycled: bool = False
    recorded: Array | slice = field(default_factory=lambda: slice(None))


@dataclass(frozen=True, eq=False)
class Audit:
    """What the walkers found.

    Attributes
    ----------
    visits : Visits
        Where they were in the later rounds.
    lasting : Visits
        Where they ended, each with the lowest log W that it had in any round.
    outliers : array
        Every place where one was an outlier.
    """

    visits: Visits
    lasting: Visits
    outliers: Array
    walkers: Walkers


def audit(
    posterior: Posterior, proposal: Proposal, log_c: float, plan: AuditPlan, rng: Rng
) -> Audit:
    """Move walkers, and weigh them as trials. ``log_c`` need only be about right."""
    announce("confirming")

    def weighed(walkers: Walkers) -> Array:
        return np.nan_to_num(walkers.logp - proposal.weigh(rng, walkers.x), nan=np.inf)

    walkers, log_mass, (least, most) = plan.walkers, plan.log_mass, plan.rounds
    log_ratios = weighed(walkers) if len(log_mass) > plan.count else None
    origins, lowest = walkers.x, np.full(len(log_mass), np.inf)
    rounds: list[Visits] = []
    while len(rounds) < most:
        if log_ratios is not None:
            tilt = (log_ratios - log_c).clip(*SPLIT_RANGE)
            rows = resample(normalise(log_mass + tilt), plan.count, rng)
            walkers, origins, lowest = walkers.take(rows), origins[rows], lowest[rows]
            log_mass = -tilt[rows]
        walkers = plan.move.run(posterior, walkers, plan.sweeps, rng)
        log_ratios = weighed(walkers)
        lowest, visits = (
            np.minimum(lowest, log_ratios),
            Visits(walkers.x, log_ratios, normalise(log_mass)),
        )
        if not plan.is_cycled:
            visits = without_luck(posterior, proposal, visits, log_c, rng)
        rounds.append(visits._replace(x=visits.x[:, plan.recorded]))
        if len(rounds) >= least and plan.move.has_travelled(walkers.x - origins):
            break
    outliers = np.concatenate([seen.x[seen.log_ratios > log_c + OUTLYING] for seen in rounds])
    return Audit(
        visits=Visits.joined(rounds[len(rounds) // 2 :]),
        lasting=Visits(walkers.x[:, plan.recorded], lowest, normalise(log_mass)),
        outliers=np.unique(outliers, axis=0),
        walkers=walkers,
    )


def without_luck(
    posterior: Posterior, proposal: Proposal, visits: Visits, log_c: float, rng: Rng
) -> Visits:
    """Draw the outliers' weights again if they are random, as luck says nothing against h."""
    is_outlier = (visits.log_ratios > log_c + OUTLYING) & (visits.mass > 0)
    if not (posterior.is_noisy or proposal.steps) or not is_outlier.any():
        return visits
    mass = visits.mass * is_outlier
    rows, counts = np.unique(resample(mass, MOST_REPEATED, rng), return_counts=True)
    x = visits.x[rows]
    log_h = log_sum_exp(np.array([proposal.weigh(rng, x) for _ in range(REPEATS)]), axis=0)
    log_ratios = posterior.steady_log_density(x) - (log_h - np.log(REPEATS))
    again = Visits(x, np.fmax(log_ratios, -np.inf), counts * mass.sum() / MOST_REPEATED)
    return Visits.joined([Visits(*(column[~is_outlier] for column in visits)), again])


def plan_from_pool(
    posterior: Posterior, pool: Pool, shape: StudentT, is_thorough: bool, rng: Rng
) -> AuditPlan:
    """Plan an audit by the general local move, from a pool's draws."""
    count = (THOROUGH if is_thorough else LIGHT).at(posterior.cost)
    walkers = pool.draws(STARTS_PER_WALKER * count, rng, least=count)
    move = Explorer(posterior, walkers.x, shape.frame)
    least = posterior.affordable_batches(*(THOROUGH_ROUNDS if is_thorough else LIGHT_ROUNDS))
    most = least if posterior.is_costly else MOST_ROUNDS if is_thorough else 2 * least
    rounds = HAMILTONIAN_ROUNDS if move.is_hamiltonian else (least, most)
    return AuditPlan(walkers, np.zeros(len(walkers.x)), move, count, rounds)


class Explorer(Tuner):
    """A tuner whose population soon takes in the walkers, so that its steps suit where they go."""

    def __init__(
        self, posterior: Posterior, population: Array, frame: Ellipsoid, **options: float
    ) -> None:
        super().__init__(posterior, population, frame, **options)
        self._starts, self._swept = population, 0

    def sweep(self, posterior: Posterior, walkers: Walkers, rng: Rng) -> tuple[Walkers, Outcome]:
        """Move every walker."""
        if self._swept >= 2 * SWEEPS and self._swept % SWEEPS == 0:
            population = np.concatenate([self._starts[: len(walkers.x)], walkers.x])
            self.move = replace(self.move, population=population)
        self._swept += 1
        return super().sweep(posterior, walkers, rng)
