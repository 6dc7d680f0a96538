"""The mass of a density in a few dimensions, and draws from it, by the midpoint rule."""

import numpy as np
from scipy.special import logsumexp, softmax


def cells(lower, upper, count):
    """Return the midpoints of equal cells, so that a wall at either end is met exactly."""
    return lower + (np.arange(count) + 0.5) * (upper - lower) / count


class Quadrature:
    """A density on a grid. An axis of integers is enumerated; any other is made by `cells`."""

    def __init__(self, log_density, *axes):
        self.axes = axes
        self.widths = [axis[1] - axis[0] for axis in axes]
        self.log_heights = log_density(*np.meshgrid(*axes, indexing="ij", sparse=True))
        self.log_mass = float(logsumexp(self.log_heights) + np.log(self.widths).sum())

    def draw(self, rng, n):
        """Return n draws for each axis."""
        chosen = rng.choice(self.log_heights.size, n, p=softmax(self.log_heights.ravel()))
        indices = np.unravel_index(chosen, self.log_heights.shape)
        return [
            axis[index] + (0 if axis.dtype.kind == "i" else width * rng.uniform(-0.5, 0.5, n))
            for axis, width, index in zip(self.axes, self.widths, indices, strict=True)
        ]
