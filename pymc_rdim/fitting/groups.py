"""Finding groups of effects that are independent given the other coordinates."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy

from pymc_rdim.fitting.problem import Problem
from pymc_rdim.numerics import Array, Rng

MIN_GROUPS, MAX_EFFECTS, MAX_SHARED, MAX_LEVELS = 3, 4, 40, 32
MIN_CLASSES = 16  # Fewer integers than this are tabulated jointly.


@dataclass(frozen=True)
class Groups:
    """A log density that is a sum of one term for each group and one for φ alone.

    Attributes
    ----------
    members : array of int, shape (effect, group)
    collector : sparse array, optional
        Adds the model's elementwise terms into the groups' terms, then φ's, if they split so.
    """

    problem: Problem
    shared: Array
    members: Array
    collector: "scipy.sparse.csr_array | None" = None

    def terms(self, shared: Array, effects: Array) -> Array:
        """Return terms of shape (row, group + 1) for effects of shape (row, group, effect)."""
        assert self.problem.terms is not None and self.collector is not None
        x = np.empty((len(shared), self.problem.size))
        x[:, self.shared], x[:, self.members.T] = shared, effects
        step = max(1, 2**20 // self.collector.shape[1])
        parts = [
            self.collector @ self.problem.terms(x[i : i + step]).T for i in range(0, len(x), step)
        ]
        return np.fmax(np.concatenate(parts, axis=1).T, -np.inf)


def find_groups(problem: Problem, x: Array, rng: Rng) -> Groups | None:
    """Look for vectors of effects whose entries each touch their own terms; x has finite density.

    The test is numerical. A mistake costs speed and not exactness, as the chain uses the whole π.
    """
    for members in _candidates(problem):
        shared = np.setdiff1d(np.arange(problem.size), members)
        if len(members) <= MAX_EFFECTS and len(shared) <= MAX_SHARED:
            collector = _collector(problem, x, members, rng)
            if collector is not None:
                return Groups(problem, shared, members, collector)
    return None


def _candidates(problem: Problem) -> Iterator[Array]:
    """Yield coordinates of shape (effect, group): reals of one length, or one vector of classes."""
    space, reference = problem.space, problem.reference
    variables = [
        np.arange(where.start, where.stop).reshape(shape)
        for where, shape in zip(space.slices, space.shapes, strict=True)
    ]
    reals = [v for v in variables if not (space.is_integer | space.is_angle)[v].any()]
    for groups in sorted({n for v in reals for n in v.shape if n >= MIN_GROUPS}, reverse=True):
        blocks = [np.moveaxis(v, v.shape.index(groups), -1) for v in reals if groups in v.shape]
        yield np.concatenate([block.reshape(-1, groups) for block in blocks])
    for v in variables:
        if v.size >= MIN_CLASSES and (space.is_integer & reference.boxed)[v].all():
            is_alike = not np.ptp(reference.centre[v]) and not np.ptp(reference.scale[v])
            if is_alike and 1 < 2 * reference.scale[v].max() <= MAX_LEVELS:
                yield v.reshape(1, -1)


def _collector(
    problem: Problem, x: Array, members: Array, rng: Rng
) -> "scipy.sparse.csr_array | None":
    """Move the groups whose number has each bit set, then clear, and see which terms change."""
    assert problem.terms is not None
    groups = members.shape[1]
    nudge = 0.01 * problem.reference.scale * rng.uniform(0.5, 1, (2, problem.size))
    # Zero is a special point: a coefficient there hides its dependence on another.
    is_integer = problem.space.is_integer
    x = x + nudge[0] * ~is_integer
    nudge[1, is_integer] = np.where(np.rint(x) < problem.reference.centre, 1, -1)[is_integer]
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
