"""The latent Gaussian family: crossed effects, fields, splines, Gaussian processes and the like."""

import logging
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

from pymc_rdim.densities.conditioned import Conditioned
from pymc_rdim.densities.mixture import Mixture
from pymc_rdim.exact.paths import choose_path, propose, refresh, step_cost
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.exact.settings import POINT, Path
from pymc_rdim.fit.candidate import Fit
from pymc_rdim.numerics import Array, Rng, normalise, weighted_quantile
from pymc_rdim.reductions.latent.density import LatentGaussian, Regional, Split
from pymc_rdim.reductions.latent.variational import Cloud, Fitter, diagonalised, prepare, with_span
from pymc_rdim.reductions.marginal import (
    Marginal,
    Proposal,
    Sample,
    assemble,
    fit_marginal,
)
from pymc_rdim.search.climb import climb
from pymc_rdim.search.modes import finite_start

_log = logging.getLogger(__name__)

RESTARTS, NEW_ANCHORS = 3, 3
STUCK = 2.0  # A state whose log W stays this far above the usual, whatever θ does, holds a chain.


def latent_gaussian(problem: Problem, rng: Rng) -> list[Proposal]:
    """Propose an envelope for each way in which the model splits into φ and a latent θ."""
    return [
        Proposal(
            len(split.shared) + 3 * (not split.is_gaussian), partial(_fit, problem, split, rng)
        )
        for split in problem.splits()
    ]


def _fit(problem: Problem, split: Split, rng: Rng) -> Fit | None:
    problem.announce("fitting the latent variables")
    x = finite_start(problem, rng)
    if (fitter := prepare(problem, split, x, rng)) is None:
        return None
    if (centred := _centred(fitter, x, rng)) is None:
        return None
    conditional, cloud, frame = centred
    if not (split.is_gaussian or _is_trusted(fitter, conditional, cloud, rng)):
        return None
    conditional, path = with_span(conditional, cloud.shared, 3 * frame, rng), POINT
    if not split.is_gaussian:
        pilot = (
            cloud.shared + rng.standard_normal((problem.effort.pilot_points, len(frame))) @ frame.T
        )
        chosen = choose_path(
            problem, fitter.density(conditional), pilot, problem.effort.latent_path, rng
        )
        if chosen is None:
            return None
        path = chosen
    elif len(conditional.span) == 2 and conditional.layout.floats > 30 * problem.size:
        fitter = replace(fitter, layout=diagonalised(conditional))
        conditional = fitter.conditional(cloud._replace(diagonal=np.ones(len(cloud.mean))))
    marginal = fit_marginal(fitter.marginal(conditional), cloud.shared, rng) if len(frame) else None
    if split.is_gaussian:
        return assemble(problem, fitter.density(conditional, marginal), marginal, path, rng)
    whitener = np.linalg.inv(marginal.draft.main_mode.factor if marginal else frame).T
    regional = Regional(cloud.shared[None], whitener, (conditional,))
    return _confirmed(fitter, regional, marginal, path, rng)


class _Heard(NamedTuple):
    """What the witness found.

    Attributes
    ----------
    path : Path
        With the local steps that it needs.
    sample : Sample
        The weights that would hold a chain.
    estimates : array
        Of log π(φ), at the sample's φ.
    stuck : array
        Each point's share of π, if its weight stays high whatever θ does, and otherwise zero.
    """

    path: Path
    sample: Sample
    estimates: Array
    stuck: Array


