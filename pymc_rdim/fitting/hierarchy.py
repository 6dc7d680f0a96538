"""Fitting h(φ) ∏ h(θⱼ | φ): integrate the groups out, fit φ, then regress the groups on φ."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from pymc_rdim.envelopes import features as kinds
from pymc_rdim.envelopes.density import Mixture
from pymc_rdim.envelopes.features import ONE, Regression, atom
from pymc_rdim.envelopes.grouped import GATES, Grouped, shared_atoms
from pymc_rdim.envelopes.shapes import LOG_STRETCH, NODES, Shapes
from pymc_rdim.envelopes.space import Space
from pymc_rdim.envelopes.student import Independent
from pymc_rdim.fitting import families
from pymc_rdim.fitting.constant import Plan, choose_constant
from pymc_rdim.fitting.fit import fit_joint
from pymc_rdim.fitting.groups import Groups
from pymc_rdim.fitting.pool import Pool
from pymc_rdim.fitting.problem import Problem
from pymc_rdim.fitting.refine import DRAW_SECONDS, Refinement
from pymc_rdim.fitting.regression import least_squares
from pymc_rdim.fitting.students import robust_scale
from pymc_rdim.numerics import Array, Rng, normalise, resample

TRIALS = 1500


@dataclass(frozen=True)
class HierarchyFit:
    """The envelope, its plan, trials from it, and the fit of φ if there is a φ."""

    density: Grouped
    plan: Plan
    pool: Pool
    marginal: Refinement | None


class _Marginal:
    """The density of φ, with each group integrated out by its normal approximation."""

    def __init__(self, groups: Groups, start: Array) -> None:
        self.groups = groups
        members = groups.members.T
        self.centre = start[members]
        self.frame = (
            0.3 * groups.problem.reference.scale[members][..., None] * np.eye(members.shape[1])
        )
        self._best = -np.inf

    def solve(self, shared: Array) -> tuple[Array, Array, Array]:
        return self.groups.fit_normals(shared, self.centre, self.frame)

    def __call__(self, shared: Array) -> Array:
        heights, step = [np.empty(0)], max(1, 2**15 // self.groups.members.size)
        for start in range(0, len(shared), step):
            centre, frame, log_masses = self.solve(shared[start : start + step])
            heights.append(np.fmax(log_masses.sum(axis=1), -np.inf))
            best = heights[-1].argmax()
            if heights[-1][best] > self._best:
                self._best, self.centre, self.frame = heights[-1][best], centre[best], frame[best]
        return np.concatenate(heights)

    def as_problem(self) -> Problem:
        whole, shared = self.groups.problem, self.groups.shared
        space, reference = whole.space, whole.reference
        kept = [i for i, where in enumerate(space.slices) if where.start in shared]
        parts = (
            tuple(field[i] for i in kept) for field in (space.names, space.shapes, space.dtypes)
        )
        return Problem(
            evaluate=self,
            space=Space(*parts, space.angles),  # type: ignore[arg-type, call-arg]
            reference=Independent(
                reference.centre[shared], reference.scale[shared], reference.boxed[shared]
            ),
            starts=whole.starts[:, shared],
            cost=12 * len(self.groups.members) * (whole.cost + 2e-8 * whole.size),
            unbounded=whole.unbounded[shared],
            announce=whole.announce,
        )


def fit_hierarchy(groups: Groups, start: Array, rng: Rng) -> HierarchyFit | None:
    """Fit the envelope; return None if some group's conditional density has several modes."""
    problem, marginal = groups.problem, _Marginal(groups, start)
    refinement, unreached = None, 0.0
    design, weights = np.empty((1, 0)), np.ones(1)
    if len(groups.shared):
        refinement, plan = fit_joint(marginal.as_problem(), rng)
        unreached = plan.unreached_mass
        design, weights = _design(refinement.pool, len(_pairs(refinement.problem.space)), rng)
    centre, scale = robust_scale(design, weights) if len(groups.shared) else (np.empty(0),) * 2
    marginal(centre[None])
    if not _is_unimodal(marginal, centre, rng):
        return None
    step = max(1, 2**15 // groups.members.size)
    solved = [marginal.solve(design[i : i + step]) for i in range(0, len(design), step)]
    locations, frames, log_masses = map(np.concatenate, zip(*solved, strict=True))
    pairs = _pairs(refinement.problem.space) if refinement else np.array([[ONE, ONE]])
    features = shared_atoms(design, centre, scale).features(pairs)
    diagonal = np.einsum("rgaa->agr", frames)
    lower = np.tril_indices(len(groups.members), -1)
    shears = frames[:, :, lower[0], lower[1]].T / diagonal[lower[0]]
    importance = np.sqrt(weights) * np.isfinite(log_masses).all(axis=1)

    def regress(targets: Array, precision: Array) -> Regression:
        targets = np.nan_to_num(targets.reshape(-1, len(design)))
        return Regression(pairs, least_squares(features, targets, precision, ridge=1e-11))

    density = Grouped(
        groups.shared,
        groups.members,
        refinement.density if refinement else None,
        centre,
        scale,
        regress(locations.T, importance * np.exp(-2 * np.log(diagonal).mean(axis=(0, 1)))),
        regress(np.log(diagonal), importance),
        regress(shears, importance),
        _shapes(marginal, centre),
    )
    if refinement is not None:
        density = _corrected(problem, density, refinement, rng)
        # Where the regressions fail, trials all get low weights and would raise no alarm.
        x = density.complete(rng, design)
        conditional = density.log_density(x) - density.marginal.log_density(design)  # type: ignore[union-attr]
        deficit = problem.log_density(x) - conditional - log_masses.sum(axis=1)
        middle = np.nanmedian(deficit[resample(weights, 200, rng)])
        spread = np.nanmedian(np.abs(deficit - middle))
        unreached += weights[~(deficit > middle - 4 - 8 * spread)].sum()
    pool = Pool(problem, rng)
    if not pool.add(density, TRIALS):
        return None
    plan = choose_constant(
        pool.height - density.log_density(pool.x),
        normalise(pool.log_weights),
        pool.log_evidence,
        problem.cost + 2 * density.cost,
        5 * DRAW_SECONDS,
    )
    plan = replace(plan, unreached_mass=max(plan.unreached_mass, unreached))
    return HierarchyFit(density, plan, pool, refinement)


def _pairs(space: Space) -> Array:
    """Return the features of φ on which the groups depend."""
    size = space.size if space.names else 0
    logged = np.flatnonzero(space.spread([name.endswith("__") for name in space.names]))[
        :6
    ].tolist()
    linear = [atom(i, kinds.LINEAR) for i in range(size)]
    gates = [atom(size * (1 + k) + i, kinds.LINEAR) for i in logged for k in range(len(GATES))]
    curved = range(size) if size <= 8 else logged
    pairs = [(ONE, ONE), *((a, ONE) for a in linear + gates)]
    pairs += [(atom(i, kind), ONE) for i in curved for kind in kinds.BENDS]
    pairs += [(a, b) for a in linear for b in gates] if size <= 12 else []
    pairs += [(linear[i], linear[j]) for i, j in combinations(range(size), 2) if {i, j} & {*curved}]
    return np.array(pairs)


def _design(pool: Pool, features: int, rng: Rng) -> tuple[Array, Array]:
    """Pick values of φ that reach well into its tails, with their posterior weights."""
    weights = normalise(pool.log_weights)
    # Far points have small densities but may have ordinary weights, so favour them by height.
    reach = np.exp(-0.5 * np.maximum(pool.height - pool.height.max(), -16))
    chance = np.sqrt(weights) * reach * (weights > 1e-4 / len(weights))
    chance = np.minimum(1, (150 + 4 * features) * chance / chance.sum())
    chance = np.maximum(chance, np.minimum(1, (100 + 2 * features) * weights))
    rows = rng.random(len(weights)) < chance
    return pool.x[rows], weights[rows] / chance[rows] / (weights[rows] / chance[rows]).sum()


def _is_unimodal(marginal: _Marginal, centre: Array, rng: Rng) -> bool:
    """Restart every group from dispersed points, and see whether any finds other mass."""
    groups, members = marginal.groups, marginal.groups.members.T
    reference = groups.problem.reference
    found, frame, masses = marginal.solve(centre[None])
    starts = reference.centre[members] + reference.scale[members] * rng.normal(
        size=(8, *members.shape)
    )
    starts[0] = 2 * reference.centre[members] - found[0]
    others, _, other_masses = groups.fit_normals(np.tile(centre, (8, 1)), starts, frame)
    distance = np.abs(np.linalg.solve(frame, (others - found)[..., None])).max(axis=(2, 3))
    rival = (distance > 4) & (other_masses[:, :-1] > masses[:, :-1] - 7)
    return bool(np.isfinite(masses).all() and not rival.any())


def _shapes(marginal: _Marginal, centre: Array) -> Shapes:
    """Tabulate each effect's conditional density along its axis, at a typical φ."""
    groups = marginal.groups
    found, frame, _ = marginal.solve(centre[None])
    shared = np.tile(centre, (len(NODES), 1))
    tables = [
        groups.terms(shared, found + NODES[:, None, None] * frame[..., a])[:, :-1].T + LOG_STRETCH
        for a in range(len(groups.members))
    ]
    return Shapes.with_floor(np.concatenate(tables), 0.02 / groups.members.size)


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
