"""One rugged coordinate, searched from a known peak.

Length along it is measured in *wiggles*: ∫ |∂ log π| dx over the height of a typical rise. Points
that are even in wiggles are dense where the peaks are narrow, as at a planet's short periods. With
the coordinate go the *loose* ones that lose their meaning without it, as a period's phase does. The
highest points race uphill by random steps, and each heat drops the lower half, as in successive
halving (Karnin, Koren and Somekh, 2013).
"""

from dataclasses import dataclass, replace

import numpy as np

from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.search.peaks.survey import FIRST_WIDTH, Peak

PRIOR_WIDTH = 0.75  # The rough prior is wider than the prior, for safety. This undoes that.
PLACES, DRAWS_PER_PLACE = 200, 20  # Slopes are measured at these many quantiles of the prior,
NUDGE = 1e-4  # over this share of its scale,
SMOOTHING = 15  # and averaged over neighbours, since any one may fall on a crest.
LOW, HIGH = 0.15, 0.85  # Quantiles about a standard deviation either side of the median.
LEAST_HEIGHT = 0.1  # Nats added to a typical rise, which on a plateau is zero.

# Redrawing a loose coordinate changes log π by no more than a few times its spread along the line,
# plus some nats; and the median loss is within a nat and a share of the changes' own spread.
PAIRS = 50
LOOSE_SPREADS, LOOSE_NATS, LOOSE_LOSS = 3, 6, 0.2
REDRAWN_SHARE = 0.8  # Of loose coordinates. The rest are held, in case they matter after all.
# These points follow the prior, where the mass is; the rest are even in wiggles.
PRIOR_SHARE = 0.35

# The race. More racers and longer heats find more peaks, and leave less for the next search.
POINTS_PER_RACER, POINTS_PER_WINNER = 60, 400
HEATS, STEPS = 4, 6  # Each heat tries this many more steps than the last.
PEAK_WIGGLES = 1.5  # About a peak's width: the longest step, and the least gap between racers.
STEP_DECADES, MOVED_SHARE = 2, 0.7  # Steps vary in length, and in the coordinates that they move.
FRAME_SHARE = 0.3  # Of a wiggle or of the prior's scale, so that first differences stay on a peak.


