"""Tabulated one-dimensional densities, for the skew and tails of standardised residuals.

A residual is r = 2 sinh(s), and the log density of s is linear between the nodes of an even grid.
So each cell is a truncated exponential, which is integrated and inverted exactly.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from pymc_rdim.numerics import Array, Rng, log_sum_exp
from pymc_rdim.storage import stored

# The grid is part of the file format. In r it is fine in the bulk, and reaches ±54.
REACH, CELLS = 4.0, 64
STEP = 2 * REACH / CELLS
GRID = np.linspace(-REACH, REACH, CELLS + 1)
NODES = 2 * np.sinh(GRID)
LOG_STRETCH = np.log(2 * np.cosh(GRID))  # log dr/ds.

FLOOR_DECAY = 1.5  # The tail that is mixed in is like a Student-t's with these degrees of freedom.
LEAST_SLOPE = 1e-300  # Gives a level cell its limit, in place of 0 / 0.


@stored("Shapes")
@dataclass(frozen=True, eq=False)
class Shapes:
    """One density for each row of ``table``, which holds the log density of s at the grid.

    It is linear between the nodes, and falls with slope one outside, a Cauchy tail in r.
    """

    table: Array

    @classmethod
    def with_floor(cls, log_values: Array, share: float) -> "Shapes":
        """Normalise log densities of s, after mixing in this share of a heavy tail."""
        floor = -FLOOR_DECAY * LOG_STRETCH
        log_values = log_values - log_sum_exp(log_values, axis=1)[:, None]
        table = np.logaddexp(log_values, np.log(share) + floor - log_sum_exp(floor))
        return cls(table - np.log(cls(table)._masses.sum(axis=1, keepdims=True)))

    @cached_property
    def _masses(self) -> Array:
        """The mass of the lower tail, of each cell, and of the upper tail."""
        values = np.exp(self.table)
        inside = STEP * values[:, :-1] * scipy.special.exprel(np.diff(self.table))
        return np.column_stack([values[:, 0], inside, values[:, -1]])

    @cached_property
    def _edges(self) -> Array:
        """The cumulative masses of all rows, end to end, so that one search serves them all."""
        cumulative = np.cumsum(self._masses, axis=1).clip(max=1)
        return (cumulative + np.arange(len(self.table))[:, None]).ravel()

    def sample(self, rng: Rng, size: int) -> Array:
        """Return draws with shape (density, draw)."""
        rows = np.arange(len(self.table))[:, None]
        positions = rng.random((len(rows), size)) + rows
        # The tails are cells −1 and CELLS.
        cells = (self._edges.searchsorted(positions) - rows * (CELLS + 2)).clip(0, CELLS + 1) - 1
        inner = cells.clip(0, CELLS - 1)
        slope = np.take_along_axis(np.diff(self.table) + LEAST_SLOPE, inner, axis=1)
        uniform = rng.random(cells.shape)
        s = GRID[inner] + STEP * np.log1p(uniform * np.expm1(slope)) / slope
        outside = cells != inner
        s[outside] = np.sign(cells[outside]) * (REACH - np.log1p(-uniform[outside]))
        return 2 * np.sinh(s)

    def log_density(self, residuals: Array) -> Array:
        """Return the log densities of residuals with shape (density, draw)."""
        stretch = np.sqrt(2**2 + residuals**2)
        s = np.copysign(np.log((np.abs(residuals) + stretch) / 2), residuals)
        position = (np.nan_to_num(s).clip(-REACH, REACH) + REACH) / STEP
        cells = np.minimum(position.astype(np.intp), CELLS - 1)
        flat = cells + (CELLS + 1) * np.arange(len(self.table))[:, None]
        low, high = self.table.take(flat), self.table.take(flat + 1)
        tail = np.maximum(np.abs(s) - REACH, 0)
        return low + (position - cells) * (high - low) - tail - np.log(stretch)
