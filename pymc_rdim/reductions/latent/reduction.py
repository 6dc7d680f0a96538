"""Integrating out a latent field: crossed effects, walks, splines, Gaussian processes and the like.

With h(θ | φ) = N(m(φ), Q(φ)⁻¹), the inner posterior is π(φ, m) / h(m | φ), as in Rue, Martino and
Chopin (2009). That is exact if the model is Gaussian given φ. Otherwise a variational bound takes
its place, and annealed paths remove what error the Gaussian leaves.
"""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

from pymc_rdim.budgets import POOR_MASS, TOLERATED_MASS, Allowance
from pymc_rdim.densities.basis import features as kinds
from pymc_rdim.densities.basis.features import ONE, Atoms, Regression, atom
from pymc_rdim.densities.basis.regression import least_squares, select
from pymc_rdim.densities.mixture import Mixture
from pymc_rdim.densities.pool import Pool
from pymc_rdim.exact.paths import FieldMove
from pymc_rdim.exact.proposals import POINT, Path
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.target.structure import Split
from pymc_rdim.exact.target.terms import possible
from pymc_rdim.learning.audit import LIGHT, Audit, AuditPlan
from pymc_rdim.learning.candidate import Candidate
from pymc_rdim.learning.path_length import MOST_STEPS, PILOT_POINTS, PathAim, choose_path
from pymc_rdim.numerics import Array, Rng, log_sum_exp, weighted_quantile
from pymc_rdim.reductions import marginal
from pymc_rdim.reductions.latent.centring import centred, has_one_mode
from pymc_rdim.reductions.latent.density import LatentGaussian, Regional
from pymc_rdim.reductions.latent.pattern import Curvature
from pymc_rdim.reductions.latent.variational import Cloud, Variational, diagonalised, with_span
from pymc_rdim.reductions.reduction import Lift, Option, Outlook, Preview, Reduction
from pymc_rdim.search.first_round import first_round
from pymc_rdim.search.probes import finite_start
from pymc_rdim.search.start import Findings, Start
from pymc_rdim.stages import announce

_log = logging.getLogger(__name__)

NON_GAUSSIAN_DIFFICULTY = 3  # Paths cost about as much as this many more hyperparameters.
INTEGER_PROBE_ROUNDS = 8  # Each value of an integer, such as a lag, may give Q entries of its own.
SITE_PAIRS = Allowance(0.003, 24, 256)  # Antithetic draws of θ behind each quadratic.
SPAN_REACH = 3  # Standard deviations of φ over which the matrices in Q(φ) are collected.
DENSE_FLOATS = 30  # For each coordinate, past which a factor is worth diagonalising.
PREVIEWED = 16  # Draws.
PATH_AIM = PathAim(spread=1.3)
# Local moves are tried beside paths of this length, if an effective draw, which takes about so many
# paths, would take this long.
LONG_PATH, PATHS_PER_DRAW, DEAR_DRAW_SECONDS = 7, 4.0, 1e-3
BEST_STRIDE = 2.4  # Of a random walk, over the root of its size.

# The audit starts from longer paths than the trials'. Its local steps turn θ through about this
# angle, in a number within these limits.
AUDITED, EXTRA_STEPS, AUDIT_ROUNDS = Allowance(0.3, 192, 1200), 8, (3, 3)
LOCAL_ANGLE, LOCAL_STEPS = 4.0, (4, 32)
USUAL = 0.4  # The quantile of log W under π that counts as usual.
STUCK = 2.0  # A state whose log W stays this far above that, whatever it does, holds a chain.
STUCK_PER_CYCLE, MOST_CYCLES = 4 * POOR_MASS, 3
HEDGE = 1 / 8  # A lower bound on π(φ) falls too fast in the tails, so h(φ) gets wider ones.

ATTEMPTS, NEW_ANCHORS, ANCHOR_STEPS, LEAST_ANCHORED = 4, 3, 6, POOR_MASS / 5
# The bound's error is regressed on a few features of φ, in this many standard deviations.
ERROR_RANGE, ERROR_FEATURES, ERROR_SCALE = (-5, 20), 8, 1.5


