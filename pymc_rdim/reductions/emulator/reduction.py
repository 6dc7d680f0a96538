"""Fitting a model that calls the user's code once for each subject, with few calls and no gradient.

A subject's result depends only on its own few arguments, so one regression serves under any
hyperparameters and noise level. With those *emulators* (Sacks and others, 1989) in place of the
calls, the model is cheap and has a gradient, and is fitted like any other. True calls weigh its
trials.
"""

import logging
from dataclasses import dataclass, replace
from functools import partial
from math import comb

import numpy as np

from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.paths import Field, FieldMove
from pymc_rdim.exact.proposals import POINT, Path
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.target.structure import Subjects
from pymc_rdim.exact.tuner import Tuner, fit_frame
from pymc_rdim.learning.audit import Audit, AuditPlan
from pymc_rdim.learning.candidate import KEPT_DRAWS, Candidate
from pymc_rdim.learning.forecast import Pricing, Visits, choose_constant
from pymc_rdim.learning.path_length import MOST_STEPS, PILOT_POINTS, PathAim, choose_path
from pymc_rdim.numerics import Array, Rng, effective_size, log_sum_exp, normalise, resample
from pymc_rdim.reductions.emulator.density import Emulated, Emulator
from pymc_rdim.reductions.emulator.fit import fit_emulator
from pymc_rdim.reductions.reduction import Lift, Option, Reduction
from pymc_rdim.search.start import Start
from pymc_rdim.search.walkers.warm_up import dispersed, is_straggler
from pymc_rdim.stages import announce

_log = logging.getLogger(__name__)

MAX_DEGREE, MAX_MONOMIALS, CALLS_PER_MONOMIAL, LEAST_CALLS = 5, 130, 3, 100
WIDENING = 1.6  # Half of the calls lie this much further out, as the tails must be right too.
TOLERATED_ERROR = 0.3  # Nats: the spread of the emulated log density about the true one.

# While the mass is being located, walkers make so many windows of sweeps on each emulator. It is
# trusted once this quantile of its errors is small, and is still of use with the larger.
ROUNDS, WINDOWS, SWEEPS = 12, 4, 4
ERROR_QUANTILE, SMALL_ERROR, USEFUL_ERROR = 0.7, 3 * TOLERATED_ERROR, 10 * TOLERATED_ERROR
STRAGGLER_GAPS = 4  # Fewer than a warm-up allows, as stragglers blur the emulator.

ATTEMPTS, TRIALS, AUDITED = 3, 600, 32
PATH_SPREAD, LEAST_STEPS, CAUTIOUS_STEP = 0.9, 7, 0.5  # Steps make no call, so many of them pay.
UNKNOWN_NATS = 10  # A hint that is this much higher than the emulator thinks is unknown to it.


def emulated_calls(posterior: Posterior, start: Start, rng: Rng) -> list[Option]:
    """Offer to emulate a population's calls, before anything that would make more of them."""
    assert posterior.structure is not None
    subjects = posterior.structure.subjects
    return (
        [] if subjects is None else [Option(-1, partial(_prepare, posterior, start, subjects, rng))]
    )


