"""Where a chain's draws go, told from a few hundred of them."""

import numpy as np

from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.tuner import fit_frame, wants_gradient
from pymc_rdim.numerics import Array

MARGIN = 0.5  # Of a coordinate's range. For a normal, that ends five standard deviations out.
# A point may be this many times as far from its nearest draw as any draw is, and this much more.
NEIGHBOUR_FACTOR, NEIGHBOUR_SLACK = 1.3, 1.0
# A mode with a thousandth of the mass, and the draws' own width, lies this many nats below them. The
# height of a point in it varies by a few standard deviations of their own.
LIGHT_MODE_NATS, HEIGHT_SIGMAS = 7.0, 2.0


class Territory:
    """The draws, a frame for them, and how low a point can be and still stand for mass.

    Attributes
    ----------
    slope : float or None
        The draws' mean squared gradient in the frame, if walkers are to use one.
    """

    def __init__(self, posterior: Posterior, draws: Walkers) -> None:
        self.posterior, self.draws = posterior, draws
        gradients = posterior.value_and_gradient(draws.x)[1] if wants_gradient(posterior) else None
        self.frame = fit_frame(posterior, draws.x, gradients)
        self.slope = None if gradients is None else float(np.mean(self.frame.pull(gradients) ** 2))
        self.level = float(np.median(draws.logp))
        self.floor = self.level - LIGHT_MODE_NATS - HEIGHT_SIGMAS * float(draws.logp.std())
        self._low, self._high = draws.x.min(axis=0), draws.x.max(axis=0)
        self._z = self._whitened(np.unique(draws.x, axis=0))
        apart = self._squared_distances(self._z)
        np.fill_diagonal(apart, np.inf if len(apart) > 1 else 0)
        self._reach = NEIGHBOUR_FACTOR * np.sqrt(apart.min(axis=1).max()) + NEIGHBOUR_SLACK

    def _whitened(self, x: Array) -> Array:
        return self.frame.whiten(x - self.frame.mean)

    def _squared_distances(self, z: Array) -> Array:
        squares = (z**2).sum(axis=1)[:, None] + (self._z**2).sum(axis=1)
        return np.maximum(squares - 2 * z @ self._z.T, 0)

    def distance(self, x: Array) -> Array:
        """Return how far each row is from its nearest draw, in the frame."""
        return np.sqrt(self._squared_distances(self._whitened(x)).min(axis=1))

    def departure(self, x: Array) -> Array:
        """Return how far each coordinate is outside the draws' range, in units of that range."""
        width = np.maximum(self._high - self._low, self.frame.scale)
        return np.maximum(self._low - x, x - self._high) / width

    def holds(self, x: Array) -> Array:
        """Say which rows are among the draws."""
        return (self.departure(x).max(axis=1) < MARGIN) & (self.distance(x) < self._reach)

    def differences(self, x: Array) -> Array:
        """Mark the coordinates in which a point most stands apart from the draws."""
        offsets = np.abs(x - self.frame.mean) / self.frame.scale
        return offsets >= offsets.max() / 2
