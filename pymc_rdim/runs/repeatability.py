"""Whether the user's code gives the same result twice, and how noisy it is if it is an estimate."""

from contextlib import nullcontext

import numpy as np

from pymc_rdim.errors import ModelError
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array

RELATIVE_ROUNDING, ROUNDING_NATS = 1e-9, 1e-3  # Two estimates with one seed differ by no more.
# Points so many rounding errors apart are taken to be the same, so that none is evaluated twice.
# Their log densities may differ by so many nats, and so many rounding errors.
NUDGE, SAME_NATS, SAME_ROUNDINGS = 8, 2e-3, 1e4
NOISE_CALLS = 128


def check_repeatable(target: Target, posterior: Posterior, x: Array) -> None:
    """Raise if the user's code gives different answers at the first of these points it allows."""
    if not target.is_opaque:
        return
    for point in x:
        (logp,) = posterior.log_density(point[None])
        if target.noisy:
            return _check_seeded(target, posterior, point, logp)
        if np.isfinite(logp):
            return _check_deterministic(target, posterior, point, logp)


def _check_deterministic(target: Target, posterior: Posterior, x: Array, logp: float) -> None:
    resolution = posterior.space.resolution
    nudge = NUDGE * posterior.rounding_error(x)
    # A nudge does not change an integer, so recall would hide the noise.
    with target.evaluator.forgetting() if posterior.has_integers else nullcontext():
        again = posterior.log_density(x + np.outer([1, -1], nudge))
    change = np.abs(again - logp)
    is_changed = change > SAME_NATS + SAME_ROUNDINGS * resolution * abs(logp)
    if is_changed.all() and np.isfinite(change).any():
        raise ModelError(
            f"The likelihood is noisy: it gave {logp:.6g}, {again[0]:.6g} and {again[1]:.6g} at "
            f"{posterior.space.describe(x)}. This sampler needs the same value for the same point. "
            "If it is the log of an unbiased estimate, pass noisy=True to black_box. Otherwise fix "
            "the simulator's random seed, or use pm.Simulator with pm.sample_smc."
        )


def _check_seeded(target: Target, posterior: Posterior, x: Array, logp: float) -> None:
    """Raise if a noisy model's estimate depends on more than its rng."""
    with target.evaluator.forgetting():
        (again,) = posterior.log_density(x[None])
    if not np.isclose(logp, again, RELATIVE_ROUNDING, ROUNDING_NATS):
        raise ModelError(
            f"With the same rng, the log density was {logp:.6g} and then {again:.6g} at "
            f"{posterior.space.describe(x)}. Draw every random number of {target.noisy[0]} from "
            "its rng, and give any other random function noisy=True as well."
        )


def noise_size(posterior: Posterior, x: Array) -> float:
    """Return the standard deviation of the log estimate at these typical points."""
    logp = np.ma.masked_invalid(posterior.estimates(x, NOISE_CALLS // len(x)))
    # An estimate that is often zero counts as the log-normal one with the same variance.
    positive = max(logp.count(), 1) / logp.size
    return float(np.sqrt(np.ma.filled(logp.var(axis=1, ddof=1).mean(), 0) - np.log(positive)))
