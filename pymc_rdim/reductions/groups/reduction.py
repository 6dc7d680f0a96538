"""Integrating a hierarchy's groups out one by one, for the envelope h(φ) ∏ h(θⱼ | φ).

Given φ the groups are independent, so π(φ) is a product of small integrals, each by Laplace's
method (Tierney and Kadane, 1986). Once φ is fitted, each group's centre and scale are regressed on
it.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

import numpy as np

from pymc_rdim.budgets import Allowance
from pymc_rdim.densities.basis import features as kinds
from pymc_rdim.densities.basis.features import ONE, Regression, atom
from pymc_rdim.densities.basis.regression import least_squares
from pymc_rdim.densities.conditioned import Conditioned
from pymc_rdim.densities.pool import Pool
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.exact.kernels import involutive
from pymc_rdim.exact.moves import Move, Outcome, Walkers
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.target.space import Space
from pymc_rdim.learning.audit import Audit, AuditPlan
from pymc_rdim.learning.candidate import Candidate
from pymc_rdim.learning.learner import EVEN_TRIALS_PER_ESS
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.reductions import marginal
from pymc_rdim.reductions.groups.density import GATES, GroupEffects, nearest, phi_atoms
from pymc_rdim.reductions.groups.group_laplace import GroupLaplace, Regress
from pymc_rdim.reductions.groups.terms import Groups, find_groups
from pymc_rdim.reductions.reduction import Lift, Option, Reduction
from pymc_rdim.search.probes import finite_start
from pymc_rdim.search.start import Start

# One φ takes a run of Newton's method, and more with each effect of a group.
DIFFICULTY_PER_HYPERPARAMETER, DIFFICULTY_PER_EFFECT = 2, 3
LEAST_REDUCTION = 1.5  # With fewer effects for each of φ, a smooth model is as easy whole.
SECONDS_PER_COORDINATE, EVALUATIONS_PER_BATCH = 2e-8, 3
# If log W spreads by more between these quantiles even at the φ that the groups' shapes were
# tabulated for, φ is not worth fitting.
PILOT_TRIALS, PILOT_QUANTILES, MAX_SPREAD = 64, (0.3, 0.9), 3.0

LEAST_REGION = 1e-3  # A mode of φ with less weight gets no regressions of its own.
TAIL_TRIALS = Allowance(0.03, 300, 3000)  # The regressions must hold well into the tails of φ.
BASE_DESIGN, DESIGN_PER_FEATURE = 200, 5
DESIGN_DEPTH, DESIGN_TEMPERATURE = 11, 3  # Nats below the top, past one a coordinate; and weights.
# Scales get gates, up to this many. Up to these sizes of φ, all get bends, and products with gates.
MOST_GATED, MOST_CURVED, MOST_CROSSED = 6, 8, 12

AUDITED = Allowance(0.02, 300, 1000)
STEPS, LOG_STRIDES = 4, (-2.0, 1.0)  # In a sweep. Their range finds a group that h misjudges.


def independent_groups(posterior: Posterior, start: Start, rng: Rng) -> list[Option]:
    """Offer the vectors whose entries are independent given the rest."""
    if not marginal.is_worth_integrating(posterior):
        return []
    x = finite_start(posterior, start.points, rng)
    if (groups := find_groups(posterior, x, rng)) is None:
        return []
    if groups.members.size < LEAST_REDUCTION * len(groups.hyperparameters) and posterior.is_smooth:
        return []
    difficulty = DIFFICULTY_PER_HYPERPARAMETER * len(groups.hyperparameters)
    difficulty += DIFFICULTY_PER_EFFECT * (len(groups.members) - 1) - 1
    return [Option(difficulty, partial(_prepare, groups, start, x, rng))]


def _prepare(groups: Groups, start: Start, x: Array, rng: Rng) -> "IndependentGroups | None":
    laplace, posterior, phi = (
        GroupLaplace(groups, x, start.is_local),
        groups.posterior,
        x[groups.hyperparameters],
    )
    constant = _regressor(np.array([[ONE, ONE]]), phi[None], np.ones(1), None)
    if (effects := laplace.conditional(phi[None], phi, constant, rng)) is None:
        return None
    at_start = GroupEffects(groups.members.shape, (), (effects,))
    if not len(phi):
        return IndependentGroups(posterior, None, start, laplace, at_start)
    if len(groups.members) > 1:
        trials, log_h = _density(groups, at_start).complete(rng, np.tile(phi, (PILOT_TRIALS, 1)))
        log_ratios = np.fmax(posterior.log_density(trials) - log_h, -np.inf)
        if not np.ptp(np.quantile(log_ratios, PILOT_QUANTILES, method="lower")) <= MAX_SPREAD:
            return None
    cost = laplace.evaluations * (posterior.cost + SECONDS_PER_COORDINATE * posterior.size)
    batches = laplace.evaluations // EVALUATIONS_PER_BATCH
    inner = marginal.marginal_posterior(
        posterior, groups.hyperparameters, laplace.log_marginal, cost, batches, laplace.centre
    )
    inner = replace(inner, roughness=laplace.roughness)
    start = marginal.marginal_start(inner, start, groups.hyperparameters, phi)
    # Tempering through Newton's method costs as much as a whole run of Hamiltonian moves.
    start = replace(start, may_temper=lambda: not posterior.is_smooth)
    return IndependentGroups(posterior, inner, start, laplace, at_start)


@dataclass(frozen=True, eq=False)
class IndependentGroups(Reduction):
    """The posterior of φ with each group integrated out, and the groups' density at the start."""

    laplace: GroupLaplace
    at_start: GroupEffects

    def lift(self, inner: Candidate | None, rng: Rng) -> Lift | None:
        """Describe the groups given φ, unless one has several modes or they are tied there."""
        groups = self.laplace.groups
        effects = self.at_start if inner is None else self._regressed(inner, rng)
        if effects is None:
            return None
        density = replace(_density(groups, effects), marginal=inner.density if inner else None)
        posterior = marginal.whole_posterior(self.posterior, density, inner)
        probes, _ = density.complete(rng, marginal.across_the_fit(posterior, inner, rng))
        if not groups.hold_at(probes, rng):
            return None
        # Where the regressions fail, whole trials all weigh little. So the walkers have the masses
        # that the integral gives their φ, and find the groups' true places by moving.
        count = AUDITED.at(posterior.cost + density.cost)
        phi, log_mass = np.empty((count, 0)), np.zeros(count)
        if inner is not None:
            pool = inner.learned[1]
            rows = np.flatnonzero(pool.held_out)[-count:]
            phi, log_mass = pool.x[rows], pool.log_weights[rows]
        x, log_h = density.complete(rng, phi)
        walkers = Walkers.at(posterior, posterior.space.rounded(x))
        log_evidence = float(np.median(walkers.logp - log_h - density.log_marginal(phi)))
        if not np.isfinite(log_evidence):
            return None
        move, recorded = _GroupMove(groups, effects), groups.hyperparameters
        plan = AuditPlan(walkers, log_mass, move, count, sweeps=1, recorded=recorded)
        return Lift(posterior, inner, density, plan, log_evidence)

    def price(self, lift: Lift, found: Audit, rng: Rng) -> Candidate | None:
        """Choose c by whole trials."""
        candidate = marginal.price_marginal(lift, found, rng)
        # Over many groups, uneven weights are the sign of a far heavier tail.
        return candidate and replace(candidate, good_trials_per_ess=EVEN_TRIALS_PER_ESS)

    def _regressed(self, inner: Candidate, rng: Rng) -> GroupEffects | None:
        """Regress the groups on φ, near each of its modes."""
        (mixture, pool), pairs = inner.learned, _features(inner.posterior.space)
        regions = tuple(mode for weight, mode in mixture.students if weight > LEAST_REGION)
        pool.add(mixture.widened(), TAIL_TRIALS.at(inner.posterior.cost))
        labels, conditionals = nearest(regions, pool.x), []
        count = BASE_DESIGN + DESIGN_PER_FEATURE * len(pairs)
        for label, region in enumerate(regions):
            if not (inside := (labels == label) & ~pool.held_out).any():
                return None
            rows = _design(pool, inside, count, rng)
            design, logp = pool.x[rows], pool.logp[rows]
            centre = design[logp.argmax()] if inner.posterior.has_integers else region.mean
            weights = np.exp((logp - logp.max()) / DESIGN_TEMPERATURE)
            regress = _regressor(pairs, design, weights, region)
            if (effects := self.laplace.conditional(design, centre, regress, rng)) is None:
                return None
            conditionals.append(effects)
        return GroupEffects(self.at_start.shape, regions, tuple(conditionals))


