"""Fitting h(φ) ∏ h(θⱼ | φ): integrate the groups out, fit φ, then regress the groups on φ."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from pymc_rdim.envelopes import features as kinds
from pymc_rdim.envelopes.density import Mixture
from pymc_rdim.envelopes.features import ONE, Regression, atom
from pymc_rdim.envelopes.grouped import GATES, Grouped, nearest, shared_atoms
from pymc_rdim.envelopes.space import Space
from pymc_rdim.envelopes.student import Independent, StudentT
from pymc_rdim.fitting import families
from pymc_rdim.fitting.constant import Plan, choose_constant
from pymc_rdim.fitting.fit import fit_joint
from pymc_rdim.fitting.groups import Groups
from pymc_rdim.fitting.integrators import Enumerator, NormalMatcher, Regress
from pymc_rdim.fitting.pool import Pool
from pymc_rdim.fitting.problem import Problem
from pymc_rdim.fitting.refine import DRAW_SECONDS, Refinement
from pymc_rdim.fitting.regression import least_squares
from pymc_rdim.numerics import Array, Rng, normalise, resample

TRIALS = 1500


@dataclass(frozen=True)
class HierarchyFit:
    """The envelope, its plan, trials from it, and the fit of φ if there is a φ."""

    density: Grouped
    plan: Plan
    pool: Pool
    marginal: Refinement | None


def _marginal_problem(integrator: Enumerator | NormalMatcher) -> Problem:
    whole, shared = integrator.groups.problem, integrator.groups.shared
    reference = whole.reference
    return Problem(
        evaluate=lambda rows: integrator.log_marginal(rows) if len(rows) else np.empty(0),
        space=whole.space.restricted(shared),
        reference=Independent(
            reference.centre[shared], reference.scale[shared], reference.boxed[shared]
        ),
        starts=whole.starts[:, shared],
        cost=integrator.evaluations * (whole.cost + 2e-8 * whole.size),
        roughness=integrator.roughness,
        unbounded=whole.unbounded[shared],
        announce=whole.announce,
    )


def _regressor(pairs: Array, design: Array, weights: Array, region: StudentT | None) -> Regress:
    features = shared_atoms(design, region).features(pairs)

    def regress(targets: Array, precision: Array | float) -> Regression:
        targets = np.nan_to_num(targets.reshape(-1, len(design)))
        return Regression(
            pairs, least_squares(features, targets, np.sqrt(weights) * precision, 1e-11)
        )

    return regress


def _given_shared(
    integrator: Enumerator | NormalMatcher, marginal: Refinement, rng: Rng
) -> tuple[Grouped, float] | None:
    """Describe the groups near each mode of φ; also return the mass where that fails."""
    groups, pool, pairs = integrator.groups, marginal.pool, _pairs(marginal.problem.space)
    regions = tuple(t for w, t in marginal.bulks.parts() if w > 1e-3 and isinstance(t, StudentT))
    labels, conditionals, designs = nearest(regions, pool.x), [], []
    for label, region in enumerate(regions):
        rows, weights = _design(pool, labels == label, len(pairs), rng)
        design = pool.x[rows]
        centre = (
            design[pool.height[rows].argmax()]
            if marginal.problem.space.is_integer.any()
            else region.mean
        )
        conditional = integrator.conditional(
            design, centre, _regressor(pairs, design, weights, region), rng
        )
        if conditional is None:
            return None
        conditionals.append(conditional)
        designs.append((rows, weights))
    density = Grouped(groups.shared, groups.members, marginal.density, regions, tuple(conditionals))
    # Where the regressions fail, trials all get low weights and would raise no alarm.
    rows, weights = map(np.concatenate, zip(*designs, strict=True))
    # The best of three, as any one trial may come from the defensive tails.
    trials = (density.complete(rng, pool.x[rows]) for _ in range(3))
    ratios = [groups.problem.log_density(x) - density.log_conditional(x) for x in trials]
    deficit = np.max(ratios, axis=0) - pool.height[rows]
    middle = np.median(deficit[resample(weights, 200, rng)])
    missed = ~(deficit > middle - 4 - 8 * np.median(np.abs(deficit - middle)))
    return _corrected(groups.problem, density, marginal, rng), weights[missed].sum() / weights.sum()


def fit_hierarchy(groups: Groups, start: Array, rng: Rng) -> HierarchyFit | None:
    """Fit the envelope; return None if the groups turn out not to be simple given φ."""
    problem, refinement, unreached = groups.problem, None, 0.0
    is_discrete = problem.space.is_integer[groups.members].any()
    integrator = Enumerator(groups) if is_discrete else NormalMatcher(groups, start)
    if len(groups.shared):
        refinement, plan = fit_joint(_marginal_problem(integrator), rng)
        fitted = _given_shared(integrator, refinement, rng)
        if fitted is None:
            return None
        density, unreached = fitted[0], fitted[1] + plan.unreached_mass
    else:
        nothing = np.empty((1, 0))
        regress = _regressor(np.array([[ONE, ONE]]), nothing, np.ones(1), None)
        conditional = integrator.conditional(nothing, nothing[0], regress, rng)
        if conditional is None:
            return None
        density = Grouped(groups.shared, groups.members, None, (), (conditional,))
    pool = Pool(problem, rng)
    if not pool.add(density, TRIALS):
        return None
    plan = choose_constant(
        pool.height - pool.log_density(density),
        normalise(pool.log_weights),
        pool.log_evidence,
        problem.cost + 2 * density.cost,
        5 * DRAW_SECONDS,
    )
    plan = replace(plan, unreached_mass=max(plan.unreached_mass, unreached))
    return HierarchyFit(density, plan, pool, refinement)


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


def _design(pool: Pool, inside: Array, features: int, rng: Rng) -> tuple[Array, Array]:
    """Pick trials of φ in a region that reach well into its tails, with their posterior weights."""
    weights = normalise(pool.log_weights) * inside
    # Far points have small densities but may have ordinary weights, so favour them by height.
    reach = np.exp(-0.5 * np.maximum(pool.height - pool.height[inside].max(), -16))
    chance = np.sqrt(weights) * reach * (weights > 1e-4 * weights.mean())
    chance = np.maximum(
        (150 + 4 * features) * chance / chance.sum(), (100 + 2 * features) * weights / weights.sum()
    )
    rows = np.flatnonzero(rng.random(len(weights)) < chance)
    return rows, weights[rows] / np.minimum(1, chance[rows])


def _corrected(problem: Problem, density: Grouped, marginal: Refinement, rng: Rng) -> Grouped:
    """Move h(φ) by joint trials, as small errors in many groups' integrals add up."""
    pool = Pool(problem, rng)
    if pool.add(density, TRIALS) * TRIALS < 50:
        return density
    shared, weights = pool.x[:, density.shared], normalise(pool.log_weights)
    bulks = families.refit_bulks(marginal.bulks, shared, weights)
    height = pool.log_weights + marginal.density.log_density(shared)
    core = families.stack([marginal.core, bulks], shared, height, weights, 2)
    return replace(
        density, marginal=families.defended(Mixture.of([(3, core), (1, marginal.core)]), bulks)
    )