@dataclass(frozen=True, eq=False)
class _Calls:
    """The arguments and results so far, and the latest emulator with its model."""

    posterior: Posterior
    subjects: Subjects
    arguments: Array
    results: Array
    emulator: Emulator | None = None
    model: Posterior | None = None

    def around(self, x: Array, rng: Rng) -> "_Calls":
        """Make calls around these points, and fit an emulator for the arguments that they have."""
        size = self.arguments.shape[1]
        degree = max(d for d in range(MAX_DEGREE + 1) if comb(size + d, d) <= MAX_MONOMIALS)
        count = max(CALLS_PER_MONOMIAL * comb(size + degree, size), LEAST_CALLS)
        x, centre = np.resize(rng.permutation(x), (count, x.shape[1])), x.mean(axis=0)
        # Blends of two, so that no point is repeated.
        angle = rng.uniform(0, 0.5, (len(x), 1))
        offsets = np.cos(angle) * (x - centre) + np.sin(angle) * rng.permutation(x - centre)
        offsets[::2] *= WIDENING
        x = self.posterior.space.rounded(centre + offsets)
        self.posterior.log_density(x)
        latest, results = self.subjects.calls(x)
        arguments = np.concatenate([self.arguments, latest], axis=2)
        results = np.concatenate([self.results, results], axis=2)
        emulator = fit_emulator(arguments, results, latest, degree, self.subjects.is_added)
        model = self.subjects.emulated(emulator)
        return _Calls(self.posterior, self.subjects, arguments, results, emulator, model)

    def errors(self, walkers: Walkers) -> Array:
        """Return the true log density less the emulated one, but for a constant."""
        assert self.model is not None
        errors = (walkers.logp - self.model.log_density(walkers.x))[np.isfinite(walkers.logp)]
        errors = errors.clip(max=np.finfo("float32").max)
        return errors - np.median(errors) if len(errors) else np.full(1, np.inf)


