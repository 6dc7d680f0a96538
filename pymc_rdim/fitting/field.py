"""Fitting a latent field, such as a random walk or a spline, whose scale is unknown.

Given φ, its precision is often a sum of two fixed matrices with weights that depend on φ. One basis
diagonalises both, and along its axes the field falls into independent groups.
"""

import logging
from dataclasses import replace

import numpy as np

from pymc_rdim.envelopes.features import Regression
from pymc_rdim.envelopes.grouped import Grouped
from pymc_rdim.envelopes.linear import Linear
from pymc_rdim.envelopes.shapes import LOG_STRETCH, NODES, Shapes
from pymc_rdim.envelopes.student import Independent, StudentT
from pymc_rdim.errors import ModelError
from pymc_rdim.fitting.climb import Climbers, climb
from pymc_rdim.fitting.groups import Groups
from pymc_rdim.fitting.hierarchy import fit_hierarchy
from pymc_rdim.fitting.integrators import NormalMatcher, Regress
from pymc_rdim.fitting.pool import Pool
from pymc_rdim.fitting.problem import Problem
from pymc_rdim.fitting.refine import Refinement
from pymc_rdim.fitting.search import Peak
from pymc_rdim.numerics import Array, Rng

_log = logging.getLogger(__name__)

LEAST_VECTOR, LEAST_FIELD, MOST_SHARED = 5, 12, 12
MOST_SECONDS = 1e-3  # For one probe along every axis.
MOST_LOSS = 1.5  # Nats lost, at an outlying φ, by taking the axes to be independent.
MOST_EXCESS = 2.5  # Nats by which that may lower the marginal of φ, far out in its tails.


def fit_field(refinement: Refinement, rng: Rng) -> Linear | None:
    """Fit h(φ) ∏ h(axisⱼ | φ) near a first fit; return None if no basis splits the field."""
    problem, space = refinement.problem, refinement.problem.space
    is_field = space.spread([s.stop - s.start >= LEAST_VECTOR for s in space.slices])
    field, shared = np.flatnonzero(is_field), np.flatnonzero(~is_field)
    if len(field) < LEAST_FIELD or not 0 < len(shared) <= MOST_SHARED:
        return None
    if problem.cost * len(field) > MOST_SECONDS or (space.is_integer | space.is_angle).any():
        return None
    axes = _axes(refinement, field, shared, rng)
    if axes is None:
        return None
    origin, basis, start = np.zeros(problem.size), np.eye(problem.size), refinement.bulk.mean.copy()
    origin[field], basis[np.ix_(field, field)], start[field] = *axes, 0.0
    # The first fit says where φ lies, which spares a long tempering from the prior.
    spread = np.where(is_field, 3.0, 4 * np.linalg.norm(refinement.bulk.factor, axis=1))
    turned = replace(
        problem,
        evaluate=lambda z: problem.log_density(origin + z @ basis.T),
        reference=Independent(start, spread, np.zeros(problem.size, bool)),
    )
    try:
        fitted = fit_hierarchy(AxisMatcher(Groups(turned, shared, field[None]), start), rng)
    except ModelError:
        # That is a fault of the approximation; the general fit judges the model itself.
        return None
    if fitted is None or fitted.marginal is None:
        return None
    density = Linear(fitted.density, origin, basis)
    refinement.unseen_mass = _mass_past_edges(problem, density, fitted.marginal.pool, rng)
    return density


def _given(problem: Problem, shared: Array, phi: Array) -> Problem:
    """Return the problem of the field alone, at one value of φ."""
    field = np.setdiff1d(np.arange(problem.size), shared)

    def evaluate(rows: Array) -> Array:
        x = np.empty((len(rows), problem.size))
        x[:, shared], x[:, field] = phi, rows
        return problem.log_density(x)

    return problem.restricted(field, evaluate)


def _peak(problem: Problem, start: Array, frame: Array) -> Climbers:
    return climb(problem, start[None], problem.log_density(start[None]), frame)


def _mirrored(problem: Problem, centre: Array) -> Problem:
    """Average a problem with its mirror image: at the centre, only the curvature stays."""
    return replace(
        problem, evaluate=lambda x: (problem.evaluate(x) + problem.evaluate(2 * centre - x)) / 2
    )


