"""The evidence of a chain that local moves carry, where its trials and draws do not overlap.

Paths run through q^(1 − β) π^β, forwards from a normal q and backwards from draws of π, with one
sweep of the chain's own move at each β (Neal, 2001). Their log weights w obey Crooks's (2000)
identity, so that the log evidence z solves Bennett's (1976) equation

    Σ_forward σ(w − z) = Σ_backward σ(z − w),   with σ the logistic function.

Every term is bounded, so a path that is lost costs precision and adds no bias.
"""

import logging
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy

from pymc_rdim.budgets import DEFAULT_DRAWS
from pymc_rdim.exact.chain import settling_cycles
from pymc_rdim.exact.frames import Ellipsoid, log_standard_normal
from pymc_rdim.exact.moves import LocalMove, Walkers
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.fit.envelope import Envelope
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.stages import announce

_log = logging.getLogger(__name__)

PATHS = 48  # In each direction, in a pass.
FIRST_STAGES, FIRST_SPACING = 32, 4  # The first powers are even steps, raised to this.
SHORTENING = 0.25  # Of the chain's trajectories. A path gains more by many short ones.
WANTED_ERROR = 0.1
WANTED_OVERLAP = 0.2  # The mean of σ. It is a half for paths of infinite length.
WANTED_GAP = 4.0  # Nats between the usual backward and forward weights, at about that overlap.
LEAST_GROWTH, MOST_GROWTH = 2.0, 6.0  # Of the paths in one pass.
OPTIMISM = 8.0  # Better spacing may close a gap this many times sooner than length alone.
LEAST_OVERLAP = 6  # The sum of σ. With less, a few paths decide the estimate and its error.
# The paths may cost as much as so many default runs, times the user's effort: until they meet, and
# then for a smaller error.
RUNS_TO_MEET, RUNS_TO_REFINE = 6, 1
LOST = 1e6  # Nats below the rest, at which a log weight is as good as −inf.


class Bridge(NamedTuple):
    """The log evidence, its standard error, and the sum of σ on either side of the equation."""

    estimate: float
    mcse: float
    overlap: float


def bridge(posterior: Posterior, envelope: Envelope, effort: float, rng: Rng) -> Bridge | None:
    """Lengthen the paths until they meet, and then add more. Return None if they never do."""
    announce("annealing paths")
    move, time = envelope.move, envelope.report.autocorrelation_time
    assert isinstance(move, LocalMove)
    posterior = replace(posterior, angle_centre=envelope.angle_centre).expecting(move.gradients)
    ladder = _Ladder.for_move(posterior, move)
    run, spent = effort * DEFAULT_DRAWS * move.sweeps * move.evaluations, 0.0
    powers = np.linspace(0, 1, FIRST_STAGES + 1) ** FIRST_SPACING
    draws, weights = Walkers.at(posterior, move.starts(rng, PATHS)), np.empty((2, 0))
    while True:
        draws = move.run(posterior, draws, settling_cycles(time) * move.sweeps, rng)
        forward = ladder.ratios(ladder.normal_draws(rng), powers[1:-1], rng)
        backward = ladder.ratios(draws.x, powers[-2:0:-1], rng)[::-1]
        weights = np.hstack([weights, np.diff(powers) @ np.array([forward, backward])])
        found = bennett(*weights)
        _log.debug("bridge: %d stages, %s", len(powers), found)
        spent += (cost := 2 * PATHS * len(powers) * ladder.move.evaluations)
        have_met, growth = found.overlap >= LEAST_OVERLAP, _growth(found, weights)
        passes_left = ((RUNS_TO_REFINE if have_met else RUNS_TO_MEET) * run - spent) / cost
        if found.mcse < WANTED_ERROR or passes_left < max(1, growth / OPTIMISM):
            return found if have_met else None
        if (growth := min(growth, MOST_GROWTH, passes_left)) >= LEAST_GROWTH:
            powers, weights = _respaced(powers, backward, growth), weights[:, :0]


def _growth(found: Bridge, weights: Array) -> float:
    """Return by what factor to lengthen the paths. The gap between their weights falls by that."""
    forward, backward = weights[0][np.isfinite(weights[0])], weights[1]
    if found.overlap >= WANTED_OVERLAP * len(forward):
        return 1.0
    return max(float(np.median(backward) - np.median(forward)) / WANTED_GAP, LEAST_GROWTH)


