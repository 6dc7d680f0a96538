"""Fitting h(φ) ∏ h(θⱼ | φ): integrate the groups out, fit φ, then regress the groups on φ."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from pymc_rdim.envelopes import features as kinds
from pymc_rdim.envelopes.density import Mixture
from pymc_rdim.envelopes.features import ONE, Regression, atom
from pymc_rdim.envelopes.grouped import GATES, Grouped, nearest, shared_atoms
from pymc_rdim.envelopes.space import Space
from pymc_rdim.envelopes.student import StudentT
from pymc_rdim.fitting import families
from pymc_rdim.fitting.constant import Plan, choose_constant
from pymc_rdim.fitting.fit import fit_joint
from pymc_rdim.fitting.integrators import Enumerator, NormalMatcher, Regress
from pymc_rdim.fitting.pool import Pool
from pymc_rdim.fitting.problem import Problem
from pymc_rdim.fitting.refine import DRAW_SECONDS, Refinement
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
    groups, whole = integrator.groups, integrator.groups.problem
    return replace(
        whole.restricted(
            groups.shared, lambda rows: integrator.log_marginal(rows) if len(rows) else np.empty(0)
        ),
        cost=integrator.evaluations * (whole.cost + 2e-8 * whole.size),
        call_cost=integrator.evaluations / 3 * (whole.call_cost + 2e-4),
        roughness=integrator.roughness,
    )


def _regressor(pairs: Array, design: Array, weights: Array, region: StudentT | None) -> Regress:
    features = shared_atoms(design, region).features(pairs).T

    def regress(targets: Array, precision: Array | float) -> Regression:
        # Precisions in a neck span too many orders for the normal equations.
        root = np.sqrt(weights * precision)[:, None]
        scaled, targets = features * root, np.nan_to_num(targets.reshape(-1, len(design))).T * root
        norms = np.linalg.norm(scaled, axis=0) + 1e-150
        solver = np.linalg.pinv(scaled / norms, rcond=1e-10)
        return Regression(pairs, (solver @ targets).T / norms)

    return regress


def _given_shared(
    integrator: Enumerator | NormalMatcher, marginal: Refinement, rng: Rng
) -> tuple[Grouped, float] | None:
    """Describe the groups near each mode of φ; also return the mass where that fails."""
    groups, pool, pairs = integrator.groups, marginal.pool, _pairs(marginal.problem.space)
    regions = tuple(t for w, t in marginal.bulks.parts() if w > 1e-3 and isinstance(t, StudentT))
    # The regressions must hold well into the tails of φ.
    width = 1 + 3 / marginal.problem.size
    wide = Mixture.of((1.0, region.widened(width, 3.0)) for region in regions)
    marginal.draw(wide, marginal.problem.affordable(0.03, 300, 3000))
    labels, conditionals = nearest(regions, pool.x), []
    for label, region in enumerate(regions):
        rows = _design(pool, (labels == label) & ~pool.held_out, 200 + 5 * len(pairs), rng)
        design, logp = pool.x[rows], pool.logp[rows]
        centre = design[logp.argmax()] if marginal.problem.space.is_integer.any() else region.mean
        regress = _regressor(pairs, design, np.exp((logp - logp.max()) / 3), region)
        conditional = integrator.conditional(design, centre, regress, rng)
        if conditional is None:
            return None
        conditionals.append(conditional)
    density = Grouped(groups.shared, groups.members, marginal.density, regions, tuple(conditionals))
    # Where the regressions fail, trials all get low weights and would raise no alarm. So compare
    # them with the integral, by the best of three, as any one may come from the defensive tails.
    rows = np.flatnonzero(pool.held_out)[-marginal.problem.affordable(0.1, 400, 3000) :]
    weights = normalise(pool.log_weights[rows])
    trials = (density.complete(rng, pool.x[rows]) for _ in range(3))
    ratios = [groups.problem.log_density(x) - density.log_conditional(x) for x in trials]
    deficit = np.max(ratios, axis=0) - pool.logp[rows]
    typical = deficit[resample(weights, 200, rng)]
    spread = np.median(np.abs(typical - np.median(typical)))
    missed = ~(deficit > np.median(typical) - 3 - 6 * spread)
    return _corrected(groups.problem, density, marginal, rng), float(weights @ missed)


def fit_hierarchy(integrator: Enumerator | NormalMatcher, rng: Rng) -> HierarchyFit | None:
    """Fit the envelope; return None if the groups turn out not to be simple given φ."""
    groups = integrator.groups
    problem, refinement, unreached = groups.problem, None, 0.0
    if len(groups.shared):
        refinement, plan = fit_joint(_marginal_problem(integrator), rng, wary=True)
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
    if not pool.add(density, int(np.clip(0.03 / (problem.cost + density.cost), TRIALS, 20_000))):
        return None
    plan = choose_constant(
        pool.logp - pool.log_density(density),
        normalise(pool.log_weights),
        pool.log_evidence,
        problem.cost + 2 * density.cost,
        5 * DRAW_SECONDS,
        margin=1.05,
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


def _design(pool: Pool, inside: Array, count: int, rng: Rng) -> Array:
    """Pick trials of φ in a region, spread evenly over the logps that can matter."""
    drop = pool.logp[inside].max() - pool.logp
    rows = np.flatnonzero(inside & (drop < 11 + pool.x.shape[1]))
    levels = drop[rows].astype(int)
    chance = 1 / np.sqrt(np.bincount(levels)[levels])
    return rng.choice(rows, min(count, len(rows)), replace=False, p=chance / chance.sum())


def _corrected(problem: Problem, density: Grouped, marginal: Refinement, rng: Rng) -> Grouped:
    """Move h(φ) by joint trials, as small errors in many groups' integrals add up."""
    pool = Pool(problem, rng)
    if pool.add(density, TRIALS) * TRIALS < 50:
        return density
    shared, weights = pool.x[:, density.shared], normalise(pool.log_weights)
    bulks = families.refit_bulks(marginal.bulks, shared, weights)
    logp = pool.log_weights + marginal.density.log_density(shared)
    core = families.stack([marginal.core, bulks], shared, logp, weights, 2)
    return replace(
        density, marginal=families.defended(Mixture.of([(3, core), (1, marginal.core)]), bulks)
    )
