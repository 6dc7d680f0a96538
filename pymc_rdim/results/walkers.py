"""Whether the walkers of a hybrid chain have mixed.

A chain records its walkers one after another, in blocks. Once it has many blocks, every stretch of
it holds every walker, so R-hat and the ESS look sound even if no walker ever leaves its own place.

So each walker's draws are cut into a few consecutive batches, for an analysis of variance of the
batch means:

    F = mean square between walkers / mean square between the batches of one walker.

F is about 1 if walkers forget where they were. If they do not, it grows with the run's length.
"""

import numpy as np
import scipy

from pymc_rdim.numerics import Array

BATCHES = 4  # So few that a batch outlasts the autocorrelation of a walker that does mix.
ALLOWANCE = 2.5  # Correlated batches raise F by this much where a walker has three effective draws.
FALSE_ALARM = 1e-4  # For a whole run, however many coordinates it has.


class Batches:
    """The batches of every walker, given the walker behind each (chain, draw).

    Walkers may have unequal numbers of draws, as in a run that was thinned or sliced.
    """

    def __init__(self, walker: Array) -> None:
        chain = np.indices(walker.shape)[0]
        owner = (chain * (walker.max() + 1) + walker).ravel()
        self._order = np.argsort(owner, kind="stable")
        _, firsts, lengths = np.unique(owner[self._order], return_index=True, return_counts=True)
        cuts = firsts[:, None] + lengths[:, None] * np.arange(BATCHES) // BATCHES
        self._walker_starts, self._batch_starts = firsts, np.unique(cuts)
        self._between_df = len(firsts) - 1
        self._within_df = len(self._batch_starts) - len(firsts)

    def variance_ratio(self, x: Array) -> Array:
        """Return F for each column of (draw, coordinate)."""
        x = (x - x.mean(axis=0))[self._order]
        between = _sum_of_squares(x, self._walker_starts)
        within = np.abs(_sum_of_squares(x, self._batch_starts) - between)
        return (between / self._between_df) / (within / self._within_df)

    def limit(self, tests: int) -> float:
        """Return the F that walkers which mix pass in none of so many tests."""
        chance = FALSE_ALARM / tests
        return float(ALLOWANCE * scipy.stats.f.isf(chance, self._between_df, self._within_df))


def _sum_of_squares(x: Array, starts: Array) -> Array:
    """Return Σ n·mean² over the stretches of rows that begin at ``starts``."""
    counts = np.diff(starts, append=len(x))
    return (np.add.reduceat(x, starts) ** 2 / counts[:, None]).sum(axis=0)
