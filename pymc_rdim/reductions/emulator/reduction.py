"""Fitting a model that calls the user's code once for each subject, with few calls and no gradient.

A subject's result depends only on its own few arguments, so one regression serves under any
hyperparameters and noise level. With those in place of the calls, the model is cheap and has a
gradient, and the other families fit it. Their errors cost speed and not exactness.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import comb

import numpy as np

from pymc_rdim.densities.conditioned import Conditioned
from pymc_rdim.exact.moves import Walkers, adapted, first_move, sweep
from pymc_rdim.exact.paths import choose_path, propose
from pymc_rdim.exact.posterior import Problem, Subjects
from pymc_rdim.exact.settings import POINT, Path
from pymc_rdim.fit.budgets import PathLimit
from pymc_rdim.fit.candidate import Fit
from pymc_rdim.fit.forecast import UNREACHED, choose_constant
from pymc_rdim.fit.hybrid import dispersed, fit_frame
from pymc_rdim.numerics import Array, Rng, effective_size, log_sum_exp, normalise, resample
from pymc_rdim.reductions.emulator.density import REACH, Emulated, Emulator
from pymc_rdim.reductions.marginal import Proposal

_log = logging.getLogger(__name__)

MAX_DEGREE, MAX_MONOMIALS, CALLS_PER_MONOMIAL = 5, 130, 3
WIDENING = 1.6  # Half of the calls lie this much further out, as the tails must be right too.
ROUNDS, SWEEPS, ATTEMPTS = 12, 16, 3
TOLERATED_ERROR = 0.3  # Nats: the spread of the emulated log density about the true one.
TRIALS = 600
PATH_LIMIT, LEAST_STEPS = PathLimit(63, 0.9), 7

Fitter = Callable[[Problem, Rng], Fit | None]


def population(fitter: Fitter, problem: Problem, rng: Rng) -> list[Proposal]:
    """Propose the ``fitter``'s envelope for the model with its subjects' calls emulated."""
    subjects = problem.subjects
    if subjects is None or not subjects.is_population:
        return []
    return [Proposal(-1, partial(_fit, fitter, problem, subjects, rng))]


class _Learner:
    """The calls so far, and the model with the latest emulator."""

    emulator: Emulator
    model: Problem

    def __init__(self, problem: Problem, subjects: Subjects, x: Array) -> None:
        self._problem, self._subjects = problem, subjects
        self._calls = [subjects.calls(x)]
        size = self._calls[0][0].shape[1]
        self._degree = max(d for d in range(MAX_DEGREE + 1) if comb(size + d, d) <= MAX_MONOMIALS)
        self.count = max(CALLS_PER_MONOMIAL * comb(size + self._degree, size), 100)

    def learn(self, x: Array, rng: Rng) -> None:
        """Make calls around these points, and fit an emulator for the arguments that they have."""
        x, centre = np.resize(rng.permutation(x), (self.count, x.shape[1])), x.mean(axis=0)
        # Blends of two, so that no point is repeated.
        angle = rng.uniform(0, 0.5, (len(x), 1))
        offsets = np.cos(angle) * (x - centre) + np.sin(angle) * rng.permutation(x - centre)
        offsets[::2] *= WIDENING
        x = self._problem.space.rounded(centre + offsets)
        self._problem.log_density(x)
        self._calls.append(latest := self._subjects.calls(x))
        arguments, results = (np.concatenate(c, axis=2) for c in zip(*self._calls, strict=True))
        self.emulator = fit_emulator(
            arguments, results, latest[0], self._degree, self._subjects.is_added
        )
        self.model = self._subjects.emulated(self.emulator)

    def errors(self, walkers: Walkers) -> Array:
        """Return the true log density less the emulated one, but for a constant."""
        errors = walkers.logp - self.model.log_density(walkers.x)
        errors = np.nan_to_num(errors[np.isfinite(walkers.logp)], posinf=1e10)
        return errors - np.median(errors) if len(errors) else np.full(1, np.inf)


def _fit(fitter: Fitter, problem: Problem, subjects: Subjects, rng: Rng) -> Fit | None:
    problem.announce("learning each subject's calls")
    x, fits = dispersed(problem, rng).x, []
    hints = problem.starts[1 : len(x) // 2]
    x[: len(hints)] = hints
    learner = _Learner(problem, subjects, x)
    if not _located(problem, learner, x, rng):
        return None
    for _ in range(ATTEMPTS):
        problem.announce("fitting the model with its calls emulated")
        rough = fitter(replace(learner.model, head_start=problem.head_start), rng)
        if rough is None or (found := _judged(problem, learner, rough, rng)) is None:
            break
        fit, errors = found
        fits.append(fit)
        if errors.std() < TOLERATED_ERROR and (fit.is_good or errors.max() < 1):
            break
        learner.learn(np.vstack([fit.draws.x, rough.draws.x]), rng)
    return min(fits, key=lambda fit: fit.rank, default=None)


def _located(problem: Problem, learner: _Learner, x: Array, rng: Rng) -> bool:
    """Move walkers on the emulated model and learn where they go, until it is right there."""
    history, settled, level = x, False, np.median(problem.log_density(x))
    for _ in range(ROUNDS):
        learner.learn(history, rng)
        model = learner.model
        if not model.has_gradient:
            return False
        if settled:
            return True
        history = _moved(model, Walkers(x, model.log_density(x)), SWEEPS, rng)
        before, x = x, history[-len(x) :]
        logp = problem.log_density(x)
        error = np.quantile(np.abs(learner.errors(Walkers(x, logp))), 0.7, method="lower")
        # Walkers that are caught far below the rest would only blur the emulator.
        middle, high = np.quantile(logp := logp.clip(min=-1e300), [0.6, 0.9])
        is_kept = logp >= middle - 10 - 4 * (high - middle)
        _log.debug("population: error %.2g at %.1f, %d kept", error, middle, is_kept.sum())
        if error > 1 and not middle > level:
            # The emulator misled them, so it must be trusted over less ground.
            best = before[np.argsort(-problem.log_density(before))]
            x = history = (before + best[: len(x) // 4].mean(axis=0)) / 2
            level = np.median(problem.log_density(x))
            continue
        level = np.median(logp)
        history, x = history[np.resize(is_kept, len(history))], np.resize(x[is_kept], x.shape)
        settled = error < 3 * TOLERATED_ERROR
    return error < 10 * TOLERATED_ERROR


def _moved(problem: Problem, walkers: Walkers, sweeps: int, rng: Rng) -> Array:
    """Return the walkers' positions after each of the last few of some sweeps."""
    history, move, steps = [walkers.x], None, problem.effort.exploring_steps
    for turn in range(sweeps):
        if not turn % 4:
            x = np.concatenate(history[-2:])
            frame = fit_frame(problem, x, problem.differentiated(x)[1])
            move = replace(move or first_move(problem, x, frame), frame=frame, population=x)
            move = replace(move, duration=min(2.0, steps * move.step_size))
        assert move is not None
        walkers, outcome = sweep(problem, move, walkers, rng)
        move = adapted(move, outcome, steps)
        history.append(walkers.x)
    return np.concatenate(history[-4:])


