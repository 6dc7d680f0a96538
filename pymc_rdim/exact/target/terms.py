"""Which elementwise terms of a log density each of some units touches, found by moving them.

The units whose number has a given bit set are moved together, and then the others. A term that one
unit owns changes with exactly one of the two, so log₂ n such tests spell out its owner's number.
"""

import numpy as np
import scipy

from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array

NOBODY = -1
ROUNDING = 1e-11  # A batched product may round differently in another row.


def owners(posterior: Posterior, x: Array, moved: Array, members: Array) -> Array | None:
    """Return the unit that each term involves at any row of x; None if one involves two.

    Parameters
    ----------
    x, moved : array
        Points with positive density, and for each the other values that its units are given.
    members : array of int
        Each unit's coordinates, in a row.
    """
    assert posterior.structure is not None
    terms = posterior.structure.terms
    base = terms(x)
    owner, touched = np.zeros(base.shape[1], int), np.zeros(base.shape[1], bool)
    for bit in range(max(1, (len(members) - 1).bit_length())):
        points, is_set = np.array([x, x]), (np.arange(len(members)) >> bit) % 2 == 1
        for rows, chosen in zip(points, (members[is_set], members[~is_set]), strict=True):
            rows[:, chosen] = moved[:, chosen]
        change = np.abs(terms(np.concatenate(points)).reshape(2, *base.shape) - base)
        with_set, with_clear = (change > ROUNDING * (1 + np.abs(base))).any(axis=1)
        if (with_set & with_clear).any():
            return None
        owner, touched = owner + (with_set << bit), touched | with_set | with_clear
    return np.where(touched, owner, NOBODY)


def possible(posterior: Posterior, x: Array) -> Array:
    """Return the rows that have positive density."""
    return x[np.isfinite(posterior.log_density(x))]


def collector(owner: Array, units: int) -> "scipy.sparse.csr_array":
    """Return the matrix that adds terms by their owner, with those that have none last."""
    entries = np.ones(len(owner)), (owner % (units + 1), np.arange(len(owner)))
    return scipy.sparse.csr_array(entries, shape=(units + 1, len(owner)))
