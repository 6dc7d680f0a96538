"""A block's envelope given the other variables v: x = m(v) + s(v) · (u − centre) / scale.

u is a draw from one fixed base density. m and log s are sparse regressions on features of v, fitted
to the locations and scales that were measured while tuning.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pymc_rdim.densities.basis import features as kinds
from pymc_rdim.densities.basis.features import ONE, Atoms, Regression, atom, coordinate_of
from pymc_rdim.densities.basis.regression import least_squares, select
from pymc_rdim.densities.triangular.density import MAX_LOG_SCALE
from pymc_rdim.exact.block import BlockEnvelope, Warp
from pymc_rdim.numerics import Array

SUMMARISED_SIZE = 3  # A vector longer than this also gives its mean and spread as inputs.
TINY = 1e-300  # Keeps the log of a constant vector's spread finite.
# Curves are tried in the inputs with the strongest slopes, and in the last: the summaries.
STRONGEST_INPUTS, LAST_INPUTS = 4, 6
GATES = (kinds.LINEAR, *kinds.STEPS[1:-1])  # Few measurements lie past the outer steps.
MOST_FEATURES, MEASUREMENTS_PER_FEATURE = 30, 6


@dataclass(frozen=True, eq=False)
class MovingEnvelope:
    """A block's envelope, moved and stretched by regressions on the other variables."""

    envelope: BlockEnvelope
    centre: Array
    scale: Array
    input_centre: Array | None = None
    input_scale: Array | None = None
    location: Regression | None = None
    log_scale: Regression | None = None

    @staticmethod
    def summarise(others: Sequence[Array]) -> Array:
        """Flatten the others, adding each vector's mean and log spread for hyperparameters."""
        vectors = [value for value in others if value.size > SUMMARISED_SIZE]
        summaries = [[v.mean(), 0.5 * np.log(v.var() + TINY)] for v in vectors]
        return np.concatenate([*(value.ravel() for value in others), *summaries], dtype=float)

    def warp(self, others: Sequence[Array]) -> Warp:
        """Return the map for these values of the others."""
        if self.location is None or self.log_scale is None:
            return Warp(self.centre, self.scale, self.centre, self.scale)
        atoms = Atoms(((self.summarise(others) - self.input_centre) / self.input_scale)[:, None])
        stretch = self.log_scale(atoms)[:, 0] - np.log(self.scale)
        scale = self.scale * np.exp(stretch.clip(-MAX_LOG_SCALE, MAX_LOG_SCALE))
        return Warp(self.centre, self.scale, self.location(atoms)[:, 0], scale)

    def regressed(
        self, others: Sequence[Sequence[Array]], warps: Sequence[Warp]
    ) -> "MovingEnvelope":
        """Return it with regressions fitted to the maps that suited these values of the others."""
        inputs = np.array([self.summarise(values) for values in others])
        centre, scale = inputs.mean(axis=0), inputs.std(axis=0)
        scale = np.where(scale > 0, scale, np.inf)
        atoms = Atoms(np.ascontiguousarray(((inputs - centre) / scale).T))
        locations = np.array([warp.location for warp in warps]).T
        log_scales = np.log([warp.scale for warp in warps]).T
        return replace(
            self,
            input_centre=centre,
            input_scale=scale,
            location=_sparse_fit(atoms, locations, np.exp(-2 * log_scales)),
            log_scale=_sparse_fit(atoms, log_scales, np.ones_like(log_scales)),
        )


def _sparse_fit(atoms: Atoms, targets: Array, precisions: Array) -> Regression:
    """Regress each target on all inputs linearly, and on curves of the most relevant few."""
    count, inputs = targets.shape[1], range(len(atoms.standard))
    most = min(MOST_FEATURES, count // MEASUREMENTS_PER_FEATURE)
    linear = [(ONE, ONE), *((atom(i, kinds.LINEAR), ONE) for i in inputs)]
    linear_features = atoms.features(np.array(linear))
    columns: dict[tuple[int, int], Array] = {}
    for row, (target, precision) in enumerate(zip(targets, precisions, strict=True)):
        weights = precision / precision.sum()
        # The first feature is the constant.
        strongest = select(linear_features, target, weights, 1, count, STRONGEST_INPUTS)[1:] - 1
        pairs = linear + _curves(np.union1d(strongest, inputs[-LAST_INPUTS:]).tolist())
        features = atoms.features(np.array(pairs))
        chosen = select(features, target, weights, 1, count, most)
        coefficients = least_squares(features[chosen], target, weights)
        for index, value in zip(chosen, coefficients, strict=True):
            columns.setdefault(pairs[index], np.zeros(len(targets)))[row] = value
    return Regression(np.array(list(columns)), np.column_stack(list(columns.values())))


def _curves(inputs: list[int]) -> list[tuple[int, int]]:
    """Return curves in each of these inputs, and each one's slope gated by the others."""
    shapes = (kinds.SQUARE, *kinds.BENDS, *kinds.STEPS)
    gates = [atom(i, kind) for i in inputs for kind in GATES]
    curves = [(atom(i, kind), ONE) for i in inputs for kind in shapes]
    gated = [(atom(i, kinds.LINEAR), g) for i in inputs for g in gates if coordinate_of(g) != i]
    return curves + gated