@dataclass(frozen=True, eq=False)
class _GroupMove(Move):
    """Random steps of every group at once with φ held, each tested by that group's own term."""

    groups: Groups
    effects: GroupEffects

    def sweep(self, posterior: Posterior, walkers: Walkers, rng: Rng) -> tuple[Walkers, Outcome]:
        groups, x = self.groups, walkers.x.copy()
        phi, values = x[:, groups.hyperparameters], x[:, groups.members.T]
        differences = self.effects.sample(rng, phi) - self.effects.sample(rng, phi)
        differences = differences.reshape(len(x), *self.effects.shape).swapaxes(1, 2)
        terms = groups.terms(phi, values)[:, :-1]
        for _ in range(STEPS):
            strides = np.exp(rng.uniform(*LOG_STRIDES, terms.shape)) * rng.choice(
                [-1, 1], terms.shape
            )
            new, _ = involutive.random_walk(values, strides[..., None] * differences)
            new_terms = groups.terms(phi, new)[:, :-1]
            log_uniform = -rng.standard_exponential(terms.shape)
            accepted, _ = involutive.transition(terms, new_terms, 0.0, log_uniform)
            values = np.where(accepted[..., None], new, values)
            terms = np.where(accepted, new_terms, terms)
        x[:, groups.members.T] = values
        moved = Walkers.at(posterior, posterior.space.rounded(x))
        return moved, Outcome(accepted.mean(axis=1), np.zeros(len(x), bool))