def latent_fields(posterior: Posterior, start: Start, rng: Rng) -> list[Option]:
    """Offer each way in which the model splits into φ and a latent θ."""
    assert posterior.structure is not None
    return [
        Option(
            len(split.hyperparameters) + (0 if split.is_gaussian else NON_GAUSSIAN_DIFFICULTY),
            partial(_prepare, posterior, start, split, rng),
            partial(_preview, posterior, start, split, rng),
        )
        for split in posterior.structure.splits()
        # A Gaussian θ reaches none of the user's code, so its integral makes no more calls.
        if split.is_gaussian or marginal.is_worth_integrating(posterior)
    ]


def _probes(posterior: Posterior, x: Array, hyperparameters: Array, rng: Rng) -> Array:
    """Return the rows of φ at which Q's pattern is read: that of x, then others from the prior."""
    rounds = INTEGER_PROBE_ROUNDS if posterior.has_integers else 1
    points = (marginal.across_the_prior(posterior, x, hyperparameters, rng) for _ in range(rounds))
    return np.vstack([x, *points])[:, hyperparameters]


class _Summit(NamedTuple):
    """θ's Gaussian at a typical φ, a root of φ's covariance, and the φ at which Q was read."""

    fit: Variational
    curvature: Curvature
    phis: Array
    conditional: LatentGaussian
    cloud: Cloud
    frame: Array


def _climbed(posterior: Posterior, start: Start, split: Split, rng: Rng) -> _Summit | None:
    """Read Q's pattern, and climb in φ with θ integrated out."""
    if not (split.is_gaussian or posterior.has_gradient):
        return None
    x = finite_start(posterior, start.points, rng)
    phis = _probes(posterior, x, split.hyperparameters, rng)
    curvature = Curvature.at(posterior, split, x, rng)
    if curvature is None or (layout := curvature.layout(phis, rng)) is None:
        return None
    draws = rng.standard_normal((SITE_PAIRS.at(posterior.cost), len(split.latent)))
    fit = Variational(posterior, split, layout, curvature.site_sparsity, draws)
    typical = centred(fit, x, start.effort, rng)
    return typical and _Summit(fit, curvature, phis, *typical)


def _preview(posterior: Posterior, start: Start, split: Split, rng: Rng) -> Preview | None:
    if (summit := _climbed(posterior, start, split, rng)) is None:
        return None
    phi = np.tile(summit.cloud.phi, (PREVIEWED, 1))
    points, _ = summit.fit.density(summit.conditional).complete(rng, phi)
    return Preview(posterior.space.rounded(points), split.hyperparameters)


def _prepare(posterior: Posterior, start: Start, split: Split, rng: Rng) -> Reduction | None:
    announce("fitting the latent variables")
    if (summit := _climbed(posterior, start, split, rng)) is None:
        return None
    fit, curvature, phis, conditional, cloud, frame = summit
    if not (split.is_gaussian or start.is_local or has_one_mode(fit, conditional, cloud, rng)):
        return None
    conditional = with_span(conditional, cloud.phi, SPAN_REACH * frame, rng)
    path: Path | None = POINT
    if not split.is_gaussian:
        pilot = cloud.phi + rng.standard_normal((PILOT_POINTS, len(frame))) @ frame.T
        path = choose_path(posterior, fit.density(conditional), pilot, PATH_AIM, rng)
    elif len(conditional.span) == 2 and fit.layout.floats > DENSE_FLOATS * posterior.size:
        # The span was collected near one φ, and may be wider elsewhere.
        diagonal = diagonalised(conditional)
        if all(curvature.holds(diagonal, phi, rng) for phi in phis):
            fit = replace(fit, layout=diagonal)
            conditional = fit.conditional(cloud._replace(diagonal=np.ones(len(cloud.mean))))
    if path is None:
        return None
    inner = fit.marginal(conditional) if len(frame) else None
    if inner is not None:
        start = marginal.marginal_start(inner, start, split.hyperparameters, cloud.phi)
    regional = Regional(cloud.phi[None], np.linalg.inv(frame).T, (conditional,))
    return LatentField(posterior, inner, start, fit, curvature, regional, path)