def _path(rough: Fit, seconds: float, rng: Rng) -> Path:
    """Return a path that does the work of any local steps, for a trial whose calls cost this."""
    model, density = rough.problem, rough.density
    if not (isinstance(density, Conditioned) and (rough.path.steps or rough.path.local_steps)):
        return POINT
    # Its steps make no call, so many more of them pay.
    model = replace(model, effort=replace(model.effort, draw_seconds=seconds))
    pilot = rough.draws.x[: model.effort.pilot_points, density.shared]
    path = choose_path(model, density, pilot, PATH_LIMIT, rng) or Path(PATH_LIMIT.steps, 0.5)
    return replace(path, steps=max(path.steps, LEAST_STEPS))


def _judged(problem: Problem, learner: _Learner, rough: Fit, rng: Rng) -> tuple[Fit, Array] | None:
    """Choose c by real trials; also return the emulator's errors where true local moves go."""
    problem = replace(problem, angle_centre=rough.problem.angle_centre)
    density, path = (
        Emulated(rough.density, learner.emulator, rough.problem),
        _path(rough, problem.cost, rng),
    )
    x, log_h = propose(problem, density, path, rng, TRIALS)
    logp = problem.log_density(x)
    log_ratios = np.nan_to_num(logp - log_h, nan=-1e300, posinf=-1e300, neginf=-1e300)
    weights = normalise(log_ratios)
    if not np.isfinite(logp).any():
        return None
    log_evidence = float(log_sum_exp(log_ratios) - np.log(TRIALS))
    plan = choose_constant(log_ratios, weights, log_evidence, problem.cost, 0.0)
    draws = Walkers(x, logp).take(rng.permutation(resample(weights, 64, rng)))
    # Leapfrog steps are valid under any force, so these moves leave the true π invariant.
    guided = replace(problem, value_and_gradient=rough.problem.value_and_gradient)
    x = _moved(guided, draws, 4, rng)
    errors = learner.errors(Walkers(x, problem.log_density(x)))
    plan = plan.missing(np.mean(errors > np.log(UNREACHED))).missing(rough.plan.unreached_mass)
    # A hint that is as high as the draws, and that the emulator does not know, is another mode.
    heights = problem.log_density(problem.starts)
    is_unknown = heights > rough.problem.log_density(problem.starts) + 10
    plan = plan.missing(0.5 * np.any(is_unknown & (heights > draws.logp.min())))
    _log.debug("population: error %.2g, at most %.2g; %s", errors.std(), errors.max(), plan)
    plan = plan.resting_on(effective_size(weights))
    return replace(
        rough, problem=problem, density=density, plan=plan, draws=draws, path=path
    ), errors


