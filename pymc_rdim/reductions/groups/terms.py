"""Finding vectors of real effects whose entries each touch terms of their own."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.target.terms import NOBODY, collector, owners, possible
from pymc_rdim.numerics import Array, Rng, row_blocks
from pymc_rdim.reductions.marginal import across_the_prior

MIN_GROUPS = 3
MAX_EFFECTS = 4  # In a group. Newton's method takes differences in every pair of them.
MAX_HYPERPARAMETERS = 40  # Every effect is regressed on all of them.
NUDGE = 0.01  # Of the prior's scale, to see which terms change.
BLOCK_FLOATS = 2**20


@dataclass(frozen=True)
class Groups:
    """A log density that is a sum of one term for each group and one for φ alone.

    Attributes
    ----------
    members : array of int, shape (effect, group)
    owner : array of int
        The group that each of the model's elementwise terms involves.
    """

    posterior: Posterior
    hyperparameters: Array
    members: Array
    owner: Array

    @cached_property
    def _collector(self) -> "scipy.sparse.csr_array":
        return collector(self.owner, self.members.shape[1])

    def joined(self, phi: Array, effects: Array) -> Array:
        """Return whole rows."""
        x = np.empty((len(phi), self.posterior.size))
        x[:, self.hyperparameters], x[:, self.members.T] = phi, effects
        return x

    def terms(self, phi: Array, effects: Array) -> Array:
        """Return terms of shape (row, group + 1) for effects of shape (row, group, effect)."""
        assert self.posterior.structure is not None
        x, terms = self.joined(phi, effects), self.posterior.structure.terms
        blocks = row_blocks(len(x), len(self.owner), BLOCK_FLOATS)
        parts = [self._collector @ terms(x[rows]).T for rows in blocks]
        return np.fmax(np.concatenate(parts, axis=1).T, -np.inf)

    def hold_at(self, x: Array, rng: Rng) -> bool:
        """Say whether each term involves no other group than its own at these points."""
        owner = _owners(self.posterior, x, self.members, rng)
        return owner is not None and bool(((owner == self.owner) | (owner == NOBODY)).all())


def find_groups(posterior: Posterior, x: Array, rng: Rng) -> Groups | None:
    """Return the most groups that are independent given φ, at x and across φ's prior."""
    for members in posterior.space.vectors(MIN_GROUPS):
        hyperparameters = np.setdiff1d(np.arange(posterior.size), members)
        if len(members) > MAX_EFFECTS or len(hyperparameters) > MAX_HYPERPARAMETERS:
            continue
        points = np.vstack([x, across_the_prior(posterior, x, hyperparameters, rng)])
        if (owner := _owners(posterior, points, members, rng)) is not None:
            return Groups(posterior, hyperparameters, members, owner)
    return None


def _owners(posterior: Posterior, x: Array, members: Array, rng: Rng) -> Array | None:
    x = possible(posterior, x)
    moved = x + NUDGE * posterior.rough_prior.scale * rng.uniform(0.5, 1, x.shape)
    return owners(posterior, x, moved, members.T) if len(x) else None
