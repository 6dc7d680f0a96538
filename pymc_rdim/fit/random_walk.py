"""Where a random walk starts, and how its steps adapt while tuning.

A step is s F z, for a standard normal z. F Fᵀ follows the covariance of the draws (Haario, Saksman
and Tamminen, 2001). s starts at 2.38 / √d, and log s += gain · (acceptance − wanted acceptance).
That start, and wanting 0.234, are optimal in many dimensions (Roberts, Gelman and Gilks, 1997).
"""

from dataclasses import dataclass

import numpy as np

from pymc_rdim.budgets import JOINT_SIZE
from pymc_rdim.densities.mixture import Mixture
from pymc_rdim.densities.student.fit import refit_modes, responsibilities, students_of
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.learning.candidate import KEPT_DRAWS
from pymc_rdim.learning.learner import Learner
from pymc_rdim.numerics import Array, Rng, flattened, resample
from pymc_rdim.search.findings import search
from pymc_rdim.search.first_round import first_round
from pymc_rdim.search.peaks.survey import first_frame
from pymc_rdim.search.start import Start

# Effective trials for each coordinate that are enough for a covariance, if cheap and if costly.
ENOUGH_TRIALS, ENOUGH_COSTLY_TRIALS, MOST_ROUNDS = 40, 10, 3
LEAST_TRIALS = 4  # For each coordinate: weights are flattened until so many count.
LEAST_MODE = 1e-3  # A lighter mode is not worth the jumps that it would draw.

FIRST_SCALING, SCALINGS = 2.38, (1e-12, 1e6)
# Their sum is the optimum in one dimension.
WANTED_ACCEPTANCE, FEW_DIMENSIONS_EXCESS = 0.234, 0.207
JUMP_SHARE = 0.2  # Of steps go between modes; more would starve the moves within one.
JUMP_NOISE = 0.2  # Of a usual step: more would waste the jump's aim.
NUDGED_SHARE = 0.1  # Of steps move an integer by one, however small s is.

# The gain is GAIN / batches^GAIN_DECAY, or GAIN itself while the walk is stuck.
GAIN, GAIN_DECAY, STUCK_ACCEPTANCE = 3.0, 0.6, 0.02
# A start that is worth so many draws for each coordinate needs only gentle corrections: after the
# first batches, it counts as so many more.
GOOD_START, FIRST_BATCHES, HEAD_START = 10, 2, 10
# F is refitted when the batches number a power of two, without the first of BURN_IN parts.
LEAST_BATCHES, BURN_IN, LEAST_MOVES = 8, 4, 20
CONSISTENT = 6  # Over the root of the draws' worth: about four standard errors of a log variance.
RIDGE, TINY = 1e-6, 1e-300  # For a coordinate that has not moved.


@dataclass(frozen=True)
class WalkStart:
    """What is known of the posterior before the walk begins.

    Attributes
    ----------
    factor : array
        A square root of the covariance within a mode.
    worth : float
        How many independent draws that covariance is worth.
    modes : Mixture or None
        One Student-t for each mode.
    x, logp : array
        Typical points, with their log densities.
    """

    factor: Array
    worth: float
    modes: Mixture | None
    x: Array
    logp: Array
    angle_centre: Array | float = 0.0

    @property
    def means(self) -> Array:
        """The centres of the modes."""
        return np.array([part.mean for part in students_of(self.modes)] if self.modes else [])

    def within_mode(self, x: Array) -> Array:
        """Return each point's offset from its mode's centre, where there are several."""
        if self.modes is None or len(self.modes.components) == 1:
            return x
        return x - self.means[responsibilities(self.modes, x).argmax(axis=0)]


