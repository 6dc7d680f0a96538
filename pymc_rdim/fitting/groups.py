"""Finding groups of effects that are independent given the other coordinates."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse

from pymc_rdim.fitting.problem import Problem
from pymc_rdim.numerics import Array, Rng

MIN_GROUPS, MAX_EFFECTS, MAX_SHARED = 16, 4, 40
SPACING = 1.2  # Standard deviations between the points of a difference; wide, to see skew.


@dataclass(frozen=True)
class Groups:
    """A log density that is a sum of one term for each group and one for φ alone.

    Attributes
    ----------
    members : array of int, shape (effect, group)
    collector : sparse array
        Adds the model's elementwise terms into the groups' terms, then φ's.
    """

    problem: Problem
    shared: Array
    members: Array
    collector: scipy.sparse.csr_array

    def terms(self, shared: Array, effects: Array) -> Array:
        """Return the terms with shape (row, group + 1), for effects of shape (row, group, effect)."""
        assert self.problem.terms is not None
        x = np.empty((len(shared), self.problem.size))
        x[:, self.shared], x[:, self.members.T] = shared, effects
        step = max(1, 2**20 // self.collector.shape[1])
        parts = [
            self.collector @ self.problem.terms(x[i : i + step]).T for i in range(0, len(x), step)
        ]
        return np.fmax(np.concatenate(parts, axis=1).T, -np.inf)

    def fit_normals(self, shared: Array, centre: Array, frame: Array) -> tuple[Array, Array, Array]:
        """Match a normal to every group's conditional density, for each row of φ at once.

        Parameters
        ----------
        centre, frame : arrays that broadcast to (row, group, effect) and (..., effect, effect)
            Where Newton's method starts. Frames are lower Cholesky factors.

        Returns
        -------
        centre, frame, log_masses
            The last has shape (row, group + 1), and ends with φ's own term.
        """
        effects, groups = self.members.shape
        shape = (len(shared), groups, effects)
        centre = np.array(np.broadcast_to(centre, shape))
        frame = np.array(np.broadcast_to(frame, (*shape, effects)))
        log_masses = np.full((len(shared), groups + 1), -np.inf)
        left, right = np.triu_indices(effects, 1)
        unit = np.eye(effects)
        stencil = SPACING * np.vstack([np.zeros(effects), unit, -unit, unit[left] + unit[right]])
        rows = np.arange(len(shared))
        for sweep in range(50):
            points = centre[rows] + np.einsum("rgab,sb->srga", frame[rows], stencil)
            terms = self.terms(np.tile(shared[rows], (len(stencil), 1)), np.concatenate(points))
            terms = terms.reshape(len(stencil), len(rows), -1)
            height = terms[0, :, :-1]
            rises = np.moveaxis(
                np.nan_to_num(terms[1:, :, :-1] - height, nan=0).clip(-1e8, 1e8), 0, -1
            )
            up, down, corners = np.split(rises, [effects, 2 * effects], axis=-1)
            precision = -(up + down)[..., None] * unit
            cross = up[..., left] + up[..., right] - corners
            precision[..., left, right] = precision[..., right, left] = cross
            change = _inverse_root(precision / SPACING**2)
            slope = np.einsum("rgab,rga->rgb", change, (up - down) / (2 * SPACING))
            frame[rows] = np.einsum("rgab,rgbc->rgac", frame[rows], change)
            # Steps start cautious, for terms that grow exponentially, and lengthen.
            step = slope.clip(-4 * 2.0**sweep, 4 * 2.0**sweep)
            centre[rows] += np.einsum("rgab,rgb->rga", frame[rows], step)
            log_volume = np.log(np.einsum("rgaa->rga", frame[rows])).sum(axis=-1)
            log_masses[rows, :-1] = height + (slope**2).sum(axis=-1) / 2 + log_volume
            log_masses[rows, -1] = terms[0, :, -1]
            unsettled = np.maximum(np.abs(slope), np.abs(np.einsum("rgaa->rga", change) - 1))
            rows = rows[(unsettled.max(axis=(1, 2)) > 0.01) & np.isfinite(terms[0]).all(axis=1)]
            if not rows.size:
                break
        log_masses[rows] = np.where(unsettled.max() > 1, -np.inf, log_masses[rows])
        log_masses[:, :-1] += effects / 2 * np.log(2 * np.pi)
        return centre, frame, log_masses


def _inverse_root(precision: Array) -> Array:
    """Return lower M with M Mᵀ = precision⁻¹, by Gram-Schmidt, bounded where that is not definite."""
    size = precision.shape[-1]
    root = np.zeros_like(precision)
    for j in reversed(range(size)):
        column = root[..., j]
        column[..., j] = 1
        for later in range(j + 1, size):
            overlap = (root[..., later] * precision[..., j]).sum(axis=-1).clip(-30, 30)
            column -= overlap[..., None] * root[..., later]
        length = np.einsum("...a,...ab,...b->...", column, precision, column)
        column /= np.sqrt(np.abs(length).clip(1e-2, 1e2))[..., None]
    return root


def find_groups(problem: Problem, x: Array, rng: Rng) -> Groups | None:
    """Look for vectors of effects whose entries each touch their own terms; x has finite density.

    The test is numerical. A mistake costs speed and not exactness, as the chain uses the whole π.
    """
    space = problem.space
    continuous = [
        np.arange(where.start, where.stop).reshape(shape)
        for where, shape in zip(space.slices, space.shapes, strict=True)
        if shape and not (space.is_integer | space.is_angle)[where].any()
    ]
    for groups in sorted({n for v in continuous for n in v.shape if n >= MIN_GROUPS}, reverse=True):
        blocks = [
            np.moveaxis(v, v.shape.index(groups), -1).reshape(-1, groups)
            for v in continuous
            if groups in v.shape
        ]
        members = np.concatenate(blocks)
        shared = np.setdiff1d(np.arange(space.size), members)
        if len(members) <= MAX_EFFECTS and len(shared) <= MAX_SHARED:
            collector = _collector(problem, x, members, rng)
            if collector is not None:
                return Groups(problem, shared, members, collector)
    return None


def _collector(
    problem: Problem, x: Array, members: Array, rng: Rng
) -> scipy.sparse.csr_array | None:
    """Move the groups whose number has each bit set, then clear, and see which terms change."""
    assert problem.terms is not None
    groups = members.shape[1]
    nudge = 0.01 * problem.reference.scale * rng.uniform(0.5, 1, (2, problem.size))
    # Zero is a special point: a coefficient there hides its dependence on another.
    x = x + nudge[0] * ~problem.space.is_integer
    base = problem.terms(x[None])[0]
    if not np.isfinite(base).all():
        return None
    owner, touched = np.zeros(len(base), int), np.zeros(len(base), bool)
    for bit in range(int(groups - 1).bit_length()):
        points, is_set = np.array([x, x]), (np.arange(groups) >> bit) % 2 == 1
        for point, chosen in zip(points, (members[:, is_set], members[:, ~is_set]), strict=True):
            point[chosen] += nudge[1, chosen]
        with_set, with_clear = np.abs(problem.terms(points) - base) > 1e-12 * (1 + np.abs(base))
        if (with_set & with_clear).any():
            return None
        owner, touched = owner + (with_set << bit), touched | with_set | with_clear
    owner = np.where(touched, owner, groups)
    entries = np.ones(len(base)), (owner, np.arange(len(base)))
    return scipy.sparse.csr_array(entries, shape=(groups + 1, len(base)))