@dataclass(frozen=True, eq=False, kw_only=True)
class _FieldLift(Lift):
    """A lift, with the estimates of log π(φ) that its audit's first walkers gave."""

    estimates: Array


@dataclass(frozen=True, eq=False)
class LatentField(Reduction):
    """The posterior of φ under the Gaussians of ``regional``, whose trials take this ``path``."""

    fit: Variational
    curvature: Curvature
    regional: Regional
    path: Path
    attempt: int = 1

    def outlook(self, rng: Rng) -> Outlook | None:
        """Price the paths, if they are long, and run some from around the top in φ."""
        paths = self.fit.density(self.regional).proposal(self.posterior, self.path)
        seconds = PATHS_PER_DRAW * paths.cost
        if self.path.steps < LONG_PATH or seconds < DEAR_DRAW_SECONDS:
            return None
        top, root = self.regional.anchors[0], np.linalg.inv(self.regional.whitener)

        def draw(count: int) -> Array:
            return paths.complete(rng, top + rng.standard_normal((count, len(top))) @ root)[0]

        return Outlook(seconds, draw)

    def lift(self, inner: Candidate | None, rng: Rng) -> Lift | None:
        """Draw θ given φ, unless Q has other entries there."""
        first: LatentGaussian = self.regional.parts[0]
        phis = marginal.across_the_fit(self.posterior, inner, rng)
        if inner is not None:
            # Q may be anything where φ cannot go, as past an integer's bounds.
            phis = possible(inner.posterior, phis)
        if not all(self.curvature.holds(first.layout, phi, rng, first.scale) for phi in phis):
            return None
        density = self.fit.density(self.regional, inner.density if inner else None)
        posterior, stride = marginal.whole_posterior(self.posterior, density, inner), None
        if inner is not None:
            stride = BEST_STRIDE / np.sqrt(inner.posterior.size) * inner.learned[0].main_mode.factor
        steps, longer, count, rounds = 0, POINT, LIGHT.at(density.cost), (1, 1)
        if not self.fit.split.is_gaussian:
            steps = int(np.clip(LOCAL_ANGLE / self.path.step_size, *LOCAL_STEPS))
            longer = replace(self.path, steps=2 * self.path.steps + EXTRA_STEPS)
            count, rounds = AUDITED.at(density.proposal(posterior, longer).cost), AUDIT_ROUNDS
        walkers, log_mass, estimates = marginal.wide_trials(
            posterior, density, inner, count, rng, longer
        )
        move = FieldMove(steps, self.path.step_size, stride).bound(density)
        plan = AuditPlan(
            *(walkers, log_mass, move, len(log_mass), rounds),
            sweeps=1,
            is_cycled=steps > 0,
            recorded=density.hyperparameters,
        )
        return _FieldLift(
            posterior, inner, density, plan, log_sum_exp(log_mass), self.path, estimates=estimates
        )

    def price(self, lift: Lift, found: Audit, rng: Rng) -> Candidate | None:
        """Choose c, and local moves if any weight is heavy; or wait, if many would outlast them."""
        if self.fit.split.is_gaussian:
            return marginal.price_marginal(lift, found, rng)
        stuck = _stuck(found).sum()
        _log.debug("latent: %d anchors, %s, %.3f stuck", len(self.regional.parts), self.path, stuck)
        if self.attempt < ATTEMPTS and stuck >= self.attempt * POOR_MASS:
            return None
        if not self.path.steps and found.visits.mass_above(_usual(found) + STUCK) < TOLERATED_MASS:
            return marginal.price_marginal(lift, found, rng, HEDGE, tail=found.visits)
        move = lift.audit_plan.move
        assert isinstance(move, FieldMove)
        move = replace(move, cycles=min(1 + int(stuck / STUCK_PER_CYCLE), MOST_CYCLES))
        return marginal.price_marginal(lift, found, rng, HEDGE, move, found.lasting)

    def improve(self, lift: Lift, found: Audit, rng: Rng) -> Reduction | None:
        """Fit quadratics at the φ where a chain would stick, and then lengthen the path."""
        if self.fit.split.is_gaussian or self.attempt == ATTEMPTS:
            return None
        better = replace(self, attempt=self.attempt + 1)
        if lift.inner is not None:
            regional = self._anchored(found, lift.inner.learned[0].main_mode.factor, rng)
            findings = _resumed(self.fit.marginal(regional), lift, rng)
            start = replace(self.start, findings=findings)
            better = replace(better, regional=regional, inner=findings.posterior, start=start)
        if len(better.regional.parts) == len(self.regional.parts) or self.attempt == 2:
            steps = min(2 * self.path.steps + 3, MOST_STEPS)
            better = replace(better, path=replace(self.path, steps=steps))
        return better

    def _anchored(self, found: Audit, frame: Array, rng: Rng) -> Regional:
        """Fit new quadratics at the places with most stuck mass, unless they have their own."""
        fit, stuck = self.fit, _stuck(found)
        regional = replace(self.regional, whitener=np.linalg.inv(frame).T)
        phi, mass = found.lasting.x[stuck > 0], stuck[stuck > 0]
        z = phi @ regional.whitener
        nearness = np.exp(-scipy.spatial.distance.cdist(z, z, "sqeuclidean") / (1 + z.shape[1]))
        for _ in range(min(NEW_ANCHORS, len(mass))):
            near = nearness[(nearness @ mass).argmax()]
            if near @ mass < LEAST_ANCHORED:
                break
            anchor, mass = (near * mass) @ phi / (near @ mass), mass * (1 - near) ** 2
            if regional.distances(anchor[None]).min() > 1:
                _, cloud, _ = fit.settle(fit.cloud(regional, anchor, len(fit.draws)), ANCHOR_STEPS)
                other = regional.rebased(fit.conditional(cloud))
                regional = regional.joined_by(anchor, with_span(other, anchor, frame, rng))
        return regional


