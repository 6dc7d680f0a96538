"""Coordinates in which a posterior has one labelling, and no mode is cut by a phase's ends."""

from dataclasses import dataclass
from math import lgamma

import numpy as np

from pymc_rdim.densities.mixture import Density
from pymc_rdim.numerics import Array, Rng

TINY = 1e-16


def on_torus(logits: Array) -> Array:
    """Return how far along its interval each logit lies."""
    return 0.5 + np.tanh(logits / 2) / 2


@dataclass(frozen=True, eq=False)
class Labels:
    """Exchangeable labels, put in order by the coordinates in the first column of ``members``.

    Attributes
    ----------
    members : array
        Each label's coordinates, in a row. Those past the vector's end are the implied ones.
    implied : array
        Each row gives, from the vector, the last entry of a simplex, which it does not hold.
    """

    members: Array
    implied: Array

    @property
    def keys(self) -> Array:
        """The coordinate by which each label is ranked."""
        return self.members[:, 0]

    def permuted(self, x: Array, order: Array) -> Array:
        """Relabel by one order, or by one for each row. The map is linear and keeps volumes."""
        full = np.hstack([x, x @ self.implied.T])
        full[:, self.members] = full[np.arange(len(x))[:, None, None], self.members[order]]
        return full[:, : x.shape[1]]

    def ordered(self, x: Array) -> Array:
        """Relabel each row so that its keys rise."""
        return self.permuted(x, x[:, self.keys].argsort(axis=1))


@dataclass(frozen=True, eq=False)
class Chart:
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
    def log_copies(self) -> float:
        """The log of the number of labellings."""
        return lgamma(len(self.margins) + 2)

    def forward(self, x: Array) -> tuple[Array, Array]:
        """Return y, and the log of a density at x over its image's at y."""
        y = x.copy() if self.labels is None else self.labels.ordered(x)
        log_ratio = self._rotate(y, self.shear, self.turns) - self.log_copies
        if self.labels is not None:
            keys = self.labels.keys
            log_slopes = np.log(-np.expm1(-np.maximum(np.diff(y[:, keys]) / self.margins, TINY)))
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


@dataclass(frozen=True, eq=False)
class Charted:
    """A density in a chart's coordinates, shared equally among the labellings."""

    base: Density
    chart: Chart

    @property
    def cost(self) -> float:
        """A rough count of seconds to evaluate one point."""
        return self.base.cost + 1e-7 * (len(self.chart.margins) + len(self.chart.phases))

    def sample(self, rng: Rng, size: int) -> Array:
        """Return independent draws, one in each row."""
        return self.chart.shuffled(self.chart.backward(self.base.sample(rng, size))[0], rng)

    def log_density(self, x: Array) -> Array:
        """Return the log density of each row."""
        y, log_ratio = self.chart.forward(x)
        return self.base.log_density(y) + log_ratio