@dataclass(frozen=True, eq=False)
class Transect:
    """The line through a peak along one coordinate, and how to search it.

    Attributes
    ----------
    loose : array of bool
        The other coordinates that are drawn afresh.
    grid, wiggles : array
        Places along the coordinate, and how many rises and falls lie below each.
    """

    posterior: Posterior
    base: Peak
    column: int
    loose: Array
    grid: Array
    wiggles: Array

    @classmethod
    def measured(cls, posterior: Posterior, base: Peak, column: int, rng: Rng) -> "Transect":
        """Measure where the coordinate must be searched finely, and what to redraw with it."""
        size, scale = posterior.size, posterior.rough_prior.scale[column]
        draws = np.sort(_prior_draws(posterior, rng, DRAWS_PER_PLACE * PLACES)[:, column])
        grid = draws[DRAWS_PER_PLACE // 2 :: DRAWS_PER_PLACE]
        line, nudged = np.tile(base.laplace.mean, (2, PLACES, 1))
        line[:, column], nudged[:, column] = grid, grid + NUDGE * scale
        # At some of the places, each coordinate in turn is drawn afresh.
        paired, is_own = slice(None, None, PLACES // PAIRS), np.eye(size, dtype=bool)
        redrawn = np.where(is_own[:, None], _prior_draws(posterior, rng, PAIRS), line[paired])
        logp = posterior.log_density(np.vstack([line, nudged, redrawn.reshape(-1, size)]))
        logp = np.maximum(logp, logp[np.isfinite(logp)].min(initial=base.logp))
        on_line, when_nudged, when_redrawn = np.split(logp, [PLACES, 2 * PLACES])
        loose = _is_loose(on_line[paired], when_redrawn.reshape(size, PAIRS)) & ~is_own[column]
        wiggles = _count_wiggles(grid, on_line, when_nudged, scale)
        return cls(posterior, base, column, loose, grid, wiggles)

    def place(self, x: Array) -> Array:
        """Return how many wiggles lie below each row."""
        return np.interp(x[:, self.column], self.grid, self.wiggles)

    def winners(self, count: int, rng: Rng) -> Walkers:
        """Evaluate so many points and race the best; return distinct ones, highest first."""
        racers = self._distinct(self._entrants(count, rng), count // POINTS_PER_RACER)
        for heat in range(1, HEATS + 1):
            if not len(racers.x):
                break
            survivors = max(len(racers.x) // 2, count // POINTS_PER_WINNER)
            racers = self._distinct(self._best_steps(racers, STEPS * heat, rng), survivors)
        return racers

    def first_frames(self, x: Array) -> Array:
        """Return a frame for a climb from each row."""
        scale = self.posterior.rough_prior.scale
        held = np.minimum(np.diag(self.base.laplace.factor), FRAME_SHARE * scale)
        widths = np.tile(np.where(self.loose, FIRST_WIDTH * scale, held), (len(x), 1))
        widths[:, self.column] = FRAME_SHARE * self._wiggle_length(x)
        return widths[:, None] * np.eye(self.posterior.size)

    def _wiggle_length(self, x: Array) -> Array:
        lengths = np.gradient(self.grid) / np.gradient(self.wiggles)
        return np.interp(x[:, self.column], self.grid, lengths)

    def _entrants(self, count: int, rng: Rng) -> Walkers:
        draws = _prior_draws(self.posterior, rng, count)
        is_redrawn = self.loose & (rng.random(draws.shape) < REDRAWN_SHARE)
        x = np.where(is_redrawn, draws, self.base.laplace.mean)
        strata = (np.arange(count) + rng.random(count)) / count
        even = np.interp(self.wiggles[0] + strata * np.ptp(self.wiggles), self.wiggles, self.grid)
        x[:, self.column] = np.where(rng.random(count) < PRIOR_SHARE, draws[:, self.column], even)
        return Walkers.at(self.posterior, x)

    def _best_steps(self, racers: Walkers, tries: int, rng: Rng) -> Walkers:
        """Try so many random steps from each racer, and take the best if it is uphill."""
        (count, size), shape = racers.x.shape, (tries, *racers.x.shape)
        noise = rng.standard_normal(shape) * 10 ** (-STEP_DECADES * rng.random(shape) ** 2)
        widths = np.tile(np.where(self.loose, self.posterior.rough_prior.scale / 2, 0), (count, 1))
        widths[:, self.column] = PEAK_WIGGLES * self._wiggle_length(racers.x)
        steps = np.where(rng.random(shape) < MOVED_SHARE, widths * noise, 0.0)
        tried = (racers.x + steps).reshape(-1, size)
        logp = np.r_[racers.logp, self.posterior.log_density(tried)]
        best = logp.reshape(-1, count).argmax(axis=0) * count + np.arange(count)
        return Walkers(np.vstack([racers.x, tried]), logp).take(best)

    def _distinct(self, walkers: Walkers, most: int) -> Walkers:
        """Keep the highest point of each of the highest wiggles."""
        order = np.argsort(-walkers.logp)[: np.count_nonzero(np.isfinite(walkers.logp))]
        _, first = np.unique(self.place(walkers.x[order]) // PEAK_WIGGLES, return_index=True)
        return walkers.take(order[np.sort(first)[:most]])


def _count_wiggles(grid: Array, logp: Array, nudged_logp: Array, scale: float) -> Array:
    """Return the wiggles below each place: at least one in a prior scale, at most two a nudge."""
    height = np.quantile(np.abs(np.diff(logp)), HIGH) + LEAST_HEIGHT
    rates = np.minimum(np.abs(nudged_logp - logp) / height, 2) / (NUDGE * scale) + 1 / scale
    padded = np.pad(rates * np.gradient(grid), SMOOTHING // 2, "reflect")
    return np.cumsum(np.convolve(padded, np.ones(SMOOTHING) / SMOOTHING, "valid"))


def _is_loose(before: Array, after: Array) -> Array:
    """Say which coordinates' redrawing helps as often as it harms, and by no great amount."""
    low, median, high = np.quantile(after - before, [LOW, 0.5, HIGH], axis=1)
    is_bounded = high - low < LOOSE_SPREADS * np.ptp(np.quantile(before, [LOW, HIGH])) + LOOSE_NATS
    return is_bounded & (median > -1 - LOOSE_LOSS * (high - low))


def _prior_draws(posterior: Posterior, rng: Rng, count: int) -> Array:
    prior = posterior.rough_prior
    scale = prior.scale * np.where(prior.boxed, 1, PRIOR_WIDTH)
    return replace(prior, scale=scale).sample(rng, count)
