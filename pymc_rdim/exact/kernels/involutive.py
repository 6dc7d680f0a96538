"""Metropolis-Hastings as an involution T(x, z) = (x', z') on an expanded space.

The functions use arithmetic alone, so they serve NumPy arrays and PyTensor graphs alike.
"""

from typing import Any


def log_correction(log_q_new: Any, log_q_drawn: Any, log_jac_det: Any) -> Any:
    """Return log(q(z'|x') |det ∂T| / q(z|x)), where z is the auxiliary that was drawn."""
    return log_q_new - log_q_drawn + log_jac_det


def transition(
    log_density: Any, new_log_density: Any, correction: Any, log_uniform: Any
) -> tuple[Any, Any]:
    """Accept with probability min(1, π(x') q(z'|x') |det ∂T| / (π(x) q(z|x))).

    Returns
    -------
    accepted : bool
        False where the ratio is NaN.
    log_ratio : float
    """
    log_ratio = new_log_density - log_density + correction
    return log_uniform < log_ratio, log_ratio


def random_walk(x: Any, z: Any) -> tuple[Any, Any]:
    """Apply T(x, z) = (x + z, −z), where z is a standard draw already multiplied by σ."""
    return x + z, -z
