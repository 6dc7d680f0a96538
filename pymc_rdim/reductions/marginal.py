"""Envelopes h(φ) h(θ | φ): a structure integrates θ out, and the one loop fits what is left."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymc_rdim.densities import features as kinds
from pymc_rdim.densities.conditioned import Conditioned
from pymc_rdim.densities.features import ONE, Atoms, Regression, atom
from pymc_rdim.densities.mixture import Density, Mixture
from pymc_rdim.densities.regression import least_squares, select
from pymc_rdim.densities.student.density import Independent
from pymc_rdim.densities.student.fit import robust_scale
from pymc_rdim.densities.triangular.fit import by_influence
from pymc_rdim.errors import ModelError
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.paths import complete, step_cost, trial_cost
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.exact.settings import Path
from pymc_rdim.fit.candidate import Draft, Exploration, Fit
from pymc_rdim.fit.first_round import explore, first_round
from pymc_rdim.fit.forecast import Plan, choose_constant
from pymc_rdim.fit.learn import KEPT_DRAWS, refine, refit
from pymc_rdim.fit.pool import Pool
from pymc_rdim.numerics import (
    Array,
    Rng,
    effective_size,
    log_sum_exp,
    normalise,
)
from pymc_rdim.reductions.groups.density import Grouped

_log = logging.getLogger(__name__)

Factored = Conditioned | Grouped
TRIAL_FLOATS = 2**22


class Proposal(NamedTuple):
    """A way to fit h(φ) h(θ | φ), with a guess at its difficulty: about the size of φ."""

    difficulty: float
    fit: Callable[[], Fit | None]


class Sample(NamedTuple):
    """A weighted sample of π: each point's φ, and the log W that a trial there would have."""

    shared: Array
    log_ratios: Array
    weights: Array


Structure = Callable[[Problem, Rng], list[Proposal]]


@dataclass(frozen=True, eq=False)
class Marginal:
    """The fit of φ, with its parts and its trials."""

    fit: Fit
    draft: Draft
    pool: Pool

    def widened(self) -> Mixture:
        """Return a density that goes well into the tails of φ."""
        width = 1 + 3 / self.fit.problem.size
        return Mixture.of((w, mode.widened(width, 3.0)) for w, mode in self.draft.students)

    def hedged(self) -> "Marginal":
        """Return the fit with wider tails, as a lower bound on π(φ) falls too fast in them."""
        core = Mixture.of([(8, self.draft.core), (1, self.widened())])
        return replace(self, draft=replace(self.draft, core=core))

    def refitted(self, problem: Problem, shared: Array, estimates: Array, rng: Rng) -> "Marginal":
        """Go on with the loop on another approximation, less its error against these estimates."""
        fit, draft, mode = self.fit, self.draft, self.draft.main_mode
        errors = estimates - problem.log_density(shared)
        shared, errors = shared[np.isfinite(errors)], errors[np.isfinite(errors)]
        # Steps and softened lines, as the correction must not run away beyond the points.
        shapes = (kinds.SOFT, *kinds.STEPS)
        pairs = [(ONE, ONE), *((atom(i, k), ONE) for i in range(problem.size) for k in shapes)]

        def atoms(rows: Array) -> Atoms:
            return Atoms(((rows - mode.mean) / np.linalg.norm(mode.factor, axis=1)).T / 1.5)

        features, weights = atoms(shared).features(np.array(pairs)), np.ones(len(errors))
        errors = np.clip(errors - np.median(errors), -5, 20)
        chosen = select(features, errors, weights / len(errors), 1, len(errors), most=8)
        error = Regression(
            np.array(pairs)[chosen], least_squares(features[chosen], errors, weights)
        )
        rough = problem.evaluate
        problem = replace(
            problem,
            evaluate=lambda rows: rough(rows) + error(atoms(rows)),
            angle_centre=fit.problem.angle_centre,
        )
        pool = Pool(problem, rng)
        pool.add(Mixture.of([(1, draft.density), (1, self.widened())]), first_round(problem, draft))
        start = Exploration(problem, draft, pool, True, fit.modes, fit.search_complete)
        return Marginal(*refine(start, rng), pool)


def marginal_problem(
    problem: Problem, shared: Array, log_marginal: Callable[[Array], Array], cost: float, calls: int
) -> Problem:
    """Return the problem of φ, one evaluation of which takes this many batches of the model."""
    restricted = problem.restricted(
        shared, lambda rows: log_marginal(rows) if len(rows) else np.empty(0)
    )
    return replace(restricted, cost=cost, call_cost=calls * (problem.call_cost + 2e-4))


def fit_marginal(problem: Problem, start: Array, rng: Rng) -> Marginal:
    """Run the loop on φ, from this point in place of the model's initial one."""
    if not np.isfinite(problem.log_density(start[None])[0]):
        raise ModelError("The approximate integral fails at its start.")
    found = explore(replace(problem, starts=np.vstack([start, problem.starts[1:]])), rng)
    return Marginal(*refine(found, rng), found.pool)


