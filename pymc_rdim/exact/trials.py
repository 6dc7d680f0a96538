"""The inner loop, run ahead of the chain in batches, as its trials do not depend on the state."""

from typing import NamedTuple

import numpy as np

from pymc_rdim.errors import ModelError
from pymc_rdim.exact.kernels import rejection
from pymc_rdim.exact.paths import propose, trial_cost
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.fit.envelope import Envelope
from pymc_rdim.numerics import Array, Rng


class Candidates(NamedTuple):
    """Trials that the inner loop kept, each with a summary of the trials that led up to it."""

    x: Array
    logp: Array
    log_weight: Array
    log_uniform: Array
    n_trials: Array
    n_nan: Array
    log_ratio_sum: Array


class Trials:
    """An endless stream of candidates.

    Random numbers are drawn in blocks of fixed sizes, and evaluated only as far as needed, so the
    candidates are the same however they are asked for.

    Parameters
    ----------
    least_batch : int
        The fewest trials to evaluate together.
    """

    def __init__(self, problem: Problem, envelope: Envelope, rng: Rng, least_batch: int) -> None:
        self._problem, self._envelope, self._rng = problem, envelope, rng
        self._least_batch, self._drawn = least_batch, 0
        self._largest_block = max(64, min(2**15, 2**19 // problem.size))
        seconds = trial_cost(problem, envelope.density, envelope.path) - problem.cost
        self._smallest_block = int(np.clip(0.05 / seconds, 64, min(768, self._largest_block)))
        self._patience = 50 * envelope.report.trials_per_draw + problem.affordable(5, 2000, 1e6)
        # Rows that wait to be evaluated, and rows that wait for a kept one to close their run.
        self._x, self._columns = np.empty((0, problem.size)), np.empty((0, 3))
        self._log_ratios, self._is_nan = np.empty(0), np.empty(0, bool)
        self._ready: list[Candidates] = []

    def take(self, count: int, later: int = 0) -> Candidates:
        """Return the next candidates; ``later`` more are sure to be wanted after them."""
        trials = self._envelope.report.trials_per_draw
        while (missing := count - sum(len(batch.x) for batch in self._ready)) > 0:
            # A draw takes at least one trial, so aiming short of the run's end wastes none.
            left = missing + later
            sure = max(left, 0.9 * trials * (left - 2 * left**0.5))
            wanted = min(sure, trials * (missing + 2 * missing**0.5))
            self._evaluate(int(max(wanted, self._least_batch, len(self._log_ratios) // 8)))
        columns = [np.concatenate(column) for column in zip(*self._ready, strict=True)]
        self._ready = [Candidates(*(column[count:] for column in columns))]
        return Candidates(*(column[:count] for column in columns))

    def _evaluate(self, count: int) -> None:
        envelope, count = self._envelope, min(count, self._largest_block)
        while len(self._x) < count:
            size = int(np.clip(self._drawn // 4, self._smallest_block, self._largest_block))
            x, log_h = propose(self._problem, envelope.density, envelope.path, self._rng, size)
            columns = np.column_stack([log_h, -self._rng.standard_exponential((size, 2))])
            self._x, self._columns = np.vstack([self._x, x]), np.vstack([self._columns, columns])
            self._drawn += size
        x, (log_h, inner, outer) = self._x[:count], self._columns[:count].T
        logp = self._problem.raw_log_density(x)
        self._x, self._columns = self._x[count:], self._columns[count:]
        with np.errstate(all="ignore"):
            log_ratio = logp - log_h
        log_ratio[~np.isfinite(log_ratio)] = -np.inf
        log_weight = log_ratio - envelope.log_c
        kept = np.flatnonzero(rejection.is_kept(log_weight, inner))
        ends = np.r_[0, kept + len(self._log_ratios) + 1]
        ratios, nans = np.r_[self._log_ratios, log_ratio], np.r_[self._is_nan, np.isnan(logp)]
        self._log_ratios, self._is_nan = ratios[ends[-1] :], nans[ends[-1] :]
        if kept.size:
            starts, n_trials = ends[:-1], np.diff(ends)
            peak = np.maximum.reduceat(ratios[: ends[-1]], starts)
            sums = np.add.reduceat(np.exp(ratios[: ends[-1]] - np.repeat(peak, n_trials)), starts)
            n_nan = np.add.reduceat(nans[: ends[-1]], starts, dtype=int)
            kept_rows = x[kept], logp[kept], log_weight[kept], outer[kept]
            self._ready.append(Candidates(*kept_rows, n_trials, n_nan, peak + np.log(sums)))
        if len(self._log_ratios) > self._patience:
            raise ModelError(
                f"The inner loop kept none of {len(self._log_ratios):,} trials in a row, of which "
                f"{self._is_nan.sum():,} gave NaN. The envelope misses the posterior, or log_c "
                f"({envelope.log_c:.6g}) is far too high. Leave both out to have them fitted."
            )
