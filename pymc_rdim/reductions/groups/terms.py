"""Finding groups of coordinates that each touch terms of their own."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy

from pymc_rdim.exact.posterior import Problem
from pymc_rdim.numerics import Array

MIN_GROUPS, MAX_EFFECTS, MAX_SHARED = 3, 4, 40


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
    collector: "scipy.sparse.csr_array"

    def terms(self, shared: Array, effects: Array) -> Array:
        """Return terms of shape (row, group + 1) for effects of shape (row, group, effect)."""
        x = np.empty((len(shared), self.problem.size))
        x[:, self.shared], x[:, self.members.T] = shared, effects
        step = max(1, 2**20 // self.collector.shape[1])
        parts = [
            self.collector @ self.problem.terms(x[i : i + step]).T for i in range(0, len(x), step)
        ]
        return np.fmax(np.concatenate(parts, axis=1).T, -np.inf)


def find_groups(problem: Problem, x: Array, moved: Array) -> Groups | None:
    """Look for vectors of real effects whose entries each touch their own terms.

    The test is numerical: x has finite density, and ``moved`` is near it. A mistake costs speed and
    not exactness, as the chain uses the whole π.
    """
    for members in _candidates(problem):
        shared = np.setdiff1d(np.arange(problem.size), members)
        if len(members) <= MAX_EFFECTS and len(shared) <= MAX_SHARED:
            owner = owners(problem, x, moved, members.T)
            if owner is not None:
                return Groups(problem, shared, members, collector(owner, members.shape[1]))
    return None


def _candidates(problem: Problem) -> Iterator[Array]:
    """Yield the coordinates of the real variables with one length, in shape (effect, group)."""
    space = problem.space
    reals = [v for v in space.coordinates if not (space.is_integer | space.is_angle)[v].any()]
    for groups in sorted({n for v in reals for n in v.shape if n >= MIN_GROUPS}, reverse=True):
        blocks = [np.moveaxis(v, v.shape.index(groups), -1) for v in reals if groups in v.shape]
        yield np.concatenate([block.reshape(-1, groups) for block in blocks])


def owners(problem: Problem, x: Array, moved: Array, members: Array) -> Array | None:
    """Return the row of ``members`` that each term involves, or −1; None if one involves two.

    The rows whose number has each bit set, then clear, take their values from ``moved``.
    """
    base = problem.terms(x[None])[0]
    if not np.isfinite(base).all():
        return None
    owner, touched = np.zeros(len(base), int), np.zeros(len(base), bool)
    for bit in range(max(1, (len(members) - 1).bit_length())):
        points, is_set = np.array([x, x]), (np.arange(len(members)) >> bit) % 2 == 1
        for point, chosen in zip(points, (members[is_set], members[~is_set]), strict=True):
            point[chosen] = moved[chosen]
        with_set, with_clear = np.abs(problem.terms(points) - base) > 1e-12 * (1 + np.abs(base))
        if (with_set & with_clear).any():
            return None
        owner, touched = owner + (with_set << bit), touched | with_set | with_clear
    return np.where(touched, owner, -1)


def collector(owner: Array, groups: int) -> "scipy.sparse.csr_array":
    """Return the matrix that adds terms by their owner, with those that have none last."""
    entries = np.ones(len(owner)), (owner % (groups + 1), np.arange(len(owner)))
    return scipy.sparse.csr_array(entries, shape=(groups + 1, len(owner)))
