"""Frames: linear coordinates in which a posterior is close to a standard normal."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pymc_rdim.numerics import Array
from pymc_rdim.storage import stored

SHORTEST_AXIS = 1e-14  # A singular covariance still needs an inverse.


class Frame(Protocol):
    """The map x = mean + A z. There is one A for all rows, or one for each row."""

    @property
    def mean(self) -> Array:
        """Where z is zero."""

    @property
    def log_volume(self) -> Array | float:
        """The log determinant of A."""

    def stretch(self, z: Array) -> Array:
        """Return A z for each row."""

    def whiten(self, offset: Array) -> Array:
        """Undo `stretch`."""

    def pull(self, gradient: Array) -> Array:
        """Return Aᵀ g for each row: a gradient in x as one in z."""


def log_standard_normal(z: Array) -> Array:
    """Return the log density of each row."""
    return -0.5 * (np.einsum("ij,ij->i", z, z) + z.shape[1] * np.log(2 * np.pi))


@stored("Ellipsoid")
@dataclass(frozen=True, eq=False)
class Ellipsoid:
    """A frame that stretches orthonormal ``axes`` by ``lengths``, then coordinates by ``scale``."""

    mean: Array
    scale: Array
    axes: Array
    lengths: Array

    @classmethod
    def from_root(cls, mean: Array, root: Array) -> "Ellipsoid":
        """Build one from any square root of a covariance."""
        scale = np.linalg.norm(root, axis=1)
        axes, lengths, _ = np.linalg.svd(root / scale[:, None])
        return cls(mean, scale, axes, np.maximum(lengths, SHORTEST_AXIS))

    @classmethod
    def upright(cls, mean: Array, scale: Array) -> "Ellipsoid":
        """Build one with no correlations."""
        return cls(mean, scale, np.empty((len(mean), 0)), np.empty(0))

    @property
    def log_volume(self) -> float:
        """The log determinant of the map."""
        return float(np.log(self.scale).sum() + np.log(self.lengths).sum())

    @property
    def conditional_scale(self) -> Array:
        """Each coordinate's standard deviation, given all the others."""
        return self.scale / np.sqrt(1 + self.axes**2 @ (self.lengths**-2 - 1))

    def _along_axes(self, z: Array, lengths: Array) -> Array:
        return z + ((z @ self.axes) * (lengths - 1)) @ self.axes.T

    def acceleration(self, gradient: Array) -> Array:
        """Return the covariance times each gradient: `pull` and then `stretch`, in one pass."""
        return self.scale * self._along_axes(gradient * self.scale, self.lengths**2)

    def slope(self, offset: Array) -> Array:
        """Undo `acceleration`: return minus the gradient of the frame's own normal density."""
        return self._along_axes(offset / self.scale, self.lengths**-2) / self.scale

    def stretch(self, z: Array) -> Array:
        """Return offsets from the mean for rows of standard coordinates."""
        return self.scale * self._along_axes(z, self.lengths)

    def whiten(self, offset: Array) -> Array:
        """Undo `stretch`."""
        return self._along_axes(offset / self.scale, 1 / self.lengths)

    def pull(self, gradient: Array) -> Array:
        """Return gradients in standard coordinates."""
        return self._along_axes(gradient * self.scale, self.lengths)