def _mass_past_edges(problem: Problem, density: Linear, pool: Pool, rng: Rng) -> float:
    """Return roughly what Laplace's method, with all correlations, adds at the marginal's edges.

    Where the axes fail, the marginal falls off a cliff, and no trial would show the mass beyond.
    """
    grouped = density.base
    assert isinstance(grouped, Grouped)
    field, rows = grouped.members[0], np.flatnonzero(pool.logp > pool.logp.max() - 9)
    axes, mass = density.basis[np.ix_(field, field)], 0.0
    log_volume = np.linalg.slogdet(axes)[1]  # The pool's logps are in the axes' units.
    for row in {*rows[pool.x[rows].argmin(axis=0)], *rows[pool.x[rows].argmax(axis=0)]}:
        z = grouped.complete(rng, np.tile(pool.x[row], (20, 1)))[:, field]
        start = density.origin[field] + axes @ z.mean(axis=0)
        peak = _peak(_given(problem, grouped.shared, pool.x[row]), start, axes * z.std(axis=0))
        laplace = StudentT.from_frame(peak.x[0], peak.frame[0], 10)
        excess = Peak(peak.logp[0], laplace, True).log_mass - log_volume - pool.logp[row]
        _log.debug("field: excess %.2f at %s", excess, pool.x[row])
        if peak.regular[0] and excess > MOST_EXCESS:
            mass += np.exp(min(0.0, pool.logp[row] + excess - pool.logp.max()))
    return mass / (1 + mass)


def _axes(
    refinement: Refinement, field: Array, shared: Array, rng: Rng
) -> tuple[Array, Array] | None:
    """Return the field's mode at a central φ, and axes that suit its curvature at other φ too."""
    problem, mean = refinement.problem, refinement.bulk.mean
    spread = np.linalg.norm(refinement.bulk.factor, axis=1)
    centre = _peak(_given(problem, shared, mean[shared]), mean[field], np.diag(0.3 * spread[field]))
    if not centre.regular[0]:
        return None
    (x,), (frame,), precisions, weights = centre.x, centre.frame, [], []
    # A basis must be most exact in a funnel's neck, which the first fit is apt to have missed.
    reach = np.maximum(spread, 0.5 * problem.space.is_transformed)[shared]
    steps = rng.choice([-1, 1], (3, len(shared))) * rng.uniform(0.5, 1, (3, len(shared)))
    for step, distance in zip((*steps, *-steps), (1, 2, 8) * 2, strict=True):
        phi = mean[shared] + step * distance * reach
        other = _peak(_mirrored(_given(problem, shared, phi), x), x, frame)
        if other.regular[0]:
            root = np.linalg.solve(other.frame[0], frame)
            precisions.append(root.T @ root)
            weights.append(distance**-3.0)
    if len(precisions) < 4:
        return None

    def losses(vectors: Array) -> Array:
        turned = vectors.T @ np.array(precisions) @ vectors
        diagonals = np.log(np.einsum("kii->ki", turned)).sum(axis=1)
        return (diagonals - np.linalg.slogdet(turned)[1]) / 2

    best = min((np.linalg.eigh(p)[1] for p in precisions), key=lambda v: losses(v) @ weights)
    lost = losses(best)
    _log.debug("field: losses %s", lost)
    return (x, frame @ best) if np.median(lost) < MOST_LOSS else None


class AxisMatcher(NormalMatcher):
    """Matches a normal to each axis. The model's terms do not split, so each is probed in turn."""

    def __init__(self, groups: Groups, start: Array) -> None:
        super().__init__(groups, start)
        self.evaluations = 2 * groups.members.size

    def _newton(self, shared: Array, centre: Array, frame: Array) -> tuple[Array, Array, Array]:
        groups, field = self.groups, self.groups.members[0]
        log_density, size = groups.problem.log_density, groups.problem.size
        z, scale = np.zeros((len(shared), size)), np.ones((len(shared), len(field)))
        z[:, groups.shared], rows = shared, np.arange(len(z))
        logp, axes = log_density(z), np.eye(size)[field]
        for _ in range(8):
            steps = scale[rows, :, None] * axes
            up, down = (
                log_density(np.concatenate(z[rows, None] + side * steps)).reshape(len(rows), -1)
                - logp[rows, None]
                for side in (1, -1)
            )
            change = np.fmax(-(up + down), 1e-6).clip(max=1e12) ** -0.5
            slope = np.nan_to_num(change * (up - down) / 2).clip(-1e6, 1e6)
            scale[rows] *= change
            z[np.ix_(rows, field)] += scale[rows] * slope
            # The parabolas' own peak is not to be trusted: far out, it is all rounding error.
            promised = logp[rows] + (slope**2).sum(axis=1) / 2
            logp[rows] = log_density(z[rows])
            rows = rows[np.isfinite(logp[rows]) & (np.abs(logp[rows] - promised) > 0.05)]
            if not rows.size:
                break
        log_masses = np.column_stack([np.log(scale * np.sqrt(2 * np.pi)), logp])
        return z[:, field, None], scale[..., None, None], log_masses

    def _locations(
        self, regress: Regress, found: Array, scales: Array, solved: Array
    ) -> Regression:
        fits = [regress(z, solved / scale**2) for z, scale in zip(found[0], scales[0], strict=True)]
        return Regression(fits[0].pairs, np.concatenate([fit.coefficients for fit in fits]))

    def _shapes(self, shared: Array, found: Array, frame: Array) -> Shapes:
        count = self.groups.members.size
        return Shapes.with_floor(np.tile(LOG_STRETCH - NODES**2 / 2, (count, 1)), 0.02 / count)
