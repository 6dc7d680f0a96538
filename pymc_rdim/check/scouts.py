"""Scouts: short, independent chains from dispersed starts, each with a step size of its own.

A scout stops when it reaches the draws, or could not rise to their height in the time that is left.
One that stays elsewhere, and high enough to stand for mass, is a *lead*. Scouts only explore, so
their kernels need not be exact.
"""

import numpy as np

from pymc_rdim.budgets import Allowance
from pymc_rdim.check.territory import Territory
from pymc_rdim.exact.kernels import hamiltonian
from pymc_rdim.exact.moves import DIVERGENT, LocalMove, Walkers, first_stride
from pymc_rdim.numerics import Array, Rng

ROUNDS = 16
TRAJECTORIES, LEAPFROG_STEPS = 2, 8  # In a round, with a gradient.
# Without one, a round has so many steps, each the best of as many tries as are affordable.
STEPS, COSTLY_STEPS, TRIES = 3, 6, Allowance(2e-5, 1, 8)
INTEGER_SWEEPS = 2
HELD_ROUNDS = 10  # A start that has only other integers keeps them, until the reals have followed.
FIRST_STEP_SIZE = 0.5  # Of a trajectory, over the fourth root of the size.
FIRST_SHARE = 0.1  # Of the way to the draws, for a random step.
# A step size is multiplied by one of these, after a move, a refusal and a divergence.
GROWTH, SHRINKAGE, COLLAPSE = 1.4, 0.5, 0.1
OWN_COORDINATES = 0.75  # The share of random steps that keep to those that the start changed.
PACE_MEMORY = 0.6  # A scout's pace is its best recent gain, which fades by this factor each round.


