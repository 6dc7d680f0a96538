"""Faults that no fit can mend: a posterior with no finite mass, and a given h that misses some."""

from itertools import product

import numpy as np

from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.errors import ImproperPosteriorError, ModelError
from pymc_rdim.exact.proposals import Density
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.search.probes import scatter

# Rays from a high point. On a log scale, arithmetic ends not far past this horizon; on a plain one
# it is a multiple of the initial value.
LOG_HORIZON, PLAIN_HORIZON = 300.0, 1e11
STAGES = 1e-10, 1e-7, 1e-4, 0.03, 1.0  # Of the way there. Most rays fall early, and go no further.
FALL = 10  # Nats below its start at which a ray has fallen.
LONGEST_AXES = 3  # A flat direction is among the fit's longest.
# Less is rounding: in a ray's length, and in a coordinate's part.
LEAST_RAY, LEAST_PART = 1e-6, 1e-3
TINY = 1e-300  # Keeps a quotient finite.

# Lines through h: five points in every decade, and each of the nearest integers.
DISTANCES = np.unique(np.r_[10.0 ** np.arange(-6, 8, 0.2), np.arange(1, 21)])
TRANSFORMED_DISTANCE = 20  # Further out on a transformed scale, rounding alone leaves the support.
# Limits on the cost. π is evaluated only at a few points of each kind, and where h is zero.
MAX_SCANNED, DRAWS, POINTS, GAPS = 200, 200, 24, 6
TAIL_FALL = 50  # Nats. A tail of h that merely underflows has fallen further than this first,
UNDERFLOW = 700  # and is at fault only where π, over its highest value, does not underflow too.


def refuse_improper(posterior: Posterior, x: Array, shape: StudentT, far: Array) -> None:
    """Raise if the density fails to fall along a ray from x.

    Only coordinates with an improper prior can be at fault. The rays follow those coordinates,
    the axes of ``shape``, and the directions of the ``far`` points that the fit reached.
    """
    free = posterior.rough_prior.unbounded
    if not free.any():
        return
    plain_horizon = PLAIN_HORIZON * np.maximum(1, np.abs(posterior.initial_point))
    horizon = np.where(posterior.space.is_transformed, LOG_HORIZON, plain_horizon)
    culprits = free & (np.abs(x) > horizon / 2)
    if not culprits.any():
        level = _level_rays(posterior, x, _rays(posterior, x, shape, far), horizon)
        culprits = (np.abs(level[:1]) > LEAST_PART).any(axis=0)
    if culprits.any():
        raise ImproperPosteriorError(
            "The posterior is improper: its density does not fall as "
            f"{posterior.space.owners(culprits)} goes to the end of its range. The data do not pin "
            "it down, so give it a proper prior."
        )


def _rays(posterior: Posterior, x: Array, shape: StudentT, far: Array) -> Array:
    """Return directions among the coordinates with improper priors, each with largest entry one."""
    prior = posterior.rough_prior
    longest = np.linalg.svd(shape.factor)[0].T[:LONGEST_AXES]
    axes = np.concatenate([np.eye(posterior.size)[prior.unbounded], longest])
    rays = np.where(prior.unbounded, np.concatenate([axes, -axes, far - x, far - prior.centre]), 0)
    lengths = np.abs(rays).max(axis=1)
    return rays[lengths > LEAST_RAY] / lengths[lengths > LEAST_RAY, None]


def _level_rays(posterior: Posterior, x: Array, rays: Array, horizon: Array) -> Array:
    """Return the rays along which the density has not fallen by the horizon."""
    lengths = (horizon / np.maximum(np.abs(rays), TINY)).min(axis=1, keepdims=True)
    (logp,) = posterior.log_density(x[None])
    for share in STAGES:
        if not len(rays):
            break
        is_level = posterior.log_density(x + share * lengths * rays) > logp - FALL
        rays, lengths = rays[is_level], lengths[is_level]
    return rays


def isolated_point_error(posterior: Posterior, x: Array) -> ModelError:
    """Return the error for a point of positive density around which no trial has any."""
    return ModelError(
        f"The density is positive at {posterior.space.describe(x)} but at almost no point near "
        "it. Write an equality constraint into the parameters, not into a Potential."
    )


def refuse_uncovered(posterior: Posterior, density: Density, rng: Rng) -> None:
    """Raise if h is zero somewhere that π is not: along each coordinate, or over the prior."""
    draws = density.sample(rng, DRAWS)
    draws = draws[np.isfinite(draws).all(axis=1)][:POINTS]
    x = np.concatenate([draws, posterior.initial_point[None], scatter(posterior, rng, POINTS)])
    logp = posterior.log_density(x)
    if not np.isfinite(logp).any():
        return
    anchor = x[np.argmax(np.where(np.isfinite(density.log_density(x)), logp, -np.inf))]
    negligible = logp.max() - UNDERFLOW
    for column, side in product(rng.permutation(posterior.size)[:MAX_SCANNED], (1, -1)):
        line = _line(posterior, anchor, column, side)
        log_h = np.fmax(density.log_density(line), -np.inf)
        gaps = np.flatnonzero(np.isneginf(log_h))[:GAPS]
        if gaps.size:
            is_abrupt = log_h[max(gaps[0] - 1, 0)] > log_h[0] - TAIL_FALL
            level = -np.inf if is_abrupt else negligible
            _refuse_gaps(posterior, line[gaps], level, np.arange(posterior.size) == column)
    is_gap = np.isneginf(density.log_density(x))
    _refuse_gaps(posterior, x[is_gap], negligible, np.ones(posterior.size, bool))


def _line(posterior: Posterior, anchor: Array, column: int, side: int) -> Array:
    """Return the anchor, and then points ever further to one side of it along a coordinate."""
    farthest = TRANSFORMED_DISTANCE if posterior.space.is_transformed[column] else np.inf
    if posterior.space.is_angle[column]:
        farthest = np.pi
    distances = DISTANCES[farthest > DISTANCES]
    line = np.tile(anchor, (len(distances) + 1, 1))
    line[1:, column] += side * distances
    return line


def _refuse_gaps(posterior: Posterior, x: Array, level: float, marked: Array) -> None:
    """Raise, naming the marked coordinates, if log π is above a level where h is zero."""
    positive = x[posterior.log_density(x) > level]
    if len(positive):
        raise ModelError(
            f"The envelope does not cover the support of {posterior.space.owners(marked)}: it is "
            f"zero at {posterior.space.describe(positive[0])}, where the posterior is not. The "
            "draws would be truncated. Use a distribution with wider support, such as a "
            "Student-t."
        )
