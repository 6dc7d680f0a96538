"""Points spread over the prior, and points of positive density to start from."""

import numpy as np

from pymc_rdim.budgets import Allowance
from pymc_rdim.errors import ModelError
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng

# A prior is often far too wide, so probes take these multiples of its scale. The user's code is not
# sent far beyond the prior, where it may fail or be slow.
BOLD_SCALES, TIMID_SCALES = (1.0, 2.5, 1.0, 0.6, 0.35, 0.15), (1.0, 1.0, 1.0, 0.6, 0.35, 0.15)
# A prior with no scale is probed over this many decades.
BOLD_DECADES, TIMID_DECADES, TRANSFORMED_DECADES = 3.5, 2.3, 1.7
FIRST_PROBES = Allowance(0.002, 256, 1000)
BASE_PROBES, PROBES_PER_COORDINATE = 32, 8  # A small model needs fewer than that allowance's least.
# While none has positive density, more are drawn, over more decades around the starts.
RETRIES, RETRY, RETRY_FLOATS = 8, Allowance(0.2, 250, np.inf), 2e6
NUDGES = 0.1, 0.01, 1e-4, 0.0  # In units of the prior's scale.


def scatter(posterior: Posterior, rng: Rng, count: int) -> Array:
    """Return points spread over the prior at several scales."""
    prior, is_timid = posterior.rough_prior, posterior.runs_user_code
    scale = rng.choice(TIMID_SCALES if is_timid else BOLD_SCALES, (count, 1))
    plain = TIMID_DECADES if is_timid else BOLD_DECADES
    decades = np.where(posterior.space.is_transformed, TRANSFORMED_DECADES, plain)
    scale = np.where(prior.unbounded, 10 ** (decades * rng.random((count, 1)) - 1), scale)
    z = scale * rng.standard_normal((count, posterior.size))
    z[:, prior.boxed] = rng.uniform(-1, 1, (count, prior.boxed.sum()))
    x = prior.centre + prior.scale * z
    if prior.draws is not None:
        drawn = min(count // 2, len(prior.draws))
        x[:drawn] = rng.permutation(prior.draws)[:drawn]
    return x


def first_probes(posterior: Posterior, starts: Array, rng: Rng) -> Walkers:
    """Return the starts and then dispersed points, of which some have positive density."""
    size = posterior.size
    least = min(BASE_PROBES + PROBES_PER_COORDINATE * size, FIRST_PROBES.least)
    count = FIRST_PROBES._replace(least=least).at(posterior.cost)
    probes = Walkers.at(posterior, np.concatenate([starts, scatter(posterior, rng, count)]))
    count = max(1, min(RETRY.at(posterior.cost), int(RETRY_FLOATS / size)))
    for attempt in range(1, RETRIES + 1):
        if np.isfinite(probes.logp).any():
            return probes
        near = starts[rng.integers(len(starts), size=count)]
        spread = 10 ** rng.uniform(-attempt, attempt / 3, (count, 1)) * posterior.rough_prior.scale
        more = [near + spread * rng.standard_normal(near.shape), scatter(posterior, rng, count)]
        probes = Walkers.at(posterior, np.concatenate([starts, *more]))
    raise ModelError(
        "The log density is -inf or NaN at the initial point "
        f"({posterior.space.describe(starts[0])}) "
        "and at thousands of points around it. Check the model with model.debug(), or give an "
        "initval where the density is positive."
    )


def local_scale(posterior: Posterior) -> Array:
    """Return a modest step along each real coordinate, and none along an integer."""
    return np.where(posterior.space.is_integer, 0.0, np.minimum(posterior.rough_prior.scale, 1))


def finite_start(posterior: Posterior, starts: Array, rng: Rng) -> Array:
    """Return a point with positive density near the best start, but off any special value."""
    x, logp = Walkers.at(posterior, starts)
    if not np.isfinite(logp).any():
        x, logp = first_probes(posterior, starts, rng)
    # Zero hides a coefficient's dependence on another, and is often a saddle.
    nudges = np.outer(NUDGES, local_scale(posterior) * rng.uniform(0.5, 1, posterior.size))
    near = x[logp.argmax()] + nudges * rng.choice([-1, 1], posterior.size)
    return near[np.isfinite(posterior.log_density(near)).argmax()]
