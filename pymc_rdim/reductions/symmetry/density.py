"""Coordinates in which a posterior has one labelling, and no mode is cut by a phase's ends.

With k labels, h(x) = base(y) |∂y/∂x| / k!. To make y, the labels are put in order of their keys,
and each gap g is stretched over the whole line, to m log(exp(g / m) − 1) for a margin m. A
draw is relabelled at random, as in Frühwirth-Schnatter's permutation sampler (2001).
"""

from dataclasses import dataclass
from math import factorial, lgamma

import numpy as np

from pymc_rdim.exact.proposals import Density
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.search.peaks.symmetries import Labels
from pymc_rdim.storage import stored

TINY = 1e-16  # Keeps a tie between keys, or a phase at its very end, at a finite place.
COORDINATE_SECONDS = 1e-7  # To map one key or phase.


def on_torus(logits: Array) -> Array:
    """Return how far along its interval each logit lies."""
    return 0.5 + np.tanh(logits / 2) / 2


@stored("Chart")
@dataclass(frozen=True, eq=False)
class Symmetry:
    """A map from x to y that takes every relabelling of a point to the same place.

    Attributes
    ----------
    margins : array
        The wall between two ordered keys is moved to −∞, by stretching gaps under about this size.
    phases : array
        Logits of intervals whose ends meet. They span a torus, of side one.
    shear, turns : array
        The torus is mapped to itself by this integer matrix, and then rotated.
    """

    labels: Labels | None
    margins: Array
    phases: Array
    shear: Array
    turns: Array

    @property
    def copies(self) -> int:
        """The number of labellings."""
        return factorial(len(self.margins) + 1)

    @property
    def log_copies(self) -> float:
        """The log of the number of labellings."""
        return lgamma(len(self.margins) + 2)

    def forward(self, x: Array) -> tuple[Array, Array]:
        """Return y, and the log of a density at x over its image's at y."""
        y = x.copy() if self.labels is None else self.labels.ordered(x)
        log_ratio = self._rotate(y, self.shear, self.turns) - self.log_copies
        if self.labels is not None:
            keys = self.labels.keys
            gaps = np.maximum(np.diff(y[:, keys]) / self.margins, TINY)
            log_slopes = np.log(-np.expm1(-gaps))
            y[:, keys[1:]] += self.margins * log_slopes
            log_ratio -= log_slopes.sum(axis=1)
        return y, log_ratio

    def backward(self, y: Array) -> tuple[Array, Array]:
        """Return the x whose labels are in order, and the same log ratio."""
        x = y.copy()
        inverse = np.rint(np.linalg.inv(self.shear))
        log_ratio = -self._rotate(x, inverse, -self.turns @ inverse) - self.log_copies
        if self.labels is not None:
            keys = self.labels.keys
            for below, key, margin in zip(keys[:-1], keys[1:], self.margins, strict=True):
                gap = (x[:, key] - x[:, below]) / margin
                x[:, key] = x[:, below] + margin * np.logaddexp(0, gap)
                log_ratio += np.logaddexp(0, -gap)
        return x, log_ratio

    def shuffled(self, x: Array, rng: Rng) -> Array:
        """Relabel each row at random."""
        orders = rng.random((len(x), len(self.margins) + 1)).argsort(axis=1)
        return x if self.labels is None else self.labels.permuted(x, orders)

    def _rotate(self, x: Array, shear: Array, turns: Array) -> Array:
        """Rotate the phases in place; return the log Jacobian."""
        old = x[:, self.phases]
        share = ((on_torus(old) @ shear + turns) % 1).clip(TINY, 1 - TINY)
        x[:, self.phases] = np.log(share) - np.log1p(-share)
        log_slopes = -np.logaddexp(0, old) - np.logaddexp(0, -old) - np.log(share * (1 - share))
        return log_slopes.sum(axis=1)


@stored("Charted", symmetry="chart")
@dataclass(frozen=True, eq=False)
class Symmetrised(Density):
    """A density in a symmetry's coordinates, shared equally among the labellings."""

    kind = "symmetric"

    base: Density
    symmetry: Symmetry

    @property
    def cost(self) -> float:
        """A rough count of seconds to evaluate one point."""
        mapped = len(self.symmetry.margins) + len(self.symmetry.phases)
        return self.base.cost + COORDINATE_SECONDS * mapped

    def sample(self, rng: Rng, size: int) -> Array:
        """Return independent draws, one in each row."""
        ordered, _ = self.symmetry.backward(self.base.sample(rng, size))
        return self.symmetry.shuffled(ordered, rng)

    def log_density(self, x: Array) -> Array:
        """Return the log density of each row."""
        y, log_ratio = self.symmetry.forward(x)
        return self.base.log_density(y) + log_ratio