class Scouts:
    """The ``walkers`` that are still out, and those that have ``arrived`` among the draws.

    Parameters
    ----------
    changed : array of bool
        The coordinates in which each start differs from a draw.
    hints : int
        So many of the first starts never give up.
    """

    def __init__(self, territory: Territory, starts: Walkers, changed: Array, hints: int) -> None:
        self._territory, self._posterior = territory, territory.posterior
        self._is_real = ~self._posterior.space.is_integer
        self.walkers, self._changed = starts, changed & self._is_real
        self._step_size = FIRST_SHARE * territory.distance(starts.x) + 1
        if territory.slope is not None:
            self._step_size = np.full(len(starts.x), FIRST_STEP_SIZE * self._posterior.size**-0.25)
        self._width, self._pace = np.zeros(len(starts.x)), np.zeros(len(starts.x))
        self._is_recounted = changed.any(axis=1) & ~self._changed.any(axis=1) & self._is_real.any()
        self._is_hint = np.arange(len(starts.x)) < hints
        self.arrived = starts.take(slice(0))
        self._stop_arrivals(np.isfinite(starts.logp))

    @property
    def heights(self) -> Array:
        """Each one's log π, with credit for a place that is wider than the draws'."""
        return self.walkers.logp + self._width

    def run(self, rng: Rng) -> None:
        """Move them, until only the leads are left, highest first."""
        territory = self._territory
        for left in range(ROUNDS - 1, -1, -1):
            if not len(before := self.walkers.logp):
                break
            self._round(rng, holds_integers=left >= ROUNDS - HELD_ROUNDS)
            self._pace = np.maximum(PACE_MEMORY * self._pace, self.walkers.logp - before)
            is_hopeful = self.heights + left * self._pace > territory.floor
            # The first rounds only find a step size.
            is_hopeful |= self._is_hint | (left > ROUNDS * 3 // 4)
            self._stop_arrivals(is_hopeful)
        self._keep(np.argsort(-self.heights))

    def _stop_arrivals(self, is_hopeful: Array) -> None:
        is_held = self._territory.holds(self.walkers)
        self.arrived = Walkers.joined([self.arrived, self.walkers.take(is_held)])
        self._keep(np.flatnonzero(is_hopeful & ~is_held))

    def _keep(self, rows: Array) -> None:
        self.walkers, self._changed = self.walkers.take(rows), self._changed[rows]
        self._step_size, self._width = self._step_size[rows], self._width[rows]
        self._pace, self._is_hint = self._pace[rows], self._is_hint[rows]
        self._is_recounted = self._is_recounted[rows]

    def _round(self, rng: Rng, holds_integers: bool) -> None:
        posterior, territory = self._posterior, self._territory
        if territory.slope is not None:
            for _ in range(TRAJECTORIES):
                self._follow_trajectories(territory.slope, rng)
        elif self._is_real.any():
            for _ in range(COSTLY_STEPS if posterior.is_costly else STEPS):
                self._step_at_random(rng)
        if posterior.has_integers:
            move = LocalMove(territory.draws.x, territory.frame, first_stride(posterior.size))
            moved = move.run(posterior, self.walkers, INTEGER_SWEEPS, rng)
            self.walkers = self.walkers.where(holds_integers & self._is_recounted, moved)

    def _follow_trajectories(self, usual_slope: float, rng: Rng) -> None:
        posterior, frame, (x, logp) = self._posterior, self._territory.frame, self.walkers
        slopes = []

        def force(z: Array) -> Array:
            _, gradient = posterior.value_and_gradient(x + self._is_real * frame.stretch(z))
            pulled = frame.pull(self._is_real * gradient)
            slopes.append(np.mean(pulled**2, axis=1))
            return pulled

        v, step_size = rng.standard_normal(x.shape), self._step_size * rng.uniform(0.5, 1, len(x))
        z, end = hamiltonian.leapfrog(force, 0 * x, v, step_size[:, None], LEAPFROG_STEPS)
        new = self._at(x + self._is_real * frame.stretch(z))
        log_ratio = (
            new.logp - logp + hamiltonian.kinetic_energy(v) - hamiltonian.kinetic_energy(end)
        )
        # Far below the draws, any gain is taken.
        moves = (log_ratio > -rng.standard_exponential(len(x))) | (
            (new.logp > logp) & (logp < self._territory.floor)
        )
        self.walkers = new.where(moves, self.walkers)
        self._step_size *= np.where(
            moves, GROWTH, np.where(log_ratio > -DIVERGENT, SHRINKAGE, COLLAPSE)
        )
        # A normal's width along a coordinate is one over its gradient's root mean square.
        width = -np.count_nonzero(self._is_real) / 2 * np.log(np.mean(slopes, axis=0) / usual_slope)
        self._width = np.where(moves, np.nan_to_num(width, posinf=0).clip(min=0), self._width)

    def _step_at_random(self, rng: Rng) -> None:
        """Choose among the present point and some around it, in proportion to π."""
        posterior, frame, (x, logp) = self._posterior, self._territory.frame, self.walkers
        tries, scouts = TRIES.at(posterior.cost), np.arange(len(x))
        z = rng.standard_normal((tries, *x.shape))
        own = (
            frame.conditional_scale
            * self._changed
            * z
            / np.sqrt(self._changed.sum(axis=1, keepdims=True) + 1)
        )
        anywhere = self._is_real * frame.stretch(z) / np.sqrt(posterior.size)
        keeps_to_own = self._changed.any(axis=1) & (rng.random((tries, len(x))) < OWN_COORDINATES)
        lengths = self._step_size * np.exp(rng.uniform(-1, 1, (tries, len(x))))
        points = x + lengths[..., None] * np.where(keeps_to_own[..., None], own, anywhere)
        new = self._at(points.reshape(-1, posterior.size))
        keys = np.vstack([new.logp.reshape(tries, -1), logp]) + rng.gumbel(size=(tries + 1, len(x)))
        best = keys[:-1].argmax(axis=0)
        moves = keys[best, scouts] > keys[-1]
        self.walkers = new.take(best * len(x) + scouts).where(moves, self.walkers)
        # A random walk should be refused more often than a trajectory, and more so with few tries.
        taken = np.sqrt(self._step_size * lengths[best, scouts]) * GROWTH
        self._step_size = np.where(moves, taken, self._step_size * SHRINKAGE ** min(tries / 4, 1))

    def _at(self, x: Array) -> Walkers:
        return Walkers.at(
            self._posterior, self._posterior.space.rounded(self._posterior.wrapped(x))
        )