def _density(groups: Groups, effects: GroupEffects) -> Conditioned:
    return Conditioned(groups.hyperparameters, groups.members.ravel(), None, effects)


def _regressor(pairs: Array, design: Array, weights: Array, region: StudentT | None) -> Regress:
    features = phi_atoms(design, region).features(pairs)

    def regress(targets: Array, precision: Array | float) -> Regression:
        targets = np.nan_to_num(targets.reshape(-1, len(design)))
        return Regression(pairs, least_squares(features, targets, weights * precision))

    return regress


def _features(space: Space) -> Array:
    """Return the features of φ on which the groups depend, as pairs of atoms."""
    size = space.size
    scales = np.flatnonzero(space.is_transformed)[:MOST_GATED].tolist()
    linear = [atom(i, kinds.LINEAR) for i in range(size)]
    gates = [atom(size * (1 + k) + i, kinds.LINEAR) for i in scales for k in range(len(GATES))]
    curved = range(size) if size <= MOST_CURVED else scales
    pairs = [(ONE, ONE), *((a, ONE) for a in linear + gates)]
    pairs += [(atom(i, kind), ONE) for i in curved for kind in kinds.BENDS]
    pairs += [(a, b) for a in linear for b in gates] if size <= MOST_CROSSED else []
    pairs += [(linear[i], linear[j]) for i, j in combinations(range(size), 2) if {i, j} & {*curved}]
    return np.array(pairs)


def _design(pool: Pool, inside: Array, count: int, rng: Rng) -> Array:
    """Pick trials of φ in a region, spread evenly over the log densities that can matter."""
    drop = pool.logp[inside].max() - pool.logp
    rows = np.flatnonzero(inside & (drop < DESIGN_DEPTH + pool.x.shape[1]))
    levels = drop[rows].astype(int)
    chance = 1 / np.sqrt(np.bincount(levels)[levels])
    return rng.choice(rows, min(count, len(rows)), replace=False, p=chance / chance.sum())
