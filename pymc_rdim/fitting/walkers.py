"""Batched local moves, which take their shape from a population and not from an envelope."""

from collections.abc import Callable

import numpy as np

from pymc_rdim.fitting.problem import Problem
from pymc_rdim.fitting.students import fit_mixture
from pymc_rdim.kernels import involutive
from pymc_rdim.numerics import Array, Rng, effective_size, resample


class Walkers:
    """A population that moves by Metropolis steps.

    Attributes
    ----------
    x, logp : array
        Positions and their log densities under π.
    """

    def __init__(self, problem: Problem, x: Array, logp: Array, rng: Rng) -> None:
        self.problem, self.x, self.logp, self.rng = problem, x, logp, rng
        self._score: Callable[[Array, Array], Array] | None = None
        self._scores = logp
        self._stride = 1.7 / np.sqrt(problem.size)

    def keep(self, rows: Array) -> None:
        """Replace the population by these rows of it."""
        self.x, self.logp, self._score = self.x[rows], self.logp[rows], None

    def propose(self, new: Array, score: Callable[[Array, Array], Array]) -> Array:
        """Offer each walker a position; ``score`` maps positions and logps to log targets."""
        new = self.problem.space.rounded(new)
        logp = self.problem.log_density(new)
        log_uniform = -self.rng.standard_exponential(len(new))
        if score is not self._score:
            self._score, self._scores = score, score(self.x, self.logp)
        old_score, new_score = self._scores, score(new, logp)
        accepted, _ = involutive.transition(old_score, new_score, 0.0, log_uniform)
        self.x = np.where(accepted[:, None], new, self.x)
        self.logp = np.where(accepted, logp, self.logp)
        self._scores = np.where(accepted, new_score, old_score)
        return accepted

    def advance(self, weights: Array, score: Callable[[Array, Array], Array], sweeps: int) -> None:
        """Resample by these weights, then spread the copies out under the new target."""
        count, size = self.x.shape
        old, kept = self.x, weights > 1e-3 / count
        self.keep(resample(weights, count, self.rng))
        distinct = effective_size(weights)
        if distinct > 3 * size + 10:
            bridge = fit_mixture(old[kept], weights[kept], most=4, sweeps=1)
            for _ in range(2):
                self.propose(
                    bridge.sample(self.rng, count), lambda x, h: score(x, h) - bridge.log_density(x)
                )
        guides = old if distinct < 10 else self.x
        for _ in range(sweeps * (2 if distinct < 10 else 1)):
            self.step(score, guides)

    def step(self, score: Callable[[Array, Array], Array], guides: Array) -> None:
        """Move along differences between ``guides``, or along one coordinate."""
        rng, (count, size) = self.rng, self.x.shape
        first, *others = guides[rng.integers(len(guides), size=(4, count))]
        differences = np.array(others) - first
        spread = np.median(np.abs(differences[0, :100]), axis=0) + 1e-300
        # The nearest of a few partners is usually in the same mode.
        nearest = np.abs(differences / spread).sum(axis=2).argmin(axis=0)
        strides = self._stride * np.exp(rng.uniform(-1.5, 1, (count, 1)))
        moves = differences[nearest, np.arange(count)] * strides * rng.choice([-1, 1], (count, 1))
        discrete = self.problem.space.is_integer
        single = np.flatnonzero(rng.random(count) < (0.5 if discrete.any() else 0.15))
        column = rng.integers(size, size=len(single))
        scale = np.where(discrete, np.maximum(spread, 1.0), spread)[column]
        leap = discrete[column] & (rng.random(len(single)) < 0.2)
        scale = np.where(leap, self.problem.reference.scale[column], scale)
        shrink = np.where(discrete[column], 1.0, np.exp(rng.uniform(-3, 1, len(single))))
        moves[single] = 0
        moves[single, column] = scale * shrink * rng.standard_normal(len(single))
        accepted = self.propose(involutive.random_walk(self.x, moves)[0], score)
        rate = np.delete(accepted, single).sum() / max(count - len(single), 1)
        self._stride = float(np.clip(self._stride * np.exp(2 * (rate - 0.25)), 1e-4, 2))
