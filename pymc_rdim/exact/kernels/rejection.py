"""Tierney's (1994, section 2.3.4) rejection-driven independence chain.

Every ``log_weight`` is log w(x) = log π(x) − log c − log h(x).
"""

from typing import Any

import numpy as np

from pymc_rdim.numerics import Array


def is_kept(log_weight: Array, log_uniform: Array) -> Array:
    """Run the inner test: keep a trial from h with probability min(1, w)."""
    return log_uniform < log_weight


def log_acceptance(current: Any, proposed: Any) -> Any:
    """Return the log of the outer test's probability, min(1, max(1, w(y)) / max(1, w(x)))."""
    return np.minimum(0.0, np.maximum(0.0, proposed) - np.maximum(0.0, current))


def transition(current: Any, proposed: Any, log_uniform: Any) -> tuple[Any, Any]:
    """Run the outer test once.

    Parameters
    ----------
    current, proposed : float
        Log weights of the state and of the trial that the inner loop kept.
    log_uniform : float
        Log of a uniform draw.

    Returns
    -------
    accepted : bool
    log_probability : float
    """
    log_probability = log_acceptance(current, proposed)
    return log_uniform < log_probability, log_probability


def transitions(log_weights: Array, log_uniforms: Array) -> Array:
    """Run the outer test along a whole chain, with no loop over its draws.

    Every candidate is first taken to be accepted, and a test is redone whenever the state before
    it changes. Dominated states cut the dependence, so few passes are needed.

    Parameters
    ----------
    log_weights : array of shape (n + 1,)
        The starting state's log weight, then those of the n candidates.
    log_uniforms : array of shape (n,)

    Returns
    -------
    array of shape (n + 1,)
        The index into ``log_weights`` of the state after 0, 1, ..., n transitions.
    """
    states = np.arange(len(log_weights))
    pending = states[1:].copy()
    while pending.size:
        before = states[pending - 1]
        threshold = log_acceptance(log_weights[before], log_weights[pending])
        after = np.where(log_uniforms[pending - 1] < threshold, pending, before)
        changed = pending[after != states[pending]]
        states[pending] = after
        pending = changed[changed < len(log_uniforms)] + 1
    return states
