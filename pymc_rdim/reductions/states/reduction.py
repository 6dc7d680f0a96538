"""Summing out labels, hidden Markov states and vectors of counts."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations_with_replacement
from math import comb

import numpy as np

from pymc_rdim.densities.conditioned import Conditioned
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.exact.settings import Path
from pymc_rdim.fit.candidate import Fit
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.reductions.groups.terms import collector, owners
from pymc_rdim.reductions.marginal import Proposal, assemble, fit_marginal, marginal_problem
from pymc_rdim.reductions.states.density import States
from pymc_rdim.search.modes import finite_start

MIN_LABELS = 16  # Fewer single integers than this are tabulated jointly.
MAX_TABLES = 128  # Evaluations of the model for one φ.


def summed_states(problem: Problem, rng: Rng) -> list[Proposal]:
    """Propose an envelope for each vector of integers that is independent or Markov given φ."""
    if not problem.space.is_integer.any():
        return []
    x = finite_start(problem, rng)
    found = (_states(problem, x, *candidate, rng) for candidate in _candidates(problem, x))
    return [Proposal(len(s.shared), partial(_fit, problem, s, x, rng)) for s in found if s]


def _candidates(problem: Problem, x: Array) -> Iterator[tuple[Array, Array]]:
    """Yield coordinates of shape (state, integer), with the values that a state can take."""
    space, reference = problem.space, problem.reference
    for where in sorted(space.coordinates, key=lambda where: -where.size):
        if not where.ndim or not space.is_integer[where].all():
            continue
        totals = np.rint(x[where]).sum(axis=-1).astype(int)
        width, total = where.shape[-1], int(totals.flat[0])
        if not np.ptp(totals) and total > 0 and comb(total + width - 1, total) <= MAX_TABLES:
            picks = combinations_with_replacement(range(width), total)
            yield where.reshape(-1, width), np.array([np.bincount(p, None, width) for p in picks])
        if where.size >= MIN_LABELS and reference.boxed[where].all():
            lowest = np.ceil((reference.centre - reference.scale)[where].min())
            levels = np.arange(lowest, (reference.centre + reference.scale)[where].max())[:, None]
            # Time may run along either end of an array of sequences.
            for arranged in (where, where.T)[: where.ndim] if len(levels) <= MAX_TABLES else ():
                yield arranged.reshape(-1, 1), levels


def _states(problem: Problem, x: Array, members: Array, levels: Array, rng: Rng) -> States | None:
    shared = np.setdiff1d(np.arange(problem.size), members)
    if len(shared) > problem.effort.shared_size or len(levels) < 2:
        return None
    present = (np.rint(x[members])[:, None] == levels).all(axis=2).argmax(axis=1)
    moved = x.copy()
    moved[members] = levels[(present + 1) % len(levels)]
    first, second = (owners(problem, x, moved, members[parity::2]) for parity in (0, 1))
    if first is None or second is None:
        return None
    even, odd = (np.where(h < 0, -1, 2 * h + parity) for parity, h in enumerate((first, second)))
    is_pair = (even >= 0) & (odd >= 0)
    is_chain = bool(is_pair.any())
    if (np.abs(even - odd)[is_pair] != 1).any() or len(levels) ** (1 + is_chain) > MAX_TABLES:
        return None
    adder = collector(np.maximum(even, odd), len(members))
    states = States(shared, members, levels, adder, is_chain, problem.cost, problem.terms)
    return states if _is_covered(problem, states, x[None], rng) else None


def _is_covered(problem: Problem, states: States, x: Array, rng: Rng) -> bool:
    """Say whether a step out of the listed levels always has zero density."""
    x = x[rng.integers(len(x), size=max(64, 4 * states.members.shape[1]))]
    rows, members = (
        np.arange(len(x)),
        states.members[rng.integers(len(states.members), size=len(x))],
    )
    values = np.rint(x[rows[:, None], members])
    if members.shape[1] == 1:
        values[:, 0] = rng.choice([states.levels.min() - 1, states.levels.max() + 1], len(x))
    else:
        values[rows, rows % members.shape[1]] += rng.choice([-1, 1], len(x))
    x[rows[:, None], members] = values
    return not np.isfinite(problem.log_density(x)).any()


def _fit(problem: Problem, states: States, x: Array, rng: Rng) -> Fit | None:
    density, marginal = Conditioned(states.shared, states.members.ravel(), None, states), None

    def log_marginal(shared: Array) -> Array:
        return np.concatenate([states.log_marginal(shared[r]) for r in density.blocks(len(shared))])

    if len(states.shared):
        calls = len(states.levels) + states.is_chain * len(states.members) // 10
        of_shared = marginal_problem(problem, states.shared, log_marginal, states.cost, calls)
        marginal = fit_marginal(of_shared, x[states.shared], rng)
        density = replace(density, marginal=marginal.fit.density)
    fit = assemble(problem, density, marginal, Path(), rng)
    # The range of a state may change with φ.
    return fit if fit is not None and _is_covered(problem, states, fit.draws.x, rng) else None
