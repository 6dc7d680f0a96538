"""Metropolis steps of many sites at once, where each touches terms of log π that are its own.

Every site is offered a new value y, and takes it with probability a = min(1, exp of the rise in its
own terms). Swapping the taken values between x and y is an involution, so the whole step has the
correction P(these choices | swapped) / P(these choices | x, y). If the sites are independent, that
cancels the change in π and nothing is rejected. If they are not, the step is still exact.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.target.terms import NOBODY, collector, owners
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.storage import stored

LEAST_SITES, MOST_EFFECTS = 4, 4  # Fewer sites are as quick to step one by one.
SPACINGS = 1, 2, 3  # In a chain or a field, only sites that are some way apart share no term.
PROBES = 32  # Draws at which that is read.
STEPS = 3  # Behind one test of the whole.
EVALUATIONS = 3 * STEPS + 2  # Three of the terms in each step, one before, and π at the end.
LOG_STRIDES = -2.5, 0.5  # Of a difference between two draws. Near one, it passes between modes.
LEAP_SHARE, RESCALING_SHARE = 0.12, 0.12  # Steps that cross the prior, and a heavy tail.


@stored("SiteSet")
@dataclass(frozen=True, eq=False)
class Sites:
    """Coordinates of shape (site, effect), and the site that owns each elementwise term."""

    members: Array
    owner: Array

    @cached_property
    def _collector(self) -> "scipy.sparse.csr_array":
        return collector(self.owner, len(self.members))[:-1]

    def with_own_terms(self, size: int) -> "Sites":
        """Return them for a density with one more term for each of so many coordinates."""
        owner = np.full(size, NOBODY)
        owner[self.members] = np.arange(len(self.members))[:, None]
        return Sites(self.members, np.r_[self.owner, owner])

    def _terms(self, posterior: Posterior, x: Array) -> Array:
        assert posterior.structure is not None
        return np.fmax(self._collector @ posterior.structure.terms(x).T, -np.inf).T

    def propose(
        self, posterior: Posterior, population: Array, frame: Ellipsoid, x: Array, rng: Rng
    ) -> tuple[Array, Array]:
        """Step every site several times; return the new points and their corrections."""
        members, terms, correction = self.members, self._terms(posterior, x), np.zeros(len(x))
        for _ in range(STEPS):
            y = x.copy()
            y[:, members], log_volume = offered(
                posterior, population, frame, members, x[:, members], rng
            )
            y = posterior.space.rounded(y)
            log_ratio = self._terms(posterior, y) - terms + log_volume
            is_taken = log_ratio > -rng.standard_exponential(log_ratio.shape)
            is_swapped = np.zeros(x.shape, bool)
            is_swapped[:, members] = is_taken[..., None]
            x, y = np.where(is_swapped, y, x), np.where(is_swapped, x, y)
            terms, others = np.split(self._terms(posterior, np.vstack([x, y])), 2)
            log_back = others - terms + np.where(is_taken, -log_volume, log_volume)
            chances = _log_chance(log_back, is_taken) - _log_chance(log_ratio, is_taken)
            correction += (chances + is_taken * log_volume).sum(axis=1)
        return x, correction


def _log_chance(log_ratio: Array, is_taken: Array) -> Array:
    """Return the log probability that Metropolis tests decide so."""
    log_taken = np.minimum(np.fmax(log_ratio, -np.inf), 0)
    return np.where(is_taken, log_taken, np.log(-np.expm1(log_taken)))


def offered(
    posterior: Posterior,
    population: Array,
    frame: Ellipsoid,
    members: Array,
    values: Array,
    rng: Rng,
) -> tuple[Array, Array]:
    """Step values of shape (row, site, effect); also return each site's log Jacobian."""
    prior, shape = posterior.rough_prior, (*values.shape[:2], 1)
    is_integer = posterior.space.is_integer[members]
    first, second = population[rng.integers(len(population), size=(2, *shape)), members]
    steps = (first - second) * np.exp(rng.uniform(*LOG_STRIDES, shape))
    # An integer that all the draws agree on would never move by their differences.
    steps = np.where(is_integer, np.sign(steps) + np.rint(steps), steps)
    kind = rng.random(shape)
    steps = np.where(kind < LEAP_SHARE, prior.scale[members] * rng.normal(size=steps.shape), steps)
    # A label that left its range would be a bad index, and spoil every other site's terms.
    low, width = (prior.centre - prior.scale)[members], 2 * prior.scale[members]
    is_inside = (low <= values) & (values < low + width)
    around = np.where(is_inside, low + (values + steps - low) % width, values)
    new = np.where(prior.boxed[members] & is_integer, around, values + steps)
    is_rescaled = (kind > 1 - RESCALING_SHARE) & ~is_integer
    log_factor, centre = is_rescaled * rng.normal(size=shape), frame.mean[members]
    new = np.where(is_rescaled, centre + np.exp(log_factor) * (values - centre), new)
    return new, log_factor.sum(axis=2)


def find_sites(
    posterior: Posterior, population: Array, frame: Ellipsoid, rng: Rng
) -> tuple[Sites, ...]:
    """Return sets of sites that share no term, as far as steps from a few draws show."""
    if posterior.structure is None:
        return ()
    space, x, every = posterior.space, population[:PROBES], np.arange(posterior.size)[:, None]
    moved = offered(posterior, population, frame, every, x[..., None], rng)[0][..., 0]
    # A term may change only once its site has gone a long way, as at a switch.
    is_far = (np.arange(len(x)) % 2 == 0)[:, None] & ~space.is_integer
    moved = np.where(is_far, posterior.rough_prior.sample(rng, len(x)), moved)
    found: list[Sites] = []
    is_free = ~space.is_angle  # Their terms know nothing of the cut.
    singly = (where.reshape(1, -1) for where in space.coordinates if where.size >= LEAST_SITES)
    for members in (*space.vectors(LEAST_SITES), *singly):
        if len(members) > MOST_EFFECTS or not is_free[members].all():
            continue
        for spacing in SPACINGS:
            if sets := _spaced(posterior, x, moved, members.T, spacing):
                found, is_free[members] = found + sets, False
                break
    return tuple(found)


def _spaced(
    posterior: Posterior, x: Array, moved: Array, sites: Array, spacing: int
) -> list[Sites]:
    """Deal sites out into so many sets; return none if two in one set share a term."""
    sets = []
    for members in (sites[first::spacing] for first in range(spacing)):
        if (owner := owners(posterior, x, moved, members)) is None:
            return []
        sets.append(Sites(members, owner))
    return sets
