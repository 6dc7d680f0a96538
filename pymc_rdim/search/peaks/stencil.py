"""A gradient and a Hessian from values alone, at the fewest points that fix a quadratic.

With r(v) = f(x + v) − f(x), and steps a₁ … a_d as the units of length,

    gᵢ = (r(aᵢ) − r(−aᵢ)) / 2,   Hᵢᵢ = r(aᵢ) + r(−aᵢ),   Hᵢⱼ = r(aᵢ + aⱼ) − r(aᵢ) − r(aⱼ).

That takes d (d + 3) / 2 points beside x, and is exact if f is quadratic.
"""

from typing import NamedTuple

import numpy as np

from pymc_rdim.numerics import Array


def stencil(steps: Array) -> Array:
    """Return the offsets aᵢ, then −aᵢ, then aᵢ + aⱼ for i < j. Steps and offsets are rows."""
    left, right = np.triu_indices(steps.shape[-2], 1)
    return np.concatenate([steps, -steps, steps[..., left, :] + steps[..., right, :]], axis=-2)


class Rises(NamedTuple):
    """The values of r at the stencil's three kinds of offset, along the last axis."""

    forward: Array
    backward: Array
    corners: Array

    @classmethod
    def split(cls, rises: Array, size: int) -> "Rises":
        """Name the parts of rises that are in the stencil's order."""
        return cls(*np.split(rises, [size, 2 * size], axis=-1))

    @property
    def gradient(self) -> Array:
        """The central differences."""
        return (self.forward - self.backward) / 2

    @property
    def diagonal(self) -> Array:
        """The second differences along each step."""
        return self.forward + self.backward

    @property
    def hessian(self) -> Array:
        """All the second differences."""
        size = self.forward.shape[-1]
        left, right = np.triu_indices(size, 1)
        mixed = self.corners - self.forward[..., left] - self.forward[..., right]
        hessian = np.empty((*self.forward.shape, size))
        hessian[..., left, right] = hessian[..., right, left] = mixed
        hessian[..., range(size), range(size)] = self.diagonal
        return hessian
