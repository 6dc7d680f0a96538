"""Finding a typical φ with θ's Gaussian there, and whether one Gaussian can stand for θ at all."""

import logging

import numpy as np

from pymc_rdim.budgets import SMALL_SIZE
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.reductions.latent.density import LatentGaussian
from pymc_rdim.reductions.latent.variational import Cloud, Variational, with_span
from pymc_rdim.search.peaks.climb import climb

_log = logging.getLogger(__name__)

TURNS = 12  # Of a climb in φ, and a new Gaussian there.
FIRST_FRAME = 0.3  # Of φ's prior scale, or of one if that is less.
HESSIAN_SECONDS = 1.5  # Past this for a Hessian in φ, Hamiltonian moves are quicker.
RISE, RIDGE_RISE = 0.1, 0.05  # Nats that a climb must gain, to go on and to try a longer step.
HOPELESS_DROP, RIDGE_STEPS, FINAL_STEPS = 50, 10, 4

RESTARTS, RESTART_SCALE = 3, 2.0
# A restart has found another mode of a coordinate that ends this many standard deviations away,
# unless that costs it more than so many nats.
ELSEWHERE, RIVAL_NATS = 6, 8
VALLEY_SHARES = 0.1, 0.5, 0.9
ROUNDING = 1e-6


def centred(
    fit: Variational, x: Array, effort: float, rng: Rng
) -> tuple[LatentGaussian, Cloud, Array] | None:
    """Fit θ's Gaussian and climb in φ by turns; also return a root of φ's covariance there.

    Returns None if φ would take far longer to fit than Hamiltonian moves take to sample.
    """
    hyperparameters, is_gaussian = fit.split.hyperparameters, fit.split.is_gaussian
    conditional, cloud, _ = fit.settle(fit.tight_cloud(x))
    frame = np.diag(FIRST_FRAME * np.minimum(fit.posterior.rough_prior.scale[hyperparameters], 1))
    for _ in range(TURNS if len(hyperparameters) else 0):
        conditional = with_span(conditional, cloud.phi, frame, rng)
        marginal = fit.marginal(conditional)
        if marginal.cost * len(hyperparameters) ** 2 > HESSIAN_SECONDS * effort:
            return None
        start = marginal.log_density(cloud.phi[None])
        peak = climb(marginal, cloud.phi[None], start, frame)
        frame, rise = peak.frame[0] if peak.regular[0] else frame, peak.logp[0] - start[0]
        _log.debug("latent: climbed %.1f, span %d", rise, len(conditional.span))
        step = peak.x[0] - cloud.phi
        conditional, cloud, bound = fit.settle(fit.cloud(conditional, peak.x[0], fit.few))
        if not is_gaussian and rise > RIDGE_RISE:
            conditional, cloud = _along_ridge(fit, conditional, cloud, bound, step)
        if is_gaussian or not rise > RISE:
            break
    if not is_gaussian:
        _, cloud, _ = fit.settle(fit.cloud(conditional, cloud.phi, len(fit.draws)), FINAL_STEPS)
        conditional = fit.conditional(cloud)
    return conditional, cloud, frame


def _along_ridge(
    fit: Variational, conditional: LatentGaussian, cloud: Cloud, bound: float, step: Array
) -> tuple[LatentGaussian, Cloud]:
    """Double a step in φ while that gains, as fixed quadratics hold φ back."""
    while (
        fit.bound(guess := fit.cloud(conditional, cloud.phi + step, fit.few))
        > bound - HOPELESS_DROP
    ):
        further = fit.settle(guess, RIDGE_STEPS)
        if not further[2] > bound:
            break
        (conditional, cloud, bound), step = further, 2 * step
    return conditional, cloud


def has_one_mode(fit: Variational, conditional: LatentGaussian, cloud: Cloud, rng: Rng) -> bool:
    """Say whether θ given φ is log-concave, or at least shows no other mode to dispersed starts."""
    prior, split = fit.posterior.rough_prior, fit.split
    found = cloud._replace(offsets=cloud.offsets[: fit.few])
    level, centre = fit.bound(found), prior.centre[split.latent]
    scale = np.minimum(prior.scale[split.latent], RESTART_SCALE)
    scatter = scale * rng.uniform(-1, 1, (RESTARTS, len(centre)))
    starts = np.vstack([2 * centre - cloud.mean, centre + scatter])
    if _is_log_concave(fit, cloud.phi, np.vstack([starts, found.points, cloud.mean + scatter])):
        return True
    # With no φ a funnel would hide in θ, and few coordinates are safer with the general families.
    if not len(split.hyperparameters) or fit.posterior.size <= SMALL_SIZE:
        return False
    for mean in starts:
        if not np.isfinite(fit.bound(start := found._replace(mean=mean))):
            continue
        _, other, bound = fit.settle(start)
        offset = other.mean - cloud.mean
        distances = conditional.typical.whiten(offset[None])[0], offset / cloud.offsets.std(axis=0)
        moved = max(np.sum(np.abs(distance) > ELSEWHERE) for distance in distances)
        _log.debug("latent: a restart moves %d coordinates, %.1f higher", moved, bound - level)
        if moved and bound > level - RIVAL_NATS * moved and _are_apart(fit, other, found):
            return False
    return True


def _are_apart(fit: Variational, one: Cloud, other: Cloud) -> bool:
    """Say whether a valley lies between two, and not just a slope on which a restart stalled."""
    between = min(fit.bound(one.towards(other, share)) for share in VALLEY_SHARES)
    return not between > min(fit.bound(one), fit.bound(other))


def _is_log_concave(fit: Variational, phi: Array, latent: Array) -> bool:
    """Say whether each score depends on its own predictor alone, and falls with it at these θ."""
    if len(fit.site_sparsity.seeds) > 1:
        return False
    phi = np.tile(phi, (len(latent), 1))
    scores = fit.split.scores(phi, np.sort(fit.split.predictors(phi, latent), axis=0))
    return not (np.diff(scores, axis=0) > ROUNDING * np.abs(scores).max(axis=0)).any()