def bennett(forward: Array, backward: Array) -> Bridge:
    """Solve Bennett's equation for as many log weights in each direction."""
    centre = np.median(backward)
    forward, backward = (np.fmax(w - centre, -LOST).clip(max=LOST) for w in (forward, backward))

    def sides(z: float) -> Array:
        return scipy.special.expit([forward - z, z - backward])

    z = scipy.optimize.brentq(lambda z: np.subtract(*sides(z).sum(axis=1)), -2 * LOST, 2 * LOST)
    terms = sides(z)
    overlap = terms[0].sum()
    # The equation's noise, over its slope.
    noise = np.sqrt(len(forward) * terms.var(axis=1, ddof=1).sum())
    mcse = noise / (terms * (1 - terms)).sum() if overlap >= LEAST_OVERLAP else np.inf
    return Bridge(float(centre + z), float(mcse), float(overlap))


def _respaced(powers: Array, ratios: Array, growth: float) -> Array:
    """Return more powers, so spaced that each adds as much to the variance of a log weight."""
    spreads = np.nan_to_num(scipy.stats.iqr(ratios, axis=1), nan=LOST).clip(1 / LOST, LOST)
    lengths = np.r_[0, np.cumsum(spreads * np.diff(powers))]
    return np.interp(np.linspace(0, lengths[-1], int(growth * len(powers))), lengths, powers)


@dataclass(frozen=True)
class _Ladder:
    """The targets q^(1 − β) π^β, where q is a standard normal in the frame, and their move."""

    posterior: Posterior
    frame: Ellipsoid
    move: LocalMove

    @classmethod
    def for_move(cls, posterior: Posterior, move: LocalMove) -> "_Ladder":
        if move.sites is None:
            return cls(posterior, move.frame, replace(move, duration=SHORTENING * move.duration))
        # Sites stay independent only if q's coordinates are, each with a term of its own.
        frame = Ellipsoid.upright(move.frame.mean, move.frame.scale)
        sites = tuple(sites.with_own_terms(posterior.size) for sites in move.sites)
        return cls(posterior, frame, replace(move, sites=sites))

    def normal_draws(self, rng: Rng) -> Array:
        z = rng.standard_normal((PATHS, self.posterior.size))
        return self.posterior.space.rounded(self.frame.mean + self.frame.stretch(z))

    def ratios(self, x: Array, powers: Array, rng: Rng) -> Array:
        """Sweep once at each power; return log π − log q before, and after each."""
        ratios = [self.posterior.log_density(x) - self.log_q(x)]
        for power in powers:
            walkers = Walkers(x, self.log_q(x) + power * ratios[-1])
            (x, _), _ = self.move.sweep(_Rung(self, power).posterior, walkers, rng)
            ratios.append(self.posterior.log_density(x) - self.log_q(x))
        return np.array(ratios)

    def normal_terms(self, x: Array) -> Array:
        return -0.5 * (self.frame.whiten(x - self.frame.mean) ** 2 + np.log(2 * np.pi))

    def log_q(self, x: Array) -> Array:
        return log_standard_normal(self.frame.whiten(x - self.frame.mean)) - self.frame.log_volume


@dataclass(frozen=True)
class _Rung:
    """One of a ladder's targets."""

    ladder: _Ladder
    power: float

    @property
    def posterior(self) -> Posterior:
        structure: Any = self  # A scan reads only the terms.
        whole = self.ladder.posterior
        return replace(whole, evaluate=self._value, differentiate=self._both, structure=structure)

    def _value(self, x: Array) -> Array:
        return self.power * self.ladder.posterior.evaluate(x) + self._rest * self.ladder.log_q(x)

    def _both(self, x: Array) -> tuple[Array, Array]:
        """Return the gradient after zeros, as a trajectory reads nothing else."""
        frame, (_, gradient) = self.ladder.frame, self.ladder.posterior.value_and_gradient(x)
        return np.zeros(len(x)), self.power * gradient - self._rest * frame.slope(x - frame.mean)

    def terms(self, x: Array) -> Array:
        """Return the model's terms, and then q's."""
        assert self.ladder.posterior.structure is not None
        own = self.ladder.posterior.structure.terms(x)
        return np.hstack([self.power * own, self._rest * self.ladder.normal_terms(x)])

    @property
    def _rest(self) -> float:
        return 1 - self.power
