"""Fitting h(φ) ∏ h(θⱼ | φ): integrate the groups out, fit φ, then regress the groups on φ."""

from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np

from pymc_rdim.densities import features as kinds
from pymc_rdim.densities.features import ONE, Regression, atom
from pymc_rdim.densities.regression import least_squares
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.exact.settings import POINT
from pymc_rdim.exact.space import Space
from pymc_rdim.fit.candidate import Fit
from pymc_rdim.fit.pool import Pool
from pymc_rdim.numerics import Array, Rng, normalise, resample
from pymc_rdim.reductions.groups.density import GATES, Grouped, nearest, shared_atoms
from pymc_rdim.reductions.groups.group_laplace import NormalMatcher, Regress
from pymc_rdim.reductions.groups.terms import Groups, find_groups
from pymc_rdim.reductions.marginal import (
    Marginal,
    Proposal,
    assemble,
    fit_marginal,
    marginal_problem,
)
from pymc_rdim.search.modes import finite_start

MAX_SPREAD = 3.0


def independent_groups(problem: Problem, rng: Rng) -> list[Proposal]:
    """Propose an envelope if some vectors' entries are independent and unimodal given the rest."""
    x = finite_start(problem, rng)
    moved = x + 0.01 * problem.reference.scale * rng.uniform(0.5, 1, problem.size)
    if (groups := find_groups(problem, x, moved)) is None:
        return []
    # One φ takes a run of Newton's method, and more with each effect of a group.
    difficulty = 2 * len(groups.shared) + 3 * len(groups.members) - 4
    return [Proposal(difficulty, partial(_fit, groups, x, rng))]


def _fit(groups: Groups, x: Array, rng: Rng) -> Fit | None:
    matcher, problem = NormalMatcher(groups, x), groups.problem
    start = x[None, groups.shared]
    regress = _regressor(np.array([[ONE, ONE]]), start, np.ones(1), None)
    if (effects := matcher.conditional(start, start[0], regress, rng)) is None:
        return None
    density = Grouped(groups.shared, groups.members, None, (), (effects,))
    if not len(groups.shared):
        return assemble(problem, density, None, POINT, rng)
    # If the groups' shapes fail even at the φ that they were tabulated for, φ is not worth fitting.
    trials, log_h = density.complete(rng, start.repeat(64, axis=0))
    low, high = np.quantile(np.fmax(problem.log_density(trials) - log_h, -1e10), [0.3, 0.9])
    if len(groups.members) > 1 and high - low > MAX_SPREAD:
        return None
    cost = matcher.evaluations * (problem.cost + 2e-8 * problem.size)
    of_shared = marginal_problem(
        problem, groups.shared, matcher.log_marginal, cost, matcher.evaluations // 3
    )
    marginal = fit_marginal(replace(of_shared, roughness=matcher.roughness), start[0], rng)
    return _given_shared(matcher, marginal, rng)


def _regressor(pairs: Array, design: Array, weights: Array, region: StudentT | None) -> Regress:
    features = shared_atoms(design, region).features(pairs)

    def regress(targets: Array, precision: Array | float) -> Regression:
        targets = np.nan_to_num(targets.reshape(-1, len(design)))
        return Regression(pairs, least_squares(features, targets, weights * precision))

    return regress


def _given_shared(matcher: NormalMatcher, marginal: Marginal, rng: Rng) -> Fit | None:
    """Describe the groups near each mode of φ."""
    groups, pool, of_shared = matcher.groups, marginal.pool, marginal.fit.problem
    pairs = _pairs(of_shared.space)
    regions = tuple(mode for weight, mode in marginal.draft.students if weight > 1e-3)
    # The regressions must hold well into the tails of φ.
    pool.add(marginal.widened(), of_shared.affordable(0.03, 300, 3000))
    labels, conditionals = nearest(regions, pool.x), []
    for label, region in enumerate(regions):
        rows = _design(pool, (labels == label) & ~pool.held_out, 200 + 5 * len(pairs), rng)
        design, logp = pool.x[rows], pool.logp[rows]
        centre = design[logp.argmax()] if of_shared.space.is_integer.any() else region.mean
        regress = _regressor(pairs, design, np.exp((logp - logp.max()) / 3), region)
        if (effects := matcher.conditional(design, centre, regress, rng)) is None:
            return None
        conditionals.append(effects)
    density = Grouped(
        groups.shared, groups.members, marginal.fit.density, regions, (*conditionals,)
    )
    fit = assemble(groups.problem, density, marginal, POINT, rng)
    missed = _missed_mass(groups.problem, density, pool, of_shared.affordable(0.1, 400, 3000), rng)
    return None if fit is None else replace(fit, plan=fit.plan.missing(missed))


def _missed_mass(problem: Problem, density: Grouped, pool: Pool, count: int, rng: Rng) -> float:
    """Return the mass of φ where the regressions fail.

    Trials there all get low weights, and would raise no alarm. So they are compared with the
    integral, the lowest again and again, as any one may come from the defensive tails.
    """
    rows = np.flatnonzero(pool.held_out)[-count:]
    weights = normalise(pool.log_weights[rows])
    deficit, low = np.full(len(rows), -np.inf), np.arange(len(rows))
    for _ in range(8):
        x, log_h = density.complete(rng, pool.x[rows[low]])
        deficit[low] = np.fmax(deficit[low], problem.log_density(x) - log_h - pool.logp[rows[low]])
        low = np.argsort(deficit)[: len(low) // 2 + 1]
    typical = deficit[resample(weights, 200, rng)]
    spread = np.median(np.abs(typical - np.median(typical)))
    return float(weights @ ~(deficit > np.median(typical) - 3 - 6 * spread))


def _pairs(space: Space) -> Array:
    """Return the features of φ on which the groups depend."""
    size = space.size
    logged = np.flatnonzero(space.is_transformed)[:6].tolist()
    linear = [atom(i, kinds.LINEAR) for i in range(size)]
    gates = [atom(size * (1 + k) + i, kinds.LINEAR) for i in logged for k in range(len(GATES))]
    curved = range(size) if size <= 8 else logged
    pairs = [(ONE, ONE), *((a, ONE) for a in linear + gates)]
    pairs += [(atom(i, kind), ONE) for i in curved for kind in kinds.BENDS]
    pairs += [(a, b) for a in linear for b in gates] if size <= 12 else []
    pairs += [(linear[i], linear[j]) for i, j in combinations(range(size), 2) if {i, j} & {*curved}]
    return np.array(pairs)


def _design(pool: Pool, inside: Array, count: int, rng: Rng) -> Array:
    """Pick trials of φ in a region, spread evenly over the logps that can matter."""
    drop = pool.logp[inside].max() - pool.logp
    rows = np.flatnonzero(inside & (drop < 11 + pool.x.shape[1]))
    levels = drop[rows].astype(int)
    chance = 1 / np.sqrt(np.bincount(levels)[levels])
    return rng.choice(rows, min(count, len(rows)), replace=False, p=chance / chance.sum())