def find_start(posterior: Posterior, rng: Rng) -> WalkStart:
    """Use the first stage of the envelope's fit: the modes, and trials around them."""
    nothing = np.empty((0, posterior.size)), np.empty(0)
    is_searched = posterior.size <= JOINT_SIZE
    if not is_searched or (findings := search(posterior, Start.of(posterior), rng)) is None:
        return WalkStart(first_frame(posterior), 0.0, None, *nothing)
    posterior, pool = findings.posterior, findings.pool
    if findings.symmetric is not None:
        pool.add(findings.mixture.density, first_round(posterior, findings.mixture))
    learner = Learner(findings, rng, families=())
    learner.most_rounds = MOST_ROUNDS
    enough = ENOUGH_COSTLY_TRIALS if posterior.is_costly else ENOUGH_TRIALS
    if pool.size <= enough * posterior.size:
        learner.learn()
    weights, _ = flattened(pool.log_weights, min(LEAST_TRIALS * posterior.size, len(pool.x) / 2))
    modes = refit_modes(learner.mixture.modes, pool.x, weights)
    modes = Mixture.of((w, mode) for w, mode in modes.parts() if w > LEAST_MODE)
    rows = rng.permutation(resample(weights, KEPT_DRAWS, rng))
    centre = posterior.angle_centre
    return WalkStart(
        students_of(modes)[int(modes.weights.argmax())].factor,
        pool.size,
        modes,
        pool.x[rows],
        pool.logp[rows],
        0.0 if centre is None else centre,
    )


class Steps:
    """Symmetric increments σz for a random walk, adapted a batch at a time.

    Attributes
    ----------
    scaling : float
        The multiplier of ``factor`` that makes σ.
    """

    def __init__(self, start: WalkStart, is_integer: Array, scaling: float | None) -> None:
        self._start, self._is_integer, self._size = start, is_integer, len(is_integer)
        self.factor, self.scaling = start.factor, scaling or FIRST_SCALING / np.sqrt(self._size)
        self._history: list[Array] = []
        self._batches = 0

    def draw(self, rng: Rng, count: int) -> Array:
        """Return increments in rows."""
        z = self.scaling * rng.standard_normal((count, self._size)) @ self.factor.T
        means = self._start.means
        if len(means) > 1:
            # The difference between two modes is as likely as its negative.
            first, shift = rng.integers(len(means), size=count), rng.integers(1, len(means), count)
            jumps = means[first] - means[(first + shift) % len(means)] + JUMP_NOISE * z
            z = np.where(rng.random((count, 1)) < JUMP_SHARE, jumps, z)
        if self._is_integer.any():
            # Rounding at random keeps a small step from vanishing, and treats both signs alike.
            whole = np.sign(z) * np.floor(np.abs(z) + rng.random(z.shape))
            nudged = rng.random(z.shape) < NUDGED_SHARE / self._size
            z = np.where(self._is_integer, np.where(nudged, np.sign(z), whole), z)
        return z

    def adapt(self, states: Array, acceptance: float) -> None:
        """Learn from a batch of tuning draws and their mean acceptance probability."""
        self._batches += 1
        wanted = WANTED_ACCEPTANCE + FEW_DIMENSIONS_EXCESS / self._size
        scaling = self.scaling * np.exp(self._gain(acceptance) * (acceptance - wanted))
        self.scaling = float(np.clip(scaling, *SCALINGS))
        self._history.append(self._start.within_mode(states))
        is_power_of_two = self._batches.bit_count() == 1
        if is_power_of_two and self._batches >= LEAST_BATCHES:
            self._update_factor(np.concatenate(self._history[self._batches // BURN_IN :]))

    def _gain(self, acceptance: float) -> float:
        batches = self._batches
        if batches > FIRST_BATCHES and self._start.worth > GOOD_START * self._size:
            batches += HEAD_START
        return GAIN / batches**GAIN_DECAY if acceptance > STUCK_ACCEPTANCE else GAIN

    def _update_factor(self, states: Array) -> None:
        """Average the start's covariance with the draws', each by its worth; keep the volume."""
        start, size = self._start, self._size
        moves = np.count_nonzero(np.any(np.diff(states, axis=0) != 0, axis=1))
        if moves < LEAST_MOVES:
            return
        worth = moves / size
        z = np.linalg.solve(start.factor, (states - states.mean(axis=0)).T)
        scatter = z @ z.T / len(states)
        # Where the draws contradict the start beyond their noise, the start no longer counts.
        spreads = np.diag(scatter)
        if np.abs(np.log(spreads + TINY)).max() < CONSISTENT / np.sqrt(worth):
            prior, prior_worth = np.eye(size), start.worth
        else:
            prior, prior_worth = np.diag(spreads + RIDGE * spreads.mean()), 0.0
        share = worth / (worth + size + prior_worth)
        factor = start.factor @ np.linalg.cholesky(share * scatter + (1 - share) * prior)
        growth = np.exp((np.linalg.slogdet(factor)[1] - np.linalg.slogdet(self.factor)[1]) / size)
        self.factor, self.scaling = factor, self.scaling / growth
