"""The one tuner of the local move: its step sizes after every sweep, and its frame on request.

A step size s follows Robbins and Monro (1951): log s += gain · (acceptance − wanted acceptance).
It is the one thing in this folder that never runs in a kept draw; the fit and the check share it.
"""

from dataclasses import replace

import numpy as np
import scipy

from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.moves import (
    WANTED_STRIDE_ACCEPTANCE,
    LocalMove,
    Move,
    Outcome,
    Walkers,
    first_stride,
)
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng

HAMILTONIAN_SIZE = 16  # From this many real coordinates, a gradient repays building it.
FIRST_STEP_SIZE = 0.7  # Over the fourth root of that number (Beskos and others, 2013).
WANTED_ACCEPTANCE = 0.8
DIVERGENCE_WEIGHT = 10  # A divergence marks a place that no trajectory enters, so it counts more.
# No step size helps against a wall. Past this share of trajectories that meet one, they are
# shortened by a factor, and given up once they are shorter than a step.
MOST_BLOCKED, SHORTENING = 0.7, 0.7
STRIDES = 1e-4, 2.0
# Outside a hybrid chain, a trajectory is a third of a normal's period, in at most these many steps.
EXPLORING_DURATION, EXPLORING_STEPS = 2.0, 12
TRAVELLED = 0.5  # Between independent draws, the median squared offset in a frame is 0.9.

MAX_AXES, DRAWS_PER_AXIS, LEAST_STRETCH = 150, 12, 1.3
LEAST_SPREAD = 1e-6  # Of the prior's scale, for a coordinate that has not moved.
SLOPE_RANGE = 1e-3, 1e12  # Of the gradient's spread, in units of the draws'.
RIDGE, CONDITION = 1e-8, 1e12


class Tuner(Move):
    """A local move that adapts as it goes, so leaves π invariant only roughly.

    Parameters
    ----------
    least_reals : float
        The move is Hamiltonian if there is a gradient, and at least this many real coordinates.

    Attributes
    ----------
    move : LocalMove
        As it stands.
    longest : int
        The most leapfrog steps that a trajectory may have.
    divergences : int
        So far.
    """

    def __init__(
        self,
        posterior: Posterior,
        population: Array,
        frame: Ellipsoid,
        least_reals: float = HAMILTONIAN_SIZE,
    ) -> None:
        self.move = LocalMove(population, frame, first_stride(posterior.size))
        self.longest, self.gain = EXPLORING_STEPS, 1.0
        self.divergences, self._clear_duration = 0, np.inf
        if wants_gradient(posterior, least_reals):
            step_size = FIRST_STEP_SIZE * np.count_nonzero(~posterior.space.is_integer) ** -0.25
            self.move = replace(self.move, step_size=step_size, duration=EXPLORING_DURATION)

    @property
    def is_hamiltonian(self) -> bool:
        """Whether a sweep has a trajectory."""
        return self.move.duration > 0

    def sweep(self, posterior: Posterior, walkers: Walkers, rng: Rng) -> tuple[Walkers, Outcome]:
        """Move every walker, and nudge the step sizes towards their usual acceptance rates."""
        move = self.move
        walkers, outcome = move.sweep(posterior, walkers, rng)
        surplus = outcome.stride_acceptance - WANTED_STRIDE_ACCEPTANCE
        stride = float(np.clip(move.stride * np.exp(2 * self.gain * surplus), *STRIDES))
        self.move = replace(move, stride=stride)
        if self.is_hamiltonian:
            self._tune_trajectory(outcome)
        return walkers, outcome

    def _tune_trajectory(self, outcome: Outcome) -> None:
        move = self.move
        self.divergences += int(outcome.diverged.sum())
        surplus = outcome.acceptance.mean() - WANTED_ACCEPTANCE * (1 - outcome.blocked)
        surplus -= DIVERGENCE_WEIGHT * outcome.diverged.mean()
        step_size = float(min(move.step_size * np.exp(self.gain * max(surplus, -1.0)), 1.0))
        if outcome.blocked > MOST_BLOCKED:
            self._clear_duration = SHORTENING * move.duration
        else:
            self._clear_duration /= SHORTENING**0.5
        self.move = replace(move, step_size=step_size if self._clear_duration > step_size else 0.0)
        self.refit(move.population, move.frame, move.duration)

    def refit(
        self, population: Array, frame: Ellipsoid, duration: float = EXPLORING_DURATION
    ) -> None:
        """Take new draws and a frame for them, and a trajectory as near this long as may be."""
        duration = float(min(duration, self.longest * self.move.step_size, self._clear_duration))
        self.move = replace(self.move, population=population, frame=frame, duration=duration)

    def has_travelled(self, offsets: Array) -> bool:
        """Say whether walkers that are this far from their starts have forgotten them."""
        return bool(np.median(self.move.frame.whiten(offsets) ** 2) > TRAVELLED)


def wants_gradient(posterior: Posterior, least_reals: float = HAMILTONIAN_SIZE) -> bool:
    """Say whether there is a gradient, and enough real coordinates to repay building it."""
    reals = int(np.count_nonzero(~posterior.space.is_integer))
    return reals >= least_reals and posterior.has_gradient


def fit_frame(posterior: Posterior, x: Array, gradients: Array | None) -> Ellipsoid:
    """Fit a frame of low rank to draws, and to their gradients if there are any.

    With both, its covariance is the geometric mean of the draws' and the inverse of the gradients'
    (Seyboldt, Carlson and Carpenter, 2026), which is exact for a normal from few points.
    """
    mean = x.mean(axis=0)
    spread = np.maximum(x.std(axis=0), LEAST_SPREAD * posterior.rough_prior.scale)
    samples = [(x - mean) / spread]
    if gradients is not None:
        slopes = np.clip(gradients * spread, -SLOPE_RANGE[1], SLOPE_RANGE[1])
        slopes -= slopes.mean(axis=0)
        ratio = np.where(slopes.any(axis=0), slopes.std(axis=0), 1.0).clip(*SLOPE_RANGE) ** -0.5
        spread, samples = spread * ratio, [samples[0] / ratio, slopes * ratio]
    # Axes are chosen on some walkers and measured on the others, or noise would pass for length.
    count = min(posterior.size, len(x) // DRAWS_PER_AXIS, MAX_AXES)
    leading = [np.linalg.svd(sample[::2], full_matrices=False)[2][:count] for sample in samples]
    axes = scipy.linalg.orth(np.concatenate(leading).T)
    rows = slice(None) if axes.shape[1] == posterior.size else slice(1, None, 2)
    covariances = [np.atleast_2d(np.cov((sample[rows] @ axes).T)) for sample in samples]
    scatter = covariances[0] + RIDGE * np.eye(axes.shape[1])
    if gradients is not None:
        root, inverse = (_power(covariances[1], exponent) for exponent in (0.5, -0.5))
        scatter = inverse @ _power(root @ scatter @ root, 0.5) @ inverse
    variances, turn = np.linalg.eigh(scatter)
    lengths = np.sqrt(variances.clip(1 / CONDITION, CONDITION))
    # Each axis costs a pass over the coordinates in every step, and most are only noise.
    is_kept = (np.abs(np.log(lengths)) > np.log(LEAST_STRETCH)) | (len(axes) == len(lengths))
    return Ellipsoid(mean, spread, (axes @ turn)[:, is_kept], lengths[is_kept])


def _power(matrix: Array, exponent: float) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    floor = values.max() / CONDITION + np.finfo("float32").tiny
    return (vectors * values.clip(floor) ** exponent) @ vectors.T
