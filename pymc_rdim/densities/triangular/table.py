"""A tabulated mass function for discrete coordinates, and its fit.

    h(k) = mass of k, if it is listed  +  (1 − Σ listed masses) · Π marginalⱼ(kⱼ).

The configurations that were seen only once say how much mass to leave unlisted (Good, 1953).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_rdim.exact.target.rough_prior import RoughPrior
from pymc_rdim.numerics import Array, Rng, effective_size
from pymc_rdim.storage import stored

MAX_LEVELS = 256  # An integer that ranges over more values is treated as continuous.
MARGIN = 3  # Values past those seen, with half their range, unless the prior gives the ends.
# Spread evenly over all values, in each marginal and in all together. It is spent on wasted trials.
FLOOR, TOTAL_FLOOR = 0.02, 0.1
BLUR = 1, 2, 3, 2, 1  # Shares a value's mass with its neighbours, more so if few points were seen.
SEEN_ONCE = 2.5  # A configuration with fewer effective points than this.
UNLISTED = 0.05, 0.99  # Limits on the marginals' share. For one coordinate, they are all it needs.


def row_codes(values: Array) -> Array:
    """Hash rows of integers, so that equal rows can be found by sorting."""
    multipliers = np.random.PCG64(0).random_raw(values.shape[1]) | np.uint64(1)
    return values.astype(np.int64).view(np.uint64) @ multipliers


@stored("Table")
@dataclass(frozen=True, eq=False)
class Table:
    """Listed configurations, mixed with independent marginals that cover the unlisted ones.

    Attributes
    ----------
    configurations, masses
        Rows of integers, sorted by `row_codes`, and their probabilities, which sum to under one.
    lowest, marginals
        ``marginals[j, k]`` is the probability that coordinate j equals ``lowest[j] + k``.
    """

    configurations: Array
    masses: Array
    lowest: Array
    marginals: Array

    @cached_property
    def _codes(self) -> Array:
        return row_codes(self.configurations)

    def sample(self, rng: Rng, size: int) -> Array:
        """Return rows of integers."""
        columns = [rng.choice(len(row), size, p=row) for row in self.marginals]
        values = self.lowest + np.column_stack(columns)
        choice = np.cumsum(self.masses).searchsorted(rng.random(size))
        listed = choice < len(self.masses)
        values[listed] = self.configurations[choice[listed]]
        return values

    def log_mass(self, values: Array) -> Array:
        """Return the log probability of rows of integers."""
        offsets = values - self.lowest
        index = offsets.clip(0, self.marginals.shape[1] - 1).astype(np.intp)
        in_range = index == offsets
        parts = np.where(in_range, self.marginals[np.arange(len(self.lowest)), index], 0.0)
        codes = row_codes(index + self.lowest)
        match = self._codes.searchsorted(codes).clip(max=len(self.masses) - 1)
        is_listed = (self._codes[match] == codes) & in_range.all(axis=1)
        with np.errstate(divide="ignore"):
            unlisted = np.log(parts).sum(axis=1) + np.log1p(-self.masses.sum())
            return np.logaddexp(unlisted, np.log(np.where(is_listed, self.masses[match], 0.0)))


def fit_table(prior: RoughPrior, values: Array, weights: Array) -> Table:
    """Fit a table to weighted rows of integers, whose prior this is."""
    lowest, highest = _ranges(prior, values)
    widths = (highest - lowest + 1).astype(int)
    marginals = np.zeros((len(widths), widths.max()))
    floor, count = min(FLOOR, TOTAL_FLOOR / len(widths)), effective_size(weights)
    for row, column, width in zip(marginals, (values - lowest).T, widths, strict=True):
        seen = np.bincount(column.astype(int), weights, width)
        smooth = np.convolve(np.pad(seen, len(BLUR) // 2), BLUR, "valid")
        blurred = min(0.5, np.count_nonzero(seen) / count)
        row[:width] = (1 - blurred) * seen + blurred * smooth / smooth.sum() + floor / width
        row /= row.sum()
    _, first, labels = np.unique(row_codes(values), return_index=True, return_inverse=True)
    masses = np.bincount(labels, weights)
    is_rare = masses**2 < SEEN_ONCE * np.bincount(labels, weights**2)
    least, most = UNLISTED
    # Twice Good's estimate, as too little envelope does more harm than too much.
    unlisted = min(least + 2 * masses[is_rare].sum(), most) if len(widths) > 1 else most
    return Table(values[first], (1 - unlisted) * masses, lowest, marginals)


def _ranges(prior: RoughPrior, values: Array) -> tuple[Array, Array]:
    """Return the lowest and the highest value to tabulate, for each column."""
    lowest, highest = values.min(axis=0), values.max(axis=0)
    has_ends = prior.boxed & (prior.scale < MAX_LEVELS)
    first, last = np.ceil(prior.centre - prior.scale), np.floor(prior.centre + prior.scale)
    margin = MARGIN + (highest - lowest) // 2
    return (
        np.where(has_ends, np.minimum(lowest, first), lowest - margin),
        np.where(has_ends, np.maximum(highest, last), highest + margin),
    )