def assemble(
    problem: Problem,
    density: Factored,
    marginal: Marginal | None,
    path: Path,
    rng: Rng,
    witness: Sample | None = None,
) -> Fit | None:
    """Correct h(φ) by whole trials, as small errors in a long θ's integral add up, and choose c.

    A ``witness`` owes nothing to those trials, and its log W are given φ.
    """
    effort, seconds = problem.effort, trial_cost(problem, density, path)
    count, estimator = effort.whole_trials.at(seconds), _Estimator(problem, density, path, rng)

    def planned(sample: Sample, log_evidence: float, of_shared: Density | None) -> Plan:
        sample = _under(sample, of_shared)
        if witness is not None:
            sample, log_change = _spliced(sample, _under(witness, of_shared))
            log_evidence += log_change
        is_cycled, fixed = path.local_steps > 0, 5 * effort.draw_seconds
        fixed += is_cycled * (seconds + path.local_steps * step_cost(problem, density))
        plan = choose_constant(
            *sample[1:], log_evidence, seconds, fixed, margin=1.05, is_cycled=is_cycled
        )
        _log.debug("assembled: %s, size %.0f", plan, effective_size(sample.weights))
        return plan.resting_on(effective_size(sample.weights) * (1 + 2 * is_cycled))

    if marginal is None:
        log_ratios = np.fmax(estimator(nothing := np.empty((count, 0))), -1e300)
        sample = Sample(nothing, log_ratios, normalise(log_ratios))
        plan = planned(sample, float(log_sum_exp(log_ratios) - np.log(count)), None)
        return estimator.finished(Fit(problem, density, plan, estimator.draws))
    # The estimates are unbiased, so the pool weighs them as it would the marginal itself.
    noisy = replace(marginal.fit.problem, evaluate=estimator, cost=seconds)
    pool, draft = Pool(noisy, rng), marginal.draft
    if not pool.add(Mixture.of([(3, draft.density), (1, marginal.widened())]), count):
        return None

    def judged(draft: Draft) -> Plan:
        rows, weights = pool.validation()
        return planned(
            Sample(pool.x[rows], pool.logp[rows], weights), pool.log_evidence, draft.density
        )

    plan = judged(draft)
    for turn in range(effort.corrections):
        if plan.mismatch < effort.uncorrected_mismatch:
            break
        moved = refit(noisy, draft, pool, turn, by_influence, is_hard=True)
        # Few and noisy trials must not undo the fit's tails.
        moved = replace(moved, core=Mixture.of([(4, moved.core), (1, draft.core)]))
        pool.add(moved.density, count)
        before, after = judged(draft), judged(moved)
        draft, plan = (moved, after) if after.mismatch < before.mismatch else (draft, before)
        if after.mismatch > effort.progress * before.mismatch:
            break
    centre = np.zeros(problem.size)
    centre[density.shared] = noisy.angle_centre
    fit = replace(
        marginal.fit,
        problem=replace(problem, angle_centre=centre),
        density=replace(density, marginal=draft.density),
        plan=plan.missing(marginal.fit.plan.unreached_mass),
        draws=estimator.draws,
    )
    return estimator.finished(fit)


def _under(sample: Sample, of_shared: Density | None) -> Sample:
    """Turn log W given φ into log W under this density of φ."""
    log_h = of_shared.log_density(sample.shared) if of_shared else 0.0
    return sample._replace(log_ratios=np.nan_to_num(sample.log_ratios - log_h, nan=np.inf))


def _spliced(trials: Sample, witness: Sample) -> tuple[Sample, float]:
    """Take the usual weights from trials, and those that they seldom reach from the witness.

    Also returns the change that this makes to the log evidence.
    """
    cut = np.quantile(trials.log_ratios, 0.97)
    high = witness.weights * (witness.log_ratios > cut)
    low = np.maximum(trials.weights, 1e-300) * (trials.log_ratios <= cut)
    factor = max(1 - high.sum(), 1e-3) / low.sum()
    parts = trials._replace(weights=low * factor), witness._replace(weights=high)
    return Sample(*map(np.concatenate, zip(*parts, strict=True))), -float(np.log(factor))


class _Estimator:
    """Estimates log π(φ) by one whole trial for each row, and keeps a few of those as draws."""

    def __init__(self, problem: Problem, density: Factored, path: Path, rng: Rng) -> None:
        self._problem, self._density, self._path, self._rng = problem, density, path, rng
        self.draws, self._keys = Walkers(np.empty((0, problem.size)), np.empty(0)), np.empty(0)

    def __call__(self, shared: Array) -> Array:
        problem, density, estimates = self._problem, self._density, []
        for part in np.array_split(shared, 1 + len(shared) * problem.size // TRIAL_FLOATS):
            x, log_h = complete(problem, density, self._path, part, self._rng)
            logp = problem.log_density(x)
            estimates.append(np.fmax(logp - log_h, -np.inf))
            # The largest Gumbel keys are a weighted sample without replacement.
            keys = estimates[-1] - (density.marginal.log_density(part) if density.marginal else 0)
            keys = np.r_[self._keys, keys + self._rng.gumbel(size=len(part))]
            best = np.argsort(-keys)[: min(KEPT_DRAWS, np.isfinite(keys).sum())]
            both = Walkers(np.vstack([self.draws.x, x]), np.r_[self.draws.logp, logp])
            self.draws, self._keys = both.take(best), keys[best]
        return np.concatenate(estimates)

    def finished(self, fit: Fit) -> Fit | None:
        """Return the fit with its path, and with an outline of θ if that is needed to store it."""
        if not len(self._keys):
            return None
        if isinstance(density := fit.density, Conditioned):
            centre, scale = robust_scale(self.draws.x[:, density.latent], np.ones(len(self._keys)))
            density = replace(
                density, outline=Independent(centre, scale, np.zeros(len(scale), bool))
            )
        return replace(fit, density=density, path=self._path)
