"""Fitting a latent field, such as a random walk or a spline, whose scale is unknown.

Given φ, its precision is often a sum of two fixed matrices with weights that depend on φ. One basis
diagonalises both, and along its axes the field falls into independent groups.
"""

import logging
from dataclasses import replace

import numpy as np

from pymc_rdim.envelopes.linear import Linear
from pymc_rdim.envelopes.shapes import LOG_STRETCH, NODES, Shapes
from pymc_rdim.envelopes.student import Independent
from pymc_rdim.errors import ModelError
from pymc_rdim.fitting.climb import Climbers, climb
from pymc_rdim.fitting.groups import Groups
from pymc_rdim.fitting.hierarchy import fit_hierarchy
from pymc_rdim.fitting.integrators import NormalMatcher
from pymc_rdim.fitting.refine import Refinement
from pymc_rdim.numerics import Array, Rng

_log = logging.getLogger(__name__)

LEAST_VECTOR, LEAST_FIELD, MOST_SHARED = 5, 12, 12
MOST_SECONDS = 1e-3  # For one probe along every axis.
MOST_LOSS = 0.7  # Nats lost, at a typical φ, by taking the axes to be independent.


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
    _log.debug("field: %s", fitted and fitted.plan)
    return None if fitted is None else Linear(fitted.density, origin, basis)


def _axes(
    refinement: Refinement, field: Array, shared: Array, rng: Rng
) -> tuple[Array, Array] | None:
    """Return the field's mode at a central φ, and axes that suit its curvature at other φ too."""
    problem, bulk = refinement.problem, refinement.bulk
    spread = np.linalg.norm(bulk.factor, axis=1)

    def mode(phi: Array, start: Array, frame: Array) -> Climbers:
        def evaluate(rows: Array) -> Array:
            x = np.empty((len(rows), problem.size))
            x[:, shared], x[:, field] = phi, rows
            return problem.log_density(x)

        return climb(problem.restricted(field, evaluate), start, evaluate(start), frame)

    centre = mode(bulk.mean[shared], bulk.mean[None, field], np.diag(0.3 * spread[field]))
    if not centre.regular[0]:
        return None
    frame, precisions = centre.frame[0], []
    for step in rng.choice([-1, 1], (4, len(shared))) * rng.uniform(0.5, 1.5, (4, len(shared))):
        other = mode(bulk.mean[shared] + step * spread[shared], centre.x, frame)
        if not other.regular[0]:
            return None
        root = np.linalg.solve(other.frame[0], frame)
        precisions.append(root.T @ root)

    def loss(vectors: Array) -> float:
        turned = vectors.T @ np.array(precisions) @ vectors
        diagonals = np.log(np.einsum("kii->ki", turned)).sum(axis=1)
        return float(np.mean(diagonals - np.linalg.slogdet(turned)[1]) / 2)

    best = min((np.linalg.eigh(precision)[1] for precision in precisions), key=loss)
    _log.debug("field: loss %.2f", loss(best))
    return (centre.x[0], frame @ best) if loss(best) < MOST_LOSS else None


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
        height, axes = log_density(z), np.eye(size)[field]
        for _ in range(3):
            steps = scale[rows, :, None] * axes
            up, down = (
                log_density(np.concatenate(z[rows, None] + side * steps)).reshape(len(rows), -1)
                - height[rows, None]
                for side in (1, -1)
            )
            change = np.fmax(-(up + down), 1e-6).clip(max=1e12) ** -0.5
            slope = np.nan_to_num(change * (up - down) / 2).clip(-1e6, 1e6)
            scale[rows] *= change
            z[np.ix_(rows, field)] += scale[rows] * slope
            # The parabolas' own peak is not to be trusted: far out, it is all rounding error.
            promised = height[rows] + (slope**2).sum(axis=1) / 2
            height[rows] = log_density(z[rows])
            rows = rows[np.isfinite(height[rows]) & (np.abs(height[rows] - promised) > 0.05)]
            if not rows.size:
                break
        log_masses = np.column_stack([np.log(scale * np.sqrt(2 * np.pi)), height])
        return z[:, field, None], scale[..., None, None], log_masses

    def _shapes(self, shared: Array, found: Array, frame: Array) -> Shapes:
        count = self.groups.members.size
        return Shapes.with_floor(np.tile(LOG_STRETCH - NODES**2 / 2, (count, 1)), 0.02 / count)
