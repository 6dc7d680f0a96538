"""Summing out labels, hidden Markov states and vectors of counts.

Given φ, the log density is a term for each state, or for each state and the one before it. So
π(φ) is a product of sums, or the forward algorithm's (Baum and others, 1970), and θ is drawn
exactly.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations_with_replacement
from math import comb

import numpy as np

from pymc_rdim.budgets import MOST_HYPERPARAMETERS, TOLERATED_MASS
from pymc_rdim.densities.conditioned import BLOCK_FLOATS, Conditioned
from pymc_rdim.densities.student.fit import robust_scale
from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.target.terms import NOBODY, collector, owners, possible
from pymc_rdim.learning.audit import LIGHT, Audit, AuditPlan, Explorer
from pymc_rdim.learning.candidate import Candidate
from pymc_rdim.numerics import Array, Rng, log_sum_exp, normalise
from pymc_rdim.reductions import marginal
from pymc_rdim.reductions.reduction import Lift, Option, Reduction
from pymc_rdim.reductions.states.density import States
from pymc_rdim.search.probes import finite_start
from pymc_rdim.search.start import Start

MIN_LABELS = 16  # Fewer single integers than this are tabulated jointly.
MAX_TABLES = 128  # Evaluations of the model for one φ.
# Counts with no upper bound get so many levels more than twice their start. That is too few if the
# posterior comes within this share of the last.
COUNT_LEVELS, NEAR_CUT = 48, 0.8
STEPS_OUT = 2048  # Points outside the listed levels that must all have zero density.
STATES_PER_BATCH = 10  # In a chain, the pass over this many costs about one batch of the model.


def summed_states(posterior: Posterior, start: Start, rng: Rng) -> list[Option]:
    """Offer each vector of integers that is independent or Markov given φ."""
    if not posterior.has_integers:
        return []
    x, options = finite_start(posterior, start.points, rng), []
    for members, levels in _vectors(posterior, x):
        hyperparameters = np.setdiff1d(np.arange(posterior.size), members)
        if len(hyperparameters) > MOST_HYPERPARAMETERS:
            continue
        states = _read(posterior, x[None], members, levels)
        phi = marginal.across_the_prior(posterior, x, hyperparameters, rng)[:, hyperparameters]
        phi = np.vstack([x[hyperparameters], phi])
        while (
            states is not None and (wider := _reread(posterior, states, x, phi, rng)) is not states
        ):
            states = wider
        if states is not None:
            options.append(
                Option(len(hyperparameters), partial(_prepare, posterior, start, states, x))
            )
    return options


def _prepare(posterior: Posterior, start: Start, states: States, x: Array) -> "SummedStates":
    hyperparameters, density, inner = states.hyperparameters, _density(states), None

    def log_marginal(phi: Array) -> Array:
        return np.concatenate([states.log_marginal(phi[rows]) for rows in density.blocks(len(phi))])

    if len(hyperparameters):
        passes = len(states.members) // STATES_PER_BATCH if states.is_chain else 0
        inner = marginal.marginal_posterior(
            posterior, hyperparameters, log_marginal, states.cost, len(states.levels) + passes
        )
        start = marginal.marginal_start(inner, start, hyperparameters, x[hyperparameters])
    return SummedStates(posterior, inner, start, states, x)


@dataclass(frozen=True, eq=False)
class SummedStates(Reduction):
    """The posterior of φ with these ``states`` summed out, as they were first read at ``x``."""

    states: States
    x: Array

    def lift(self, inner: Candidate | None, rng: Rng) -> Lift | None:
        """Draw the states given φ, unless they turn out to have other levels or terms there."""
        phi = marginal.across_the_fit(self.posterior, inner, rng)
        if _reread(self.posterior, self.states, self.x, phi, rng) is not self.states:
            return None
        density = replace(_density(self.states), marginal=inner.density if inner else None)
        posterior, count = (
            marginal.whole_posterior(self.posterior, density, inner),
            LIGHT.at(density.cost),
        )
        walkers, log_mass, _ = marginal.wide_trials(posterior, density, inner, 2 * count, rng)
        if _is_open(posterior, self.states):
            highest = walkers.x[:, self.states.members.ravel()].max(axis=1)
            if (
                normalise(log_mass) @ (highest > NEAR_CUT * self.states.levels.max())
                > TOLERATED_MASS
            ):
                return None
        frame = Ellipsoid.upright(*robust_scale(walkers.x, normalise(log_mass)))
        move = Explorer(posterior, walkers.x, frame, least_reals=np.inf)
        plan = AuditPlan(walkers, log_mass, move, count, recorded=density.hyperparameters)
        return Lift(posterior, inner, density, plan, log_sum_exp(log_mass))

    def price(self, lift: Lift, found: Audit, rng: Rng) -> Candidate | None:
        """Choose c by whole trials."""
        return marginal.price_marginal(lift, found, rng)


def _density(states: States) -> Conditioned:
    return Conditioned(states.hyperparameters, states.members.ravel(), None, states)


def _vectors(posterior: Posterior, x: Array) -> Iterator[tuple[Array, Array]]:
    """Yield coordinates of shape (state, integer), with the values that a state can take at x."""
    space, prior = posterior.space, posterior.rough_prior
    for where in sorted(space.coordinates, key=lambda where: -where.size):
        if not where.ndim or not space.is_integer[where].all():
            continue
        totals = np.rint(x[where]).sum(axis=-1).astype(int)
        width, total = where.shape[-1], int(totals.flat[0])
        if not np.ptp(totals) and total > 0 and comb(total + width - 1, total) <= MAX_TABLES:
            picks = combinations_with_replacement(range(width), total)
            yield where.reshape(-1, width), np.array([np.bincount(p, None, width) for p in picks])
        if where.size >= MIN_LABELS and prior.boxed[where].all():
            lowest = np.ceil((prior.centre - prior.scale)[where].min())
            highest = (prior.centre + prior.scale)[where].max()
            levels = np.arange(lowest, min(highest, lowest + MAX_TABLES + 1))[:, None]
            # Time may run along either end of an array of sequences.
            for arranged in (where, where.T)[: where.ndim]:
                yield arranged.reshape(-1, 1), levels
        elif where.size >= MIN_LABELS and x[where].min() >= 0:
            yield (
                where.reshape(-1, 1),
                np.arange(COUNT_LEVELS + 2 * np.rint(x[where].max()))[:, None],
            )


def _read(posterior: Posterior, x: Array, members: Array, levels: Array) -> States | None:
    """Find which terms each state touches at these points; None unless at most a chain."""
    if not 2 <= len(levels) <= MAX_TABLES:
        return None
    present = (np.rint(x[:, members])[:, :, None] == levels).all(axis=3).argmax(axis=2)
    # A flat prior's term changes only past its bound, so states also go to both ends.
    ends = (0, len(levels) - 1) if len(levels) > 2 else ()
    chosen = np.vstack([(present + 1) % len(levels), *(np.full_like(present, end) for end in ends)])
    x = np.tile(x, (1 + len(ends), 1))
    moved = x.copy()
    moved[:, members] = levels[chosen]
    first, second = (owners(posterior, x, moved, members[parity::2]) for parity in (0, 1))
    if first is None or second is None:
        return None
    even = np.where(first == NOBODY, NOBODY, 2 * first)
    odd = np.where(second == NOBODY, NOBODY, 2 * second + 1)
    is_pair = (even != NOBODY) & (odd != NOBODY)
    is_chain = bool(is_pair.any())
    if (np.abs(even - odd)[is_pair] != 1).any() or (is_chain and len(levels) ** 2 > MAX_TABLES):
        return None
    hyperparameters = np.setdiff1d(np.arange(posterior.size), members)
    adder = collector(np.maximum(even, odd), len(members))
    states = States(hyperparameters, members, levels, adder, is_chain, posterior.cost)
    return states.bound(posterior, hyperparameters)


def _reread(posterior: Posterior, states: States, x: Array, phi: Array, rng: Rng) -> States | None:
    """Return the very same states if they hold at these φ too; otherwise wider ones, or None."""
    points, _ = _density(states).complete(rng, phi)
    levels = _levels_at(posterior, states, x, points, rng)
    if levels is None:
        return None
    found = _read(posterior, np.vstack([x, possible(posterior, points)]), states.members, levels)
    return found and _merged(states, found)


def _merged(old: States, new: States) -> States | None:
    """Return the old reading if it covers the new one, or else one that covers both, or None."""
    gaps = np.abs(old.owners - new.owners)[(old.owners != NOBODY) & (new.owners != NOBODY)]
    is_chain = old.is_chain or new.is_chain or bool(gaps.any())
    if (gaps > 1).any() or (is_chain and len(new.levels) ** 2 > MAX_TABLES):
        return None
    is_same = len(new.levels) == len(old.levels) and is_chain == old.is_chain
    if is_same and (new.owners <= old.owners).all():
        return old
    adder = collector(np.maximum(old.owners, new.owners), len(new.members))
    return replace(new, collector=adder, is_chain=is_chain)


def _levels_at(
    posterior: Posterior, states: States, x: Array, points: Array, rng: Rng
) -> Array | None:
    """Return levels that hold every value seen to be possible at these points' φ, or None."""
    members, levels = states.members, states.levels
    count = int(np.clip(BLOCK_FLOATS // posterior.size, len(points), STEPS_OUT))
    steps, rows = points[rng.integers(len(points), size=count)], np.arange(count)[:, None]
    # Either one state steps out or all do, as a bound may be one state's own or hold them all.
    chosen = rng.integers(len(members), size=(count, 1)) == np.arange(len(members))
    chosen |= rng.random((count, 1)) < 0.5
    signs = rng.choice([-1, 1], (count, 1))
    if members.shape[1] > 1:
        steps[rows, members[:, rng.integers(members.shape[1], size=count)].T] += signs * chosen
        is_listed = not len(possible(posterior, steps)) and _has_one_total(
            posterior, states, x, points
        )
        return levels if is_listed else None
    if _is_open(posterior, states):
        return levels
    distances = np.floor(MAX_TABLES ** rng.random((count, 1)) ** 2)
    values = np.where(signs > 0, levels.max() + distances, levels.min() - distances)
    steps[:, members[:, 0]] = np.where(chosen, values, steps[:, members[:, 0]])
    seen = np.r_[levels.ravel(), values[np.isfinite(posterior.log_density(steps))].ravel()]
    return np.arange(seen.min(), seen.max() + 1)[:, None]


def _is_open(posterior: Posterior, states: States) -> bool:
    """Say whether the states are counts with no upper bound, whose levels have been cut off."""
    return states.members.shape[1] == 1 and not posterior.rough_prior.boxed[states.members].all()


def _has_one_total(posterior: Posterior, states: States, x: Array, points: Array) -> bool:
    """Say whether the listed counts are possible whatever the other integers are."""
    phi = np.where(posterior.space.is_integer, points, x)[:, states.hyperparameters]
    return not states.has_no_level(phi).any()
