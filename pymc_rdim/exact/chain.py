"""The rejection-driven chain under a frozen envelope."""

import numpy as np

from pymc_rdim.exact.kernels import rejection
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.paths import weigh
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.exact.trials import Candidates, Trials
from pymc_rdim.fit.envelope import Envelope
from pymc_rdim.fit.forecast import UNREACHED
from pymc_rdim.numerics import Array, Rng

Draws = dict[str, Array]


def burn_in(envelope: Envelope) -> int:
    """Return how many transitions it takes to forget a start drawn by the inner loop."""
    excess = 0 if envelope.is_hybrid else envelope.report.autocorrelation_time - 1
    return int(min(np.ceil(12 * excess) + 2, 200))


def dequantised(problem: Problem, envelope: Envelope, x: Array, rng: Rng) -> Array:
    """Return a point as a state. Given an integer, its place within its cell is uniform."""
    x, is_integer = problem.space.wrapped(x, envelope.angle_centre), problem.space.is_integer
    return x + is_integer * rng.uniform(-0.5, 0.5, len(x)) if is_integer.any() else x


def statistics(
    states: Walkers,
    log_weight: Array,
    candidates: Candidates,
    accepted: Array,
    log_probability: Array,
    path_length: int,
) -> Draws:
    """Return what is recorded of some transitions."""
    return {
        "x": states.x,
        "lp": states.logp,
        "rdim_log_weight": log_weight,
        "rdim_dominated": log_weight <= 0,
        "rdim_accepted": accepted,
        "rdim_acceptance_probability": np.exp(log_probability),
        "rdim_candidate_log_weight": candidates.log_weight,
        "rdim_n_trials": candidates.n_trials,
        "rdim_n_nan": candidates.n_nan,
        "rdim_log_ratio_sum": candidates.log_ratio_sum,
        "rdim_path_length": np.full(len(accepted), path_length),
        "rdim_walk_acceptance": np.full(len(accepted), np.nan),
        "rdim_walker": np.zeros(len(accepted), int),
        "rdim_diverging": np.zeros(len(accepted), bool),
    }


class IndependenceChain:
    """One chain. Until `restart` places it, its first candidate is accepted outright."""

    def __init__(self, problem: Problem, envelope: Envelope, rng: Rng, least_batch: int) -> None:
        self._problem, self._envelope = problem, envelope
        trial_rng, self._rng = rng.spawn(2)
        self._trials = Trials(problem, envelope, trial_rng, least_batch)
        self._state = Walkers(np.full((1, problem.size), np.nan), np.full(1, -np.inf))
        self._log_weight = -np.inf

    def restart(self, x: Array) -> None:
        """Put the chain at a point."""
        problem, envelope = self._problem, self._envelope
        x = dequantised(problem, envelope, x, self._rng)[None]
        self._state, self._log_weight = Walkers(x, problem.log_density(x)), -np.inf
        if self._state.logp[0] > -np.inf:
            (log_h,) = weigh(problem, envelope.density, envelope.path, x, self._rng)
            self._log_weight = float(np.fmin(self._state.logp[0] - log_h - envelope.log_c, np.inf))

    def forget_start(self, unless_dominated: bool) -> None:
        """Accept the next candidate outright, as a start far in a tail would hold the chain."""
        if not unless_dominated or self._log_weight > np.log(UNREACHED):
            self._log_weight = -np.inf

    def run(self, count: int, later: int = 0) -> Draws:
        """Make this many transitions, with ``later`` to follow; return ``x`` and the statistics."""
        new = self._trials.take(count, later)
        log_weights = np.r_[self._log_weight, new.log_weight]
        states = rejection.transitions(log_weights, new.log_uniform)
        before, after = states[:-1], states[1:]
        held = Walkers(np.vstack([self._state.x, new.x]), np.r_[self._state.logp, new.logp])
        self._state, self._log_weight = held.take(after[-1:]), log_weights[after[-1]]
        log_probability = rejection.log_acceptance(log_weights[before], new.log_weight)
        accepted, length = after != before, self._envelope.path.steps
        return statistics(
            held.take(after), log_weights[after], new, accepted, log_probability, length
        )
