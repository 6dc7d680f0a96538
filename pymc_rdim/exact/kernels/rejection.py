"""Tierney's (1994, section 2.3.4) rejection-driven independence chain.

With W = π / h, a trial y is kept with probability min(1, W(y) / c), and the chain then moves to it
from x with probability min(1, max(c, W(y)) / max(c, W(x))).

Every ``log_ratio`` is log W. It is never merged with log c, as a very low c would round it away.
"""

from typing import Any

import numpy as np

from pymc_rdim.numerics import Array


def is_kept(log_ratio: Array, log_c: float, log_uniform: Array) -> Array:
    """Run the inner test. NaN is never kept."""
    return log_ratio > log_c + log_uniform


def log_acceptance(current: Any, proposed: Any, log_c: float) -> Any:
    """Return the log of the outer test's probability."""
    return np.minimum(0.0, np.maximum(log_c, proposed) - np.maximum(log_c, current))


def transition(current: Any, proposed: Any, log_c: float, log_uniform: Any) -> tuple[Any, Any]:
    """Run the outer test once.

    Parameters
    ----------
    current, proposed : float
        Log ratios of the state and of the trial that the inner loop kept.
    log_uniform : float
        Log of a uniform draw.

    Returns
    -------
    accepted : bool
    log_probability : float
    """
    log_probability = log_acceptance(current, proposed, log_c)
    return log_uniform < log_probability, log_probability


def transitions(log_ratios: Array, log_c: float, log_uniforms: Array) -> Array:
    """Run the outer test along a whole chain, with no loop over its draws.

    Every candidate is first taken to be accepted, and a test is redone whenever the state before
    it changes. Dominated states cut the dependence, so few passes are needed.

    Parameters
    ----------
    log_ratios : array of shape (n + 1,)
        The starting state's, then those of the n kept trials.
    log_uniforms : array of shape (n,)

    Returns
    -------
    array of shape (n + 1,)
        The index into ``log_ratios`` of the state after 0, 1, ..., n transitions.
    """
    states = np.arange(len(log_ratios))
    pending = states[1:].copy()
    while pending.size:
        before = states[pending - 1]
        threshold = log_acceptance(log_ratios[before], log_ratios[pending], log_c)
        after = np.where(log_uniforms[pending - 1] < threshold, pending, before)
        changed = pending[after != states[pending]]
        states[pending] = after
        pending = changed[changed < len(log_uniforms)] + 1
    return states