def _confirmed(
    fitter: Fitter, regional: Regional, marginal: Marginal | None, path: Path, rng: Rng
) -> Fit | None:
    """Mend what the witness finds: by quadratics fitted at that φ, and then by longer paths."""
    problem, effort, fits = fitter.problem, fitter.problem.effort, []
    for attempt in range(1, effort.latent_attempts + 1):
        density = fitter.density(regional, marginal)
        heard = _witness(problem, density, marginal, path, rng)
        _log.debug(
            "latent: %d anchors, %d steps, %.3f stuck",
            len(regional.parts),
            path.steps,
            heard.stuck.sum(),
        )
        is_last = attempt == effort.latent_attempts
        if is_last or heard.stuck.sum() < attempt * effort.poor_mass:
            hedged = marginal and marginal.hedged()
            fit = assemble(problem, density, hedged, heard.path, rng, heard.sample)
            fits += [fit] if fit else []
            if is_last or fit is None or fit.is_good:
                break
        anchors = len(regional.parts)
        if marginal is not None:
            regional = _anchored(fitter, regional, heard, marginal.draft.main_mode.factor, rng)
            known = heard.sample.shared, heard.estimates
            marginal = marginal.refitted(fitter.marginal(regional), *known, rng)
        if len(regional.parts) == anchors or attempt == 2:
            path = Path(min(2 * path.steps + 3, effort.latent_path.steps), path.step_size)
    return min(fits, key=lambda fit: fit.rank, default=None)


def _witness(
    problem: Problem, density: Conditioned, marginal: Marginal | None, path: Path, rng: Rng
) -> _Heard:
    """Weigh states that much longer paths, and then local moves, have reached.

    Their φ go far into its tails, where the Gaussian for θ may fail and every trial weigh little.
    """
    problem.announce("confirming")
    effort, wide, stride = problem.effort, density, None
    if marginal is not None:
        wide = replace(
            density, marginal=Mixture.of([(1, marginal.widened()), (1, marginal.fit.density)])
        )
        stride = 2.4 / np.sqrt(len(density.shared)) * marginal.draft.main_mode.factor
    longer = Path(2 * path.steps + 8, path.step_size)
    count = effort.witness_paths.at(longer.steps * step_cost(problem, density) + density.cost)
    x, log_h = propose(problem, wide, longer, rng, count)
    log_ratios = np.fmax(problem.log_density(x) - log_h, -1e300)
    rows = normalise(log_ratios) > 1e-2 / count
    x, log_ratios = x[rows], log_ratios[rows]
    shared, shares, seen = x[:, density.shared], normalise(log_ratios), []
    local = replace(path, local_steps=int(np.clip(effort.local_angle / path.step_size, 4, 32)))
    for moves in (local, local, replace(local, stride=stride)):
        x, logp, log_h, _ = refresh(problem, density, moves, x, rng)
        seen.append(np.nan_to_num(logp - log_h, nan=np.inf))
    excess = np.array(seen) - weighted_quantile(seen[0], shares, 0.4)
    stuck = shares * (excess[:2].min(axis=0) > STUCK)
    # With local moves, a weight holds a chain only if it is high again and again.
    cycles = min(1 + int(stuck.sum() / (4 * effort.poor_mass)), 3)
    path, own = replace(local, stride=stride, cycles=cycles), np.min(seen, axis=0)
    if (
        not path.steps
        and shares @ (excess > effort.light_weights).mean(axis=0) < effort.tolerated_mass
    ):
        path, own = POINT, seen[0]
    sample = Sample(shared, own + density.log_marginal(shared), shares)
    return _Heard(path, sample, log_ratios + wide.log_marginal(shared), stuck)


def _anchored(
    fitter: Fitter, regional: Regional, heard: _Heard, frame: Array, rng: Rng
) -> Regional:
    """Fit new quadratics at the places with most stuck mass, unless they have their own."""
    shared, mass = heard.sample.shared[heard.stuck > 0], heard.stuck[heard.stuck > 0]
    z = shared @ regional.whitener
    nearness = np.exp(-scipy.spatial.distance.cdist(z, z, "sqeuclidean") / (1 + z.shape[1]))
    for _ in range(min(NEW_ANCHORS, len(mass))):
        near = nearness[(nearness @ mass).argmax()]
        if near @ mass < fitter.problem.effort.poor_mass / 5:
            break
        anchor, mass = (near * mass) @ shared / (near @ mass), mass * (1 - near) ** 2
        if regional.distances(anchor[None]).min() > 1:
            cloud = fitter.cloud(regional, anchor, len(fitter.draws))
            other = regional.rebased(fitter.conditional(fitter.settle(cloud, most=6)[1]))
            regional = regional.joined_by(anchor, with_span(other, anchor, frame, rng))
    return regional


