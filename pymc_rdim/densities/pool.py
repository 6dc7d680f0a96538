"""The fit's trials, pooled into one importance sample.

If round k drew nₖ trials from hₖ, every trial has the weight π(x) / Σ nₖ hₖ(x), whichever drew
it (Cornuet, Marin, Mira and Robert, 2012). That stays moderate wherever any proposal covers π.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from pymc_rdim.densities.mixture import Mixture
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.proposals import Density
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import (
    Array,
    Rng,
    effective_size,
    flattened,
    log_sum_exp,
    normalise,
    resample,
)

WINDOW = 8  # Rounds kept. Each proposal is evaluated at all trials, so the cost is its square.
HELD_OUT_EVERY = 3  # More held out would judge the densities better, and fit them worse.
# Weights are flattened until a fit has so many effective points, or this share of all there are.
BASE_POINTS, POINTS_PER_COORDINATE, MOST_FLATTENING = 30, 8, 0.25
NEGLIGIBLE = 1e-9  # Of the mean weight: such a point is not worth the arithmetic.
LOG_ZERO = -1e300  # Unlike −∞, it can be subtracted from itself.


def _finite(log_weights: Array) -> Array:
    return np.where(np.isfinite(log_weights), log_weights, LOG_ZERO)


class _Round(NamedTuple):
    """A proposal, how many trials it drew, and how many of them had positive density."""

    proposal: Density
    drawn: int
    kept: int


class Pool:
    """Trials from the latest proposals, weighted against the mixture of them all.

    Attributes
    ----------
    x, logp, log_weights : array
        The trials with positive density.
    held_out : array of bool
        Trials that no density is fitted to, so that they can judge between densities.
    fresh : array of bool
        Trials that came after the last fit.
    """

    def __init__(self, posterior: Posterior, rng: Rng) -> None:
        self._posterior, self._rng = posterior, rng
        self._rounds: list[_Round] = []
        self._known: WeakKeyDictionary[Density, Array] = WeakKeyDictionary()
        self.x, self.logp = np.empty((0, posterior.size)), np.empty(0)
        self.held_out, self.fresh = np.empty(0, bool), np.empty(0, bool)

    def log_density(self, density: Density) -> Array:
        """Return a density's log at every trial, computing nothing twice."""
        known = self._known.get(density, np.empty(0))
        if len(known) < len(self.x):
            if isinstance(density, Mixture):
                parts = [
                    np.log(w) + self.log_density(part)[len(known) :] for w, part in density.parts()
                ]
                more = log_sum_exp(np.array(parts), axis=0)
            else:
                more = density.log_density(self.x[len(known) :])
            known = self._known[density] = np.r_[known, more]
        return known

    def add(self, density: Density, count: int) -> float:
        """Draw and evaluate trials; return their effective sample size per trial."""
        x = self._posterior.space.rounded(density.sample(self._rng, count))
        logp = self._posterior.log_density(x)
        alive = np.isfinite(logp)
        x, logp = x[alive], logp[alive]
        if not len(x):
            return 0.0
        if len(self._rounds) == WINDOW:
            self._forget_oldest()
        self._rounds.append(_Round(density, count, len(x)))
        self.x, self.logp = np.concatenate([self.x, x]), np.r_[self.logp, logp]
        self.held_out = np.r_[self.held_out, np.arange(len(x)) % HELD_OUT_EVERY == 0]
        self.fresh = np.r_[self.fresh, np.ones(len(x), bool)]
        proposals = np.array([np.log(drawn) + self.log_density(q) for q, drawn, _ in self._rounds])
        # Rounding can leave a far trial where its own proposal is zero.
        self.log_weights = _finite(self.logp - log_sum_exp(proposals, axis=0))
        return effective_size(normalise(_finite(logp - proposals[-1, -len(x) :]))) / count

    def _forget_oldest(self) -> None:
        rest = slice(self._rounds.pop(0).kept, None)
        self._known = WeakKeyDictionary({key: logs[rest] for key, logs in self._known.items()})
        self.x, self.logp = self.x[rest], self.logp[rest]
        self.held_out, self.fresh = self.held_out[rest], self.fresh[rest]

    @property
    def log_evidence(self) -> float:
        """The estimate of log ∫π."""
        return float(log_sum_exp(self.log_weights))

    @property
    def size(self) -> float:
        """The effective sample size."""
        return effective_size(normalise(self.log_weights))

    def validation(self) -> tuple[Array, Array]:
        """Return the rows that no fit has seen, and their normalised weights."""
        rows = np.flatnonzero(self.held_out | self.fresh)
        # Each round must count in full, though only a part of an older one is here.
        log_multiples = np.where(self.fresh[rows], 0.0, np.log(HELD_OUT_EVERY))
        return rows, normalise(self.log_weights[rows] + log_multiples)

    def draws(self, count: int, rng: Rng, least: int = 0) -> Walkers:
        """Resample the trials, with the weights flattened until ``least`` of them count."""
        weights, _ = flattened(self.log_weights, min(least, len(self.x) / 2))
        return Walkers(self.x, self.logp).take(rng.permutation(resample(weights, count, rng)))

    def training(self, most: int, emphasis: Array | float = 0.0) -> tuple[Array, Array]:
        """Return about this many points to fit to, with weights flattened if few carry them."""
        self.fresh[:] = False
        can_spare = len(self.x) > HELD_OUT_EVERY
        rows = np.flatnonzero(~self.held_out) if can_spare else np.arange(len(self.x))
        wanted = BASE_POINTS + POINTS_PER_COORDINATE * self._posterior.size
        least = min(wanted, MOST_FLATTENING * len(rows))
        weights, _ = flattened((self.log_weights + emphasis)[rows], least)
        if len(rows) <= most:
            chance = np.where(weights > NEGLIGIBLE / len(rows), 1.0, 0.0)
        else:
            # The square root keeps more of the tails than resampling would.
            chance = np.minimum(1, most * np.sqrt(weights) / np.sqrt(weights).sum())
        kept = self._rng.random(len(rows)) < chance
        weights = weights[kept] / chance[kept]
        return self.x[rows[kept]], weights / weights.sum()
