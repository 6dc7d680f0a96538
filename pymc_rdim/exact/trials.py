"""The inner loop, run ahead of the chain in batches, as its trials do not depend on the state."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_rdim.budgets import Allowance
from pymc_rdim.errors import ModelError
from pymc_rdim.exact.kernels import rejection
from pymc_rdim.exact.proposals import Proposal
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng

# Trials are drawn in blocks, which grow by a share of those so far, up to a size in rows and
# floats.
FIRST_BLOCK, BLOCK_GROWTH = Allowance(0.05, 64, 768), 4
MOST_ROWS, MOST_FLOATS = 2**15, 2**19
# The loop gives up after this many draws' worth of trials in a row, and then an allowance more.
PATIENT_DRAWS, PATIENCE = 50, Allowance(5, 2000, 1e6)
SURE_SHARE = 0.9  # Of the trials that a run is expected to need, this many are sure to be used.
DROUGHT_GROWTH = 8  # While none is kept, a batch is this fraction of the trials so far.


@dataclass(frozen=True)
class InnerLoop:
    """Rejection sampling of min(π, c·h), and the trials that a draw is expected to take."""

    posterior: Posterior
    proposal: Proposal
    log_c: float
    trials_per_draw: float = 1.0


class Kept(NamedTuple):
    """Trials that the inner loop kept, each with a summary of the trials that led up to it."""

    x: Array
    logp: Array
    log_ratio: Array
    log_uniform: Array
    n_trials: Array
    n_nan: Array
    log_ratio_sum: Array


class Trials:
    """An endless stream of kept trials.

    Random numbers are drawn in blocks of fixed sizes, and evaluated only as far as needed, so the
    stream is the same however it is asked for.

    Parameters
    ----------
    least_batch : int
        The fewest trials to evaluate together.
    """

    def __init__(self, loop: InnerLoop, rng: Rng, least_batch: int) -> None:
        self._loop, self._rng, self._least_batch, self._drawn = loop, rng, least_batch, 0
        size = loop.posterior.size
        self._largest_block = int(np.clip(MOST_FLOATS // size, FIRST_BLOCK.least, MOST_ROWS))
        self._smallest_block = min(FIRST_BLOCK.at(loop.proposal.cost), self._largest_block)
        self._patience = PATIENT_DRAWS * loop.trials_per_draw + PATIENCE.at(loop.posterior.cost)
        # Rows that wait to be evaluated, each with its log h and the uniforms of its two tests.
        self._x, self._columns = np.empty((0, size)), np.empty((0, 3))
        # Rows that wait for a kept one to close their run.
        self._log_ratios, self._is_nan = np.empty(0), np.empty(0, bool)
        self._ready: list[Kept] = []

    def take(self, count: int, later: int = 0) -> Kept:
        """Return the next kept trials; ``later`` more are sure to be wanted after them."""
        trials = self._loop.trials_per_draw
        while (missing := count - sum(len(batch.x) for batch in self._ready)) > 0:
            # A draw takes at least one trial, so aiming short of the run's end wastes none.
            left = missing + later
            sure = max(left, SURE_SHARE * trials * (left - 2 * left**0.5))
            wanted = min(sure, trials * (missing + 2 * missing**0.5))
            in_drought = len(self._log_ratios) // DROUGHT_GROWTH
            self._evaluate(int(max(wanted, self._least_batch, in_drought)))
        columns = [np.concatenate(column) for column in zip(*self._ready, strict=True)]
        self._ready = [Kept(*(column[count:] for column in columns))]
        return Kept(*(column[:count] for column in columns))

    def _draw_block(self) -> None:
        size = int(np.clip(self._drawn // BLOCK_GROWTH, self._smallest_block, self._largest_block))
        x, log_h = self._loop.proposal.draw(self._rng, size)
        columns = np.column_stack([log_h, -self._rng.standard_exponential((size, 2))])
        self._x, self._columns = np.vstack([self._x, x]), np.vstack([self._columns, columns])
        self._drawn += size

    def _evaluate(self, count: int) -> None:
        loop, count = self._loop, min(count, self._largest_block)
        while len(self._x) < count:
            self._draw_block()
        x, (log_h, inner, outer) = self._x[:count], self._columns[:count].T
        logp = loop.posterior.raw_log_density(x)
        self._x, self._columns = self._x[count:], self._columns[count:]
        with np.errstate(all="ignore"):
            log_ratio = logp - log_h
        log_ratio[~np.isfinite(log_ratio)] = -np.inf
        kept = np.flatnonzero(rejection.is_kept(log_ratio, loop.log_c, inner))
        ends = np.r_[0, kept + len(self._log_ratios) + 1]
        ratios, nans = np.r_[self._log_ratios, log_ratio], np.r_[self._is_nan, np.isnan(logp)]
        self._log_ratios, self._is_nan = ratios[ends[-1] :], nans[ends[-1] :]
        if kept.size:
            starts, n_trials = ends[:-1], np.diff(ends)
            peak = np.maximum.reduceat(ratios[: ends[-1]], starts)
            sums = np.add.reduceat(np.exp(ratios[: ends[-1]] - np.repeat(peak, n_trials)), starts)
            n_nan = np.add.reduceat(nans[: ends[-1]], starts, dtype=int)
            kept_rows = x[kept], logp[kept], log_ratio[kept], outer[kept]
            self._ready.append(Kept(*kept_rows, n_trials, n_nan, peak + np.log(sums)))
        if len(self._log_ratios) > self._patience:
            raise ModelError(
                f"The inner loop kept none of {len(self._log_ratios):,} trials in a row, of which "
                f"{self._is_nan.sum():,} gave NaN. The envelope misses the posterior, or log_c "
                f"({loop.log_c:.6g}) is far too high. Leave both out to have them fitted."
            )
