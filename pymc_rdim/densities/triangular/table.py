"""A tabulated mass function for discrete coordinates."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_rdim.numerics import Array, Rng
from pymc_rdim.storage import stored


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
        parts = self.marginals[np.arange(len(self.lowest)), index] * (index == offsets)
        codes = row_codes(index + self.lowest)
        match = self._codes.searchsorted(codes).clip(max=len(self.masses) - 1)
        is_listed = (self._codes[match] == codes) & (index == offsets).all(axis=1)
        with np.errstate(divide="ignore"):
            unlisted = np.log(parts).sum(axis=1) + np.log1p(-self.masses.sum())
            return np.logaddexp(unlisted, np.log(self.masses[match] * is_listed))
