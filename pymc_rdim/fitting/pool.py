"""The fit's trials, pooled into one importance sample."""

import numpy as np

from pymc_rdim.envelopes.density import Density
from pymc_rdim.fitting.problem import Problem
from pymc_rdim.numerics import Array, Rng, effective_size, flattened, log_sum_exp, normalise

WINDOW = 6


class Pool:
    """Trials from the latest proposals, weighted against the mixture of them all.

    That weight (Cornuet and others, 2012) stays moderate for a point that any proposal covers.

    Attributes
    ----------
    x, height, log_weights : array
        The trials with positive density.
    held_out : array of bool
        Trials that no density is fitted to, so that they can judge between densities.
    fresh : array of bool
        Trials that came after the last fit.
    """

    def __init__(self, problem: Problem, rng: Rng) -> None:
        self._problem, self._rng = problem, rng
        self._proposals: list[tuple[Density, int]] = []
        self._log_proposals, self._round = np.empty((0, 0)), np.empty(0, int)
        self.x, self.height = np.empty((0, problem.size)), np.empty(0)
        self.held_out, self.fresh = np.empty(0, bool), np.empty(0, bool)

    def add(self, density: Density, count: int) -> float:
        """Draw and evaluate trials; return their effective sample size per trial."""
        x = self._problem.space.rounded(density.sample(self._rng, count))
        height = self._problem.log_density(x)
        own = density.log_density(x)
        alive = np.isfinite(height - own)
        x, height, own = x[alive], height[alive], own[alive]
        if not len(x):
            return 0.0
        kept = np.ones(len(self.x), bool)
        if len(self._proposals) == WINDOW:
            kept = self._round > self._round.min()
            self._proposals, self._log_proposals = (
                self._proposals[1:],
                self._log_proposals[1:, kept],
            )
        earlier = np.array([q.log_density(x) for q, _ in self._proposals]).reshape(-1, len(x))
        on_old = density.log_density(self.x[kept]) if kept.any() else np.empty(0)
        self._log_proposals = np.block([[self._log_proposals, earlier], [on_old, own]])
        self._proposals.append((density, count))
        self._round = np.r_[self._round[kept], np.full(len(x), self._round.max(initial=0) + 1)]
        self.x, self.height = np.concatenate([self.x[kept], x]), np.r_[self.height[kept], height]
        self.held_out = np.r_[self.held_out[kept], np.arange(len(x)) % 3 == 0]
        self.fresh = np.r_[self.fresh[kept], np.ones(len(x), bool)]
        counts = np.array([[count] for _, count in self._proposals])
        self.log_weights = self.height - log_sum_exp(self._log_proposals + np.log(counts), axis=0)
        return effective_size(normalise(height - own)) / count

    @property
    def log_evidence(self) -> float:
        """The estimate of log ∫π."""
        return float(log_sum_exp(self.log_weights))

    @property
    def size(self) -> float:
        """The effective sample size."""
        return effective_size(normalise(self.log_weights))

    def judges(self) -> tuple[Array, Array]:
        """Return the rows that no fit has seen, and their normalised weights."""
        rows = np.flatnonzero(self.held_out | self.fresh)
        # Each round must count in full, though only a third of an older one is here.
        return rows, normalise(self.log_weights[rows] + np.log(3) * ~self.fresh[rows])

    def training(self, most: int, emphasis: Array | float = 0.0) -> tuple[Array, Array]:
        """Return about this many points to fit to, with weights flattened if few carry them."""
        self.fresh[:] = False
        rows = np.flatnonzero(~self.held_out) if len(self.x) > 3 else np.arange(len(self.x))
        least = min(30 + 8 * self._problem.size, len(rows) / 4)
        weights, _ = flattened((self.log_weights + emphasis)[rows], least)
        # The square root keeps more of the tails than resampling would.
        chance = np.minimum(1, most * np.sqrt(weights) / np.sqrt(weights).sum())
        chance = np.ones(len(rows)) * (weights > 1e-9 / len(rows)) if len(rows) <= most else chance
        kept = self._rng.random(len(rows)) < chance
        weights = weights[kept] / chance[kept]
        return self.x[rows[kept]], weights / weights.sum()