def _centred(fitter: Fitter, x: Array, rng: Rng) -> tuple[LatentGaussian, Cloud, Array] | None:
    """Fit θ's Gaussian and climb in φ by turns; also return a root of φ's covariance there.

    Returns None if φ would take far longer to fit than Hamiltonian moves take to sample.
    """
    problem, shared = fitter.problem, fitter.split.shared
    conditional, cloud, _ = fitter.settle(fitter.tight_cloud(x))
    frame = np.diag(0.3 * np.minimum(problem.reference.scale[shared], 1))
    for _ in range(12 if len(shared) else 0):
        conditional = with_span(conditional, cloud.shared, frame, rng)
        marginal = fitter.marginal(conditional)
        if (
            marginal.cost * len(shared) ** 2
            > problem.effort.hessian_seconds * problem.effort.search
        ):
            return None
        start = marginal.log_density(cloud.shared[None])
        peak = climb(marginal, cloud.shared[None], start, frame)
        frame = peak.frame[0] if peak.regular[0] else frame
        _log.debug("latent: climbed %.1f, span %d", peak.logp[0] - start[0], len(conditional.span))
        step = peak.x[0] - cloud.shared
        conditional, cloud, bound = fitter.settle(fitter.cloud(conditional, peak.x[0], fitter.few))
        # Fixed quadratics hold φ back, so along a ridge the step is doubled while that gains.
        while not fitter.split.is_gaussian and peak.logp[0] > start[0] + 0.05:
            guess = fitter.cloud(conditional, cloud.shared + step, fitter.few)
            if (
                not fitter.bound(guess) > bound - 50
                or not (further := fitter.settle(guess, 10))[2] > bound
            ):
                break
            (conditional, cloud, bound), step = further, 2 * step
        if fitter.split.is_gaussian or not peak.logp[0] > start[0] + 0.1:
            break
    if not fitter.split.is_gaussian:
        cloud = fitter.settle(fitter.cloud(conditional, cloud.shared, len(fitter.draws)), most=4)[1]
        conditional = fitter.conditional(cloud)
    return conditional, cloud, frame


def _is_trusted(fitter: Fitter, conditional: LatentGaussian, cloud: Cloud, rng: Rng) -> bool:
    """Say whether θ given φ is log-concave, or at least shows no other mode to dispersed starts."""
    reference, split = fitter.problem.reference, fitter.split
    found = cloud._replace(offsets=cloud.offsets[: fitter.few])
    level, centre = fitter.bound(found), reference.centre[split.latent]
    scatter = np.minimum(reference.scale[split.latent], 2) * rng.uniform(
        -1, 1, (RESTARTS, len(centre))
    )
    starts = np.vstack([2 * centre - cloud.mean, centre + scatter])
    if _is_log_concave(
        fitter, cloud.shared, np.vstack([starts, found.points, cloud.mean + scatter])
    ):
        return True
    # With no φ a funnel would hide in θ, and few coordinates are safer with the general families.
    if not len(split.shared) or fitter.problem.size <= fitter.problem.effort.small_size:
        return False
    for mean in starts:
        start = found._replace(mean=mean)
        if np.isfinite(fitter.bound(start)):
            _, other, bound = fitter.settle(start)
            offset = other.mean - cloud.mean
            distances = (
                conditional.typical.whiten(offset[None])[0],
                offset / cloud.offsets.std(axis=0),
            )
            moved = max(np.sum(np.abs(distance) > 6) for distance in distances)
            _log.debug("latent: a restart moves %d coordinates, %.1f higher", moved, bound - level)
            # Each coordinate may have a second mode of its own.
            if moved and bound > level - 8 * moved:
                return False
    return True


def _is_log_concave(fitter: Fitter, shared: Array, latent: Array) -> bool:
    """Say whether each score depends on its own predictor alone, and falls with it at these θ."""
    if len(fitter.site_sparsity.seeds) > 1:
        return False
    shared = np.tile(shared, (len(latent), 1))
    u = np.sort(fitter.split.predictors(shared, latent), axis=0)
    scores = fitter.split.scores(shared, u)
    return not (np.diff(scores, axis=0) > 1e-6 * np.abs(scores).max(axis=0)).any()