def _usual(found: Audit) -> float:
    return float(weighted_quantile(found.visits.log_ratios, found.visits.mass, USUAL))


def _stuck(found: Audit) -> Array:
    """Return each walker's share of π if its weight stayed high, and otherwise zero."""
    return found.lasting.mass * (found.lasting.log_ratios > _usual(found) + STUCK)


def _resumed(bound: Posterior, lift: Lift, rng: Rng) -> Findings:
    """Go on from the last fit of φ, on a new bound less its error against the audit's estimates."""
    assert isinstance(lift, _FieldLift) and lift.inner is not None
    mixture, phi = lift.inner.learned[0], lift.audit_plan.walkers.x[:, lift.audit_plan.recorded]
    mode, errors = mixture.main_mode, lift.estimates - bound.log_density(phi)
    phi, errors = phi[np.isfinite(errors)], errors[np.isfinite(errors)]
    # Steps and softened lines, as the correction must not run away beyond the points.
    shapes = (kinds.SOFT, *kinds.STEPS)
    pairs = np.array([(ONE, ONE), *((atom(i, k), ONE) for i in range(bound.size) for k in shapes)])

    def atoms(rows: Array) -> Atoms:
        return Atoms(((rows - mode.mean) / np.linalg.norm(mode.factor, axis=1)).T / ERROR_SCALE)

    features, weights = atoms(phi).features(pairs), np.ones(len(errors))
    errors = np.clip(errors - np.median(errors), *ERROR_RANGE)
    chosen = select(features, errors, weights / len(errors), 1, len(errors), most=ERROR_FEATURES)
    error = Regression(pairs[chosen], least_squares(features[chosen], errors, weights))
    inner = replace(
        bound,
        evaluate=lambda rows: bound.evaluate(rows) + error(atoms(rows)),
        angle_centre=lift.inner.posterior.angle_centre,
    )
    pool = Pool(inner, rng)
    pool.add(
        Mixture.of([(1, mixture.density), (1, mixture.widened())]), first_round(inner, mixture)
    )
    return Findings(inner, mixture, pool, lift.inner.search, is_gaussian=True)
