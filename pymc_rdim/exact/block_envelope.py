"""The envelope of a block of variables, which follows the other variables' values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_rdim.densities.features import Atoms, Regression
from pymc_rdim.densities.mixture import Density
from pymc_rdim.densities.triangular.density import MAX_LOG_SCALE
from pymc_rdim.numerics import Array, log_sum_exp

LOWEST_LOG_C = -1e9


@dataclass(frozen=True, eq=False)
class Warp:
    """The map that takes a base density's ``centre`` and ``unit`` to ``location`` and ``scale``."""

    centre: Array
    unit: Array
    location: Array
    scale: Array

    @cached_property
    def log_volume(self) -> float:
        """The log determinant of the map."""
        return float(np.log(self.scale / self.unit).sum())

    def forward(self, u: Array) -> Array:
        """Map points of the base density."""
        return self.location + self.scale / self.unit * (u - self.centre)

    def backward(self, x: Array) -> Array:
        """Undo `forward`."""
        return self.centre + self.unit / self.scale * (x - self.location)


@dataclass(frozen=True, eq=False)
class Conditional:
    """A base density, moved and stretched by regressions on the other variables.

    c is π/h at a few fixed points of the base, times ``exp(offset)``. So it follows the scale of
    π exactly, and like h it never depends on the block's own value. ``population`` holds draws
    from the base, for local moves.
    """

    base: Density
    centre: Array
    scale: Array
    anchors: Array
    population: Array
    offset: float
    needs_walk: bool
    input_centre: Array | None = None
    input_scale: Array | None = None
    location: Regression | None = None
    log_scale: Regression | None = None

    @staticmethod
    def summarise(others: Sequence[Array]) -> Array:
        """Flatten the others, adding each vector's mean and log spread for hyperparameters."""
        vectors = [value for value in others if value.size > 3]
        summaries = [[v.mean(), 0.5 * np.log(v.var() + 1e-300)] for v in vectors]
        return np.concatenate([*(value.ravel() for value in others), *summaries], dtype=float)

    def warp(self, others: Sequence[Array]) -> Warp:
        """Return the map for these values of the others."""
        if self.location is None or self.log_scale is None:
            return Warp(self.centre, self.scale, self.centre, self.scale)
        atoms = Atoms(((self.summarise(others) - self.input_centre) / self.input_scale)[:, None])
        stretch = (self.log_scale(atoms)[:, 0] - np.log(self.scale)).clip(
            -MAX_LOG_SCALE, MAX_LOG_SCALE
        )
        return Warp(
            self.centre, self.scale, self.location(atoms)[:, 0], self.scale * np.exp(stretch)
        )

    @cached_property
    def _log_base_at_anchors(self) -> Array:
        return self.base.log_density(self.anchors) + np.log(len(self.anchors))

    def log_c(self, warp: Warp, anchor_logps: Array) -> float:
        """Return the constant, given log π at the warped anchors."""
        level = log_sum_exp(anchor_logps - self._log_base_at_anchors) + warp.log_volume
        return float(level + self.offset) if np.isfinite(level) else LOWEST_LOG_C
