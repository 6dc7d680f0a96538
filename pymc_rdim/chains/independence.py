"""The rejection-driven chain under a frozen envelope."""

import numpy as np

from pymc_rdim.chains.trials import Candidates, Trials
from pymc_rdim.chains.walk import walk
from pymc_rdim.envelopes.envelope import Envelope
from pymc_rdim.fitting.problem import Problem
from pymc_rdim.kernels import rejection
from pymc_rdim.numerics import Array, Rng

Draws = dict[str, Array]


def burn_in(envelope: Envelope) -> int:
    """Return how many transitions it takes to forget a start drawn by the inner loop."""
    return int(min(np.ceil(12 * (envelope.report.autocorrelation_time - 1)) + 2, 200))


class IndependenceChain:
    """One chain. Until `restart` places it, its first candidate is accepted outright.

    Attributes
    ----------
    x, logp, log_weight
        The state, with its log π and log w.
    """

    def __init__(self, problem: Problem, envelope: Envelope, rng: Rng, least_batch: int) -> None:
        self._problem, self._envelope = problem, envelope
        trial_rng, self._rng = rng.spawn(2)
        self._trials = Trials(problem, envelope, trial_rng, least_batch)
        self.x, self.logp, self.log_weight = np.full(problem.size, np.nan), -np.inf, -np.inf

    def restart(self, x: Array) -> None:
        """Put the chain at a point."""
        space = self._problem.space
        x = space.wrapped(x, self._envelope.angle_centre)
        logp = float(self._problem.log_density(x[None])[0])
        if space.is_integer.any():
            # Given an integer, its place within its cell is uniform.
            x = x + space.is_integer * self._rng.uniform(-0.5, 0.5, len(x))
        self._move(x, logp)

    def _move(self, x: Array, logp: float) -> None:
        self.x, self.logp, self.log_weight = x, logp, -np.inf
        if logp > -np.inf:
            log_h = self._envelope.density.log_density(x[None])[0]
            self.log_weight = float(logp - log_h - self._envelope.log_c)

    def run(self, count: int, later: int = 0) -> Draws:
        """Make this many transitions, with ``later`` to follow; return ``x`` and the statistics."""
        candidates = self._trials.take(count, later)
        is_hybrid = self._envelope.walk_factor is not None
        draws = self._cycle(candidates) if is_hybrid else self._sweep(candidates)
        return draws | {
            "rdim_dominated": draws["rdim_log_weight"] <= 0,
            "rdim_candidate_log_weight": candidates.log_weight,
            "rdim_n_trials": candidates.n_trials,
            "rdim_n_nan": candidates.n_nan,
            "rdim_log_ratio_sum": candidates.log_ratio_sum,
        }

    def _sweep(self, candidates: Candidates) -> Draws:
        log_weights = np.r_[self.log_weight, candidates.log_weight]
        states = rejection.transitions(log_weights, candidates.log_uniform)
        before, after = states[:-1], states[1:]
        x = np.concatenate([self.x[None], candidates.x])[after]
        logp = np.r_[self.logp, candidates.logp][after]
        self.x, self.logp, self.log_weight = x[-1], logp[-1], log_weights[after[-1]]
        log_probability = rejection.log_acceptance(log_weights[before], candidates.log_weight)
        return {
            "x": x,
            "lp": logp,
            "rdim_log_weight": log_weights[after],
            "rdim_accepted": after != before,
            "rdim_acceptance_probability": np.exp(log_probability),
            "rdim_walk_acceptance": np.full(len(x), np.nan),
        }

    def _cycle(self, candidates: Candidates) -> Draws:
        assert self._envelope.walk_factor is not None
        steps = []
        for i in range(len(candidates.x)):
            steps.append(self._sweep(Candidates(*(column[i : i + 1] for column in candidates))))
            x, logp, share = walk(
                self._problem, self.x, self.logp, self._envelope.walk_factor, self._rng
            )
            if share:
                self._move(x, logp)
            steps[-1] |= {
                "x": x[None],
                "lp": np.array([logp]),
                "rdim_log_weight": np.array([self.log_weight]),
                "rdim_walk_acceptance": np.array([share]),
            }
        return {name: np.concatenate([step[name] for step in steps]) for name in steps[0]}