def _prepare(posterior: Posterior, start: Start, subjects: Subjects, rng: Rng) -> Reduction | None:
    announce("learning each subject's calls")
    x = dispersed(posterior, start.points, rng).x
    hints = start.points[1 : len(x) // 2]
    x[: len(hints)] = hints
    calls = _located(_Calls(posterior, subjects, *subjects.calls(x)), x, rng)
    return None if calls is None else Emulation(posterior, calls.model, start, calls)


def _located(calls: _Calls, x: Array, rng: Rng) -> _Calls | None:
    """Move walkers on the emulated model and call where they go, until it is right there."""
    posterior, history, error = calls.posterior, x, np.inf
    level = np.median(posterior.log_density(x))
    for _ in range(ROUNDS):
        calls = calls.around(history, rng)
        if calls.model is None or not calls.model.has_gradient:
            return None
        if error < SMALL_ERROR:
            return calls
        before, history = x, _moved(calls.model, x, rng)
        walkers = Walkers.at(posterior, history[-len(x) :])
        error = np.quantile(np.abs(calls.errors(walkers)), ERROR_QUANTILE, method="lower")
        _log.debug("population: error %.2g at %.1f", error, np.median(walkers.logp))
        if error > 1 and not np.median(walkers.logp) > level:
            # The emulator misled them, so it must be trusted over less ground.
            best = before[np.argsort(-posterior.log_density(before))[: len(x) // 4]]
            x = history = (before + best.mean(axis=0)) / 2
            level = np.median(posterior.log_density(x))
            continue
        level, is_kept = np.median(walkers.logp), ~is_straggler(walkers.logp, STRAGGLER_GAPS)
        history = history[np.resize(is_kept, len(history))]
        x = np.resize(walkers.x[is_kept], x.shape)
    return calls if error < USEFUL_ERROR else None


def _frame(model: Posterior, x: Array) -> Ellipsoid:
    return fit_frame(model, x, model.value_and_gradient(x)[1])


def _moved(model: Posterior, x: Array, rng: Rng) -> Array:
    """Return the walkers' positions after each sweep of the last of some windows."""
    walkers, history = Walkers.at(model, x), [x]
    tuner = Tuner(model, x, _frame(model, x))
    for _ in range(WINDOWS):
        recent = np.concatenate(history[-2:])
        tuner.refit(recent, _frame(model, recent))
        for _ in range(SWEEPS):
            walkers, _ = tuner.sweep(model, walkers, rng)
            history.append(walkers.x)
    return np.concatenate(history[-SWEEPS:])


@dataclass(frozen=True, eq=False, kw_only=True)
class _EmulatedLift(Lift):
    """A lift, with the true trials that its audit's walkers were drawn from."""

    trials: Visits


@dataclass(frozen=True, eq=False)
class Emulation(Reduction):
    """The model with the latest emulator of these ``calls`` in their place."""

    calls: _Calls
    attempt: int = 1

    def lift(self, inner: Candidate | None, rng: Rng) -> Lift | None:
        """Take the emulated model's own trials, and weigh some by true calls."""
        if inner is None or self.calls.emulator is None:
            return None
        posterior = replace(self.posterior, angle_centre=inner.posterior.angle_centre)
        density = Emulated(inner.density, self.calls.emulator, inner.posterior)
        path = self._path(inner, rng)
        x, log_h = density.proposal(posterior, path).draw(rng, TRIALS)
        logp = posterior.log_density(x)
        log_ratios = np.where(np.isfinite(logp - log_h), logp - log_h, -np.inf)
        if not np.isfinite(log_ratios).any():
            return None
        trials = Visits(x, log_ratios, normalise(log_ratios))
        draws = Walkers(x, logp).take(rng.permutation(resample(trials.mass, KEPT_DRAWS, rng)))
        # Leapfrog steps are valid under any force, so these moves leave the true π invariant.
        guided = replace(posterior, differentiate=inner.posterior.differentiate)
        move = Tuner(guided, draws.x, _frame(guided, draws.x))
        plan = AuditPlan(draws, np.zeros(KEPT_DRAWS), move, AUDITED)
        log_evidence = float(log_sum_exp(log_ratios) - np.log(TRIALS))
        return _EmulatedLift(guided, inner, density, plan, log_evidence, path, trials=trials)

    def price(self, lift: Lift, found: Audit, rng: Rng) -> Candidate | None:
        """Choose c by the true trials."""
        assert isinstance(lift, _EmulatedLift) and lift.inner is not None
        inner, draws = lift.inner, lift.audit_plan.walkers
        posterior = replace(lift.posterior, differentiate=self.posterior.differentiate)
        pricing = Pricing(posterior.cost, 0.0, log_rise=inner.forecast.log_rise)
        forecast = choose_constant(lift.trials, lift.log_evidence, pricing)
        # A hint that is as high as the draws, and that the emulator does not know, is another mode.
        heights = posterior.log_density(self.start.points)
        is_unknown = heights > inner.posterior.log_density(self.start.points) + UNKNOWN_NATS
        forecast = forecast.missing(
            found.visits.unreached_mass(forecast.log_c),
            inner.forecast.unreached_mass,
            0.5 if np.any(is_unknown & (heights > draws.logp.min())) else 0.0,
        ).resting_on(effective_size(lift.trials.mass))
        _log.debug("population: %s", forecast)
        return Candidate(posterior, lift.density, forecast, draws, inner.search, lift.path)

    def improve(self, lift: Lift, found: Audit, rng: Rng) -> Reduction | None:
        """Make more calls where the draws are, unless the emulator is right there already."""
        errors = self.calls.errors(found.walkers)
        if self.attempt == ATTEMPTS or (errors.std() < TOLERATED_ERROR and errors.max() < 1):
            return None
        assert lift.inner is not None
        calls = self.calls.around(np.vstack([lift.audit_plan.walkers.x, lift.inner.draws.x]), rng)
        return replace(self, inner=calls.model, calls=calls, attempt=self.attempt + 1)

    def _path(self, inner: Candidate, rng: Rng) -> Path:
        """Return a path that does the work of any local steps, which would need true calls."""
        # A field has such a move whenever it has a path.
        if not isinstance(inner.move, FieldMove) or inner.move.field is None:
            return POINT
        field: Field = inner.move.field
        pilot = inner.draws.x[:PILOT_POINTS, field.hyperparameters]
        aim = PathAim(PATH_SPREAD, self.posterior.cost)
        path = choose_path(inner.posterior, field, pilot, aim, rng) or Path(
            MOST_STEPS, CAUTIOUS_STEP
        )
        return replace(path, steps=max(path.steps, LEAST_STEPS))
