"""Small array helpers that every layer uses."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from math import lgamma, log, pi
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

Array = NDArray[Any]
Rng = np.random.Generator

# A flattening power is found to 0.1% by bisecting its log, down to one that evens out 1e25 nats.
LEAST_LOG_POWER, BISECTIONS = -60.0, 16


def log_sum_exp(values: Array, axis: int | None = None) -> Any:
    """Return log Σ exp. SciPy's version costs ten times as much on small arrays."""
    peak = np.max(values, axis=axis, keepdims=True)
    peak = np.where(np.isfinite(peak), peak, 0.0)
    with np.errstate(divide="ignore"):
        return np.log(np.exp(values - peak).sum(axis=axis)) + peak.squeeze(axis=axis)


def log_student(squared_radius: Array, df: float, size: int) -> Array:
    """Return the standard Student-t log density at a squared distance from the centre."""
    constant = lgamma((df + size) / 2) - lgamma(df / 2) - size / 2 * log(df * pi)
    return constant - (df + size) / 2 * np.log(1 + squared_radius / df)


def row_blocks(count: int, floats_per_row: int, most_floats: int) -> list[slice]:
    """Split rows into blocks that hold no more than so many floats, or else one row each."""
    step = max(1, most_floats // floats_per_row)
    return [slice(start, start + step) for start in range(0, count, step)]


def in_blocks(run: Callable[[slice], Sequence[Array]], blocks: Iterable[slice]) -> list[Array]:
    """Run a function on each block of rows, and join each of its results."""
    return [np.concatenate(column) for column in zip(*map(run, blocks), strict=True)]


def normalise(log_weights: Array) -> Array:
    """Return weights that sum to one."""
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def effective_size(weights: Array) -> float:
    """Return Kish's effective sample size, (Σ w)² / Σ w²."""
    return float(weights.sum() ** 2 / (weights @ weights))


def flattened(log_weights: Array, size: float) -> tuple[Array, float]:
    """Raise weights to the largest power, at most one, that leaves this effective size.

    Return them normalised, and the power (Koblents and Míguez, 2015).
    """
    finite = np.isfinite(log_weights)

    def raised(log_power: float) -> Array:
        return normalise(np.exp(log_power) * log_weights[finite])

    low, high = 0.0, 0.0
    if not effective_size(raised(high)) >= size:
        low = LEAST_LOG_POWER
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if effective_size(raised(middle)) >= size else (low, middle)
    weights = np.zeros(len(log_weights))
    weights[finite] = raised(low)
    return weights, float(np.exp(low))


def resample(weights: Array, size: int, rng: Rng) -> Array:
    """Return row indices by systematic resampling."""
    cumulative = np.cumsum(weights)
    return np.searchsorted(cumulative, (np.arange(size) + rng.random()) / size * cumulative[-1])


def weighted_quantile(values: Array, weights: Array, levels: Any) -> Array:
    """Return quantiles of a weighted sample."""
    return np.quantile(values, levels, axis=0, weights=weights, method="inverted_cdf")


_thread_pools = cache(ThreadpoolController)


def serial_blas() -> AbstractContextManager[Any]:
    """Hold BLAS to one thread: the products here are small, and workers share the cores."""
    return _thread_pools().limit(limits=1, user_api="blas")
