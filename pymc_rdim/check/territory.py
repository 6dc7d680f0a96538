"""Where a chain's draws go, told from a few hundred of them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.tuner import fit_frame, wants_gradient
from pymc_rdim.numerics import Array

# A coordinate may pass its range by a share of it. That is at least this much, and enough that a
# normal's draws, which span so many standard deviations, would exceed it with only this chance.
LEAST_MARGIN, NORMAL_RANGE, CHANCE_BEYOND = 0.15, 5.5, 0.05
# A point may be as far from its nearest draw as the first of these quantiles of the draws' own
# distances, plus so many gaps between the two, and this much more in the frame.
QUANTILES, GAPS, NEIGHBOUR_SLACK = (0.5, 0.9), 2.0, 0.5
# A mode with a thousandth of the mass, and the draws' own width, lies this many nats below them.
# The height of a point in it varies by a few standard deviations of their own.
LIGHT_MODE_NATS, HEIGHT_SIGMAS = 7.0, 2.0
HEAVY_NATS = 4.0  # A place this far above the floor may hold more than a trace of the mass.
# Walkers in a tail spread this many times as far as the draws, and lie within so many such spreads.
TAIL_WIDTH, TAIL_DISTANCE = 3.0, 6.0
# A valley is sought along so many coordinates, at so many points each, and is at least this deep.
VALLEY_LINES, VALLEY_POINTS, VALLEY_NATS = 4, 6, 4.0
RARE_SHARE = 0.01  # Of the draws, that may have an integer as far out as a rare one.
SAME_WAY = 0.5  # Of one point's offset from the draws, for another to count as out the same way.


class Barrier(NamedTuple):
    """A place along one coordinate that parts a lead from the draws, and the lead's side of it."""

    column: int
    place: float
    side: float

    def beyond(self, posterior: Posterior) -> Posterior:
        """Return π on that side, and zero on the other."""

        def evaluate(x: Array) -> Array:
            is_beyond = self.side * (x[:, self.column] - self.place) > 0
            logp = np.full(len(x), -np.inf)
            logp[is_beyond] = posterior.evaluate(x[is_beyond])
            return logp

        return replace(posterior, evaluate=evaluate)


class Territory:
    """The draws, a frame for them, and how low a point can be and still stand for mass.

    Parameters
    ----------
    others : Walkers
        More draws, which show how far from the first ones a new draw may fall.

    Attributes
    ----------
    slope : float or None
        The draws' mean squared gradient in the frame, if walkers are to use one.
    """

    def __init__(self, posterior: Posterior, draws: Walkers, others: Walkers) -> None:
        self.posterior, self.draws = posterior, draws
        gradients = posterior.value_and_gradient(draws.x)[1] if wants_gradient(posterior) else None
        self.frame = fit_frame(posterior, draws.x, gradients)
        self.slope = None if gradients is None else float(np.mean(self.frame.pull(gradients) ** 2))
        self.level = float(np.median(draws.logp))
        self.floor = self.level - LIGHT_MODE_NATS - HEIGHT_SIGMAS * float(draws.logp.std())
        x, logp = Walkers.joined([draws, others])
        low, high = x.min(axis=0), x.max(axis=0)
        sigmas = np.sqrt(2 * np.log(posterior.size / CHANCE_BEYOND))
        margin = max(LEAST_MARGIN, sigmas / NORMAL_RANGE - 0.5) * np.maximum(
            high - low, self.frame.scale
        )
        self._low, self._high = low - margin, high + margin
        self._ceiling = logp.max() + (logp.max() - self.level) / 2 + 1
        self._z = self._whitened(draws.x)
        usual, far = np.quantile(self.distance(others.x), QUANTILES)
        self._reach = usual + GAPS * (far - usual) + NEIGHBOUR_SLACK
        self._z, self._seen = self._whitened(x), x

    def _whitened(self, x: Array) -> Array:
        return self.frame.whiten(x - self.frame.mean)

    def distance(self, x: Array) -> Array:
        """Return how far each row is from its nearest draw, in the frame."""
        z = self._whitened(x)
        squares = (z**2).sum(axis=1)[:, None] + (self._z**2).sum(axis=1) - 2 * z @ self._z.T
        return np.sqrt(squares.min(axis=1).clip(min=0))

    def is_beyond(self, x: Array) -> Array:
        """Mark the coordinates of each row that lie well outside the draws' range."""
        return (x < self._low) | (x > self._high)

    def covers(self, x: Array) -> Array:
        """Say which rows are among the draws."""
        return ~self.is_beyond(x).any(axis=1) & (self.distance(x) < self._reach)

    def holds(self, walkers: Walkers) -> Array:
        """Say which walkers are among the draws, and not on a spike that those never stand on."""
        return self.covers(walkers.x) & (walkers.logp < self._ceiling)

    def valley(self, x: Array) -> Barrier | None:
        """Find where π dips on the way to the draws, along a coordinate in which x stands apart."""
        offsets = self._seen - x
        nearest = offsets[np.abs(offsets).argmin(axis=0), np.arange(len(x))]
        for column in np.argsort(-np.abs(nearest) / self.frame.scale)[:VALLEY_LINES]:
            line = np.tile(x, (VALLEY_POINTS, 1))
            line[:, column] += np.linspace(0, nearest[column], VALLEY_POINTS)
            logp = self.posterior.log_density(self.posterior.space.rounded(line))
            if logp.min() < min(logp[0], logp[-1]) - VALLEY_NATS:
                return Barrier(column, line[logp.argmin(), column], -np.sign(nearest[column]))
        return None

    def rare_integer(self, x: Array) -> Barrier | None:
        """Find the integer in which x lies farthest out, if the draws seldom go so far."""
        seen, x = np.rint(self._seen), np.rint(x)
        share = np.minimum((seen <= x).mean(axis=0), (seen >= x).mean(axis=0))
        is_rare = self.posterior.space.is_integer & (share < RARE_SHARE)
        offsets = is_rare * (x - self.frame.mean) / self.frame.scale
        column = int(np.abs(offsets).argmax())
        side = np.sign(offsets[column])
        return Barrier(column, x[column] - side / 2, side) if is_rare.any() else None

    def adjoins(self, walkers: Walkers) -> bool:
        """Say whether a cloud as high as the draws is spread out towards them, as in a tail."""
        theirs = self._whitened(walkers.x)
        direction = theirs.mean(axis=0) / np.linalg.norm(theirs.mean(axis=0))
        along, own = theirs @ direction, self._z @ direction
        least_spread = max(TAIL_WIDTH * own.std(), (along.mean() - own.mean()) / TAIL_DISTANCE)
        return bool(
            along.std() > least_spread and self.floor < np.median(walkers.logp) < self._ceiling
        )

    def differences(self, x: Array) -> Array:
        """Mark the coordinates in which a point most stands apart from the draws."""
        offsets = np.abs(x - self.frame.mean) / self.frame.scale
        return offsets >= offsets.max() / 2

    def lies_towards(self, x: Array, others: Array) -> bool:
        """Say whether another point is well out on the same side, wherever x stands apart."""
        apart = self.differences(x)
        shares = (others - self.frame.mean)[:, apart] / (x - self.frame.mean)[apart]
        return bool((shares > SAME_WAY).all(axis=1).any())