def fit_emulator(
    arguments: Array, results: Array, typical: Array, degree: int, is_added: bool
) -> Emulator:
    """Regress each subject's results on its arguments, near the ``typical`` ones."""
    size, centre = arguments.shape[1], typical.mean(axis=2, keepdims=True)
    scale = typical.std(axis=2, keepdims=True)
    # An argument that never varies, or that follows from the others, drops out.
    scale[scale <= 1e-12 * np.abs(centre)] = np.inf
    axes, lengths, _ = np.linalg.svd((typical - centre) / scale, full_matrices=False)
    lengths = np.where(lengths > 1e-6, lengths / np.sqrt(typical.shape[2]), np.inf)
    whitener = (axes / scale / lengths[:, None]).swapaxes(1, 2)
    z = whitener @ (arguments - centre)
    is_used = ((np.abs(z) < REACH).all(axis=1) & np.isfinite(results).all(axis=1))[:, None]
    z, results = np.where(is_used, z, 0.0), np.where(is_used, results, 1.0)
    weights = is_used / (1 + (z**2).mean(axis=1, keepdims=True))
    if is_added:
        # A log likelihood falls without limit, and where it is low only its size matters.
        total = np.where(is_used, results.sum(axis=1, keepdims=True), -1e100)
        weights = weights / (1 + (total.max(axis=2, keepdims=True) - total) / 10) ** 2
    emulator = Emulator(degree, centre, whitener, z, is_added / results.shape[1], is_used)
    monomials = emulator.monomials(z)
    # Where the calls do not decide, the lower degrees do.
    ridge = 1e-9 * np.diag(emulator.monomials(np.full((1, size, 1), 10.0)).ravel())
    gram = (weights * monomials) @ monomials.swapaxes(1, 2) + ridge
    solver = np.linalg.solve(gram, weights * monomials).swapaxes(1, 2)
    plain, logged = results @ solver, np.log(results.clip(min=1e-300)) @ solver
    misses = [
        (weights * (fitted - results) ** 2).sum(axis=2, keepdims=True)
        for fitted in (plain @ monomials, np.exp((logged @ monomials).clip(max=300)))
    ]
    # A likelihood may take a positive result's log, and then its small values matter.
    is_logged = (results > 0).all(axis=2, keepdims=True) & (misses[1] < 10 * misses[0])
    is_logged &= not is_added
    return replace(emulator, coefficients=np.where(is_logged, logged, plain), is_logged=is_logged)
