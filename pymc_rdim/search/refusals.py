"""Faults of a model that no envelope can mend."""

from itertools import product

import numpy as np

from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.errors import ImproperPosteriorError, ModelError
from pymc_rdim.exact.proposals import Density
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.search.probes import scatter

MAX_SCANNED = 200


def refuse_improper(posterior: Posterior, x: Array, shape: StudentT, far: Array) -> None:
    """Raise if the density fails to fall along a ray from x.

    Only coordinates with an improper prior can be at fault. The rays follow those coordinates,
    the axes of ``shape``, and the directions of the ``far`` points that the fit reached.
    """
    free = posterior.rough_prior.unbounded
    if not free.any():
        return
    axes = np.concatenate([np.eye(posterior.size)[free], np.linalg.svd(shape.factor)[0].T[:3]])
    rays = np.concatenate([axes, -axes, far - x, far - posterior.rough_prior.centre]) * free
    length = np.abs(rays).max(axis=1, keepdims=True)
    rays = rays[length[:, 0] > 1e-6] / length[length[:, 0] > 1e-6]
    # On a log scale, 300 is as far as arithmetic goes; on a plain one it is no distance at all.
    logged = posterior.space.is_transformed
    horizon = np.where(logged, 300.0, 1e11 * np.maximum(1, np.abs(posterior.initial_point)))
    outside = free & (np.abs(x) > horizon / 2)
    reach = (horizon / np.maximum(np.abs(rays), 1e-300)).min(axis=1, keepdims=True)
    (logp,) = posterior.log_density(x[None])
    for share in (1e-10, 1e-7, 1e-4, 0.03, 1.0):
        if not len(rays) or outside.any():
            break
        level = posterior.log_density(x + share * reach * rays) > logp - 10
        rays, reach = rays[level], reach[level]
    if outside.any() or len(rays):
        culprits = outside if outside.any() else np.abs(rays[0]) > 1e-3
        raise ImproperPosteriorError(
            "The posterior is improper: its density does not fall as "
            f"{posterior.space.owners(culprits)} goes to the end of its range. The data do not pin "
            "it down, so give it a proper prior."
        )


def refuse_uncovered(posterior: Posterior, density: Density, rng: Rng) -> None:
    """Raise if h is zero somewhere that π is not: along each coordinate, or over the prior."""
    space = posterior.space
    draws = density.sample(rng, 200)
    draws = draws[np.isfinite(draws).all(axis=1)]
    x = np.concatenate([draws[:24], posterior.initial_point[None], scatter(posterior, rng, 24)])
    logp = posterior.log_density(x)
    if not np.isfinite(logp).any():
        return
    anchor = x[np.argmax(np.where(np.isfinite(density.log_density(x)), logp, -np.inf))]
    logged = space.is_transformed
    distances = np.unique(np.r_[10.0 ** np.arange(-6, 8, 0.2), np.arange(1, 21)])
    columns = rng.permutation(posterior.size)[:MAX_SCANNED]
    for column, side in product(columns, (1, -1)):
        # Further out on a transformed scale, rounding alone leaves the support.
        reach = np.pi if space.is_angle[column] else 20 if logged[column] else np.inf
        line = np.tile(anchor, (int(np.sum(distances < reach)) + 1, 1))
        line[1:, column] += side * distances[distances < reach]
        log_h = np.fmax(density.log_density(line), -np.inf)
        gaps = np.flatnonzero(np.isneginf(log_h))[:6]
        if gaps.size:
            # A tail that merely underflows has fallen a long way first.
            abrupt = log_h[max(gaps[0] - 1, 0)] > log_h[0] - 50
            _refuse_gaps(posterior, line[gaps], -np.inf if abrupt else logp.max() - 700, column)
    _refuse_gaps(posterior, x[np.isneginf(density.log_density(x))], logp.max() - 700, None)


def _refuse_gaps(posterior: Posterior, x: Array, level: float, column: int | None) -> None:
    positive = x[posterior.log_density(x) > level]
    if len(positive):
        marked = (
            np.ones(posterior.size, bool) if column is None else np.arange(posterior.size) == column
        )
        raise ModelError(
            f"The envelope does not cover the support of {posterior.space.owners(marked)}: it is "
            f"zero at {posterior.space.describe(positive[0])}, where the posterior is not. The "
            "draws would be truncated. Use a distribution with wider support, such as a "
            "Student-t."
        )
