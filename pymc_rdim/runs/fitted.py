"""A target together with its envelope: what the step and the driver both sample from."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
from rich.console import Console
from rich.live import Live

from pymc_rdim.errors import ModelError
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.fit.budgets import Effort
from pymc_rdim.fit.envelope import Envelope
from pymc_rdim.fit.fit import fit
from pymc_rdim.fit.given import assess, bound, with_constant
from pymc_rdim.fit.noisy import noise_size
from pymc_rdim.model.posterior import as_problem, check_repeatable
from pymc_rdim.model.subjects import GraphSubjects
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array, Rng, serial_blas
from pymc_rdim.reductions.emulator.density import Emulated
from pymc_rdim.runs.given_density import GivenDensity
from pymc_rdim.runs.hints import head_start_from
from pymc_rdim.runs.identity import is_fitted_to, stamped
from pymc_rdim.runs.options import FitOptions

MAX_SIZE = 50_000
QUIET_SECONDS = 2.0  # A fit that ends sooner shows nothing.
LOG_SECONDS = 30.0  # A file cannot show a live line, so it gets a new one this often.
# A batch should repay its overhead, or with an executor keep the workers busy.
BATCH_SECONDS, MOST_IN_BATCH, WORKERS_BATCH = 3e-4, 256, 32
SPREAD_DRAWS, CORE_DRAWS = 20, 13  # Of so many draws from h, the densest are typical of π too.
RELATIVE_ROUNDING, ROUNDING_NATS = 1e-9, 1e-3  # Two estimates with one seed differ by no more.


@dataclass(frozen=True)
class Fitted:
    """A target, as the fit saw it, and its envelope; ``noise`` is a log estimate's spread."""

    target: Target
    problem: Problem
    envelope: Envelope
    noise: float | None = None

    @property
    def least_batch(self) -> int:
        """The fewest trials worth evaluating together."""
        if self.target.evaluator.workers:
            return WORKERS_BATCH
        return self.problem.affordable(BATCH_SECONDS, 1, MOST_IN_BATCH)


@contextmanager
def numerics(target: Target) -> Iterator[None]:
    """Let overflow pass in silence, and keep BLAS serial unless the user's code may want it."""
    with np.errstate(all="ignore"), nullcontext() if target.is_opaque else serial_blas():
        yield


@contextmanager
def _progress(target: Target, shown: bool) -> Iterator[Callable[[str], None]]:
    stages = ["starting"]

    def line() -> str:
        return f"Fitting the envelope: {stages[-1]}, {target.evaluations:,} evaluations"

    live = Live(
        get_renderable=line,
        console=Console(stderr=True, quiet=not shown),
        redirect_stdout=False,
        redirect_stderr=False,
    )

    def show() -> None:
        live.start()
        is_live = shown and (live.console.is_terminal or live.console.is_jupyter)
        while not timer.finished.wait(LOG_SECONDS):
            level = logging.INFO if shown and not is_live else logging.DEBUG
            logging.getLogger("pymc.rdim").log(level, line())

    timer = threading.Timer(QUIET_SECONDS, show)
    timer.start()
    try:
        yield stages.append
        stages.append("done")
    finally:
        timer.cancel()
        timer.join()
        needs_newline = live.is_started and not live.console.is_terminal
        live.stop()
        if needs_newline:
            live.console.line()


def fit_target(
    target: Target,
    rng: Rng,
    options: FitOptions | None = None,
    *,
    progressbar: bool = True,
    is_vouched: bool = False,
) -> Fitted:
    """Fit an envelope to a target, or check the one that the user gave.

    One that ``is_vouched`` for is known to be from this model and data.
    """
    options = options or FitOptions()
    envelope, hints, budgets = options.envelope, options.hints, Effort(search=options.effort)
    head_start = None if options.draws is None else head_start_from(options.draws)
    _refuse_too_large(target)
    before = target.evaluations
    with numerics(target), _progress(target, progressbar) as announce:
        problem, result = target.crosscheck.around(
            lambda: _fit(
                target,
                replace(as_problem(target, hints, announce, budgets), head_start=head_start),
                rng,
                options,
                is_vouched,
            ),
            lambda fitted: _typical(fitted[1]),
        )
        noise = noise_size(problem, result.landmarks[:, :-1]) if target.noisy else None
    if not (isinstance(envelope, Envelope) and result.report is envelope.report):
        report = replace(result.report, evaluations=target.evaluations - before)
        result = replace(result, report=report)
    return Fitted(target, _silent(problem), result, noise)


def _fit(
    target: Target, problem: Problem, rng: Rng, options: FitOptions, is_vouched: bool
) -> tuple[Problem, Envelope]:
    envelope, log_c = options.envelope, options.log_c
    problem = replace(problem, is_noisy=bool(target.noisy))
    if target.is_opaque and not (target.noisy or target.fault or target.others):
        problem = replace(problem, subjects=GraphSubjects(target, problem))
    check = _check_seeded if target.noisy else check_repeatable
    check(target, problem, problem.starts[:1])
    if isinstance(envelope, Envelope):
        _refuse_other_space(envelope, target)
        centred = replace(problem, angle_centre=envelope.angle_centre)
        can_bind = problem.subjects is not None or not isinstance(envelope.density, Emulated)
        if can_bind and (is_vouched or is_fitted_to(envelope, target, centred)):
            return centred, with_constant(bound(envelope, centred), log_c)
        starts = np.vstack([problem.starts, envelope.landmarks[:1, :-1]])
        problem, envelope = replace(problem, starts=starts, head_start=envelope.density), None
    if envelope is None:
        result = with_constant(fit(problem, rng), log_c)
    else:
        problem = replace(problem, angle_centre=np.zeros(problem.size))
        result = assess(problem, GivenDensity(target, envelope), log_c, rng)
    problem = replace(problem, angle_centre=result.angle_centre)
    check(target, problem, result.landmarks[:, :-1])
    return problem, stamped(result, target)


def _check_seeded(target: Target, problem: Problem, x: Array) -> None:
    """Raise if a noisy model's estimate at the first of these points depends on more than rng."""
    (first,) = problem.log_density(x[:1])
    with target.evaluator.forgetting():
        (again,) = problem.log_density(x[:1])
    if not np.isclose(first, again, RELATIVE_ROUNDING, ROUNDING_NATS):
        raise ModelError(
            f"With the same rng, the log density was {first:.6g} and then {again:.6g} at "
            f"{problem.space.describe(x[0])}. Draw every random number of {target.noisy[0]} from "
            "its rng, and give any other random function noisy=True as well."
        )


def _typical(envelope: Envelope) -> Array:
    """Return the landmarks, with draws from the core of h between them to show the spread."""
    landmarks = envelope.landmarks[:, :-1]
    x = envelope.density.sample(np.random.default_rng(0), SPREAD_DRAWS)
    x = x[np.isfinite(x).all(axis=1)]
    core = x[np.argsort(-envelope.density.log_density(x))[:CORE_DRAWS]]
    return np.concatenate([landmarks[:1], core, landmarks[1:]])


def _silent(problem: Problem) -> Problem:
    return replace(problem, announce=lambda stage: None)


def _refuse_too_large(target: Target) -> None:
    space = target.space
    if space.size > MAX_SIZE:
        largest = max(space.coordinates, key=np.size)
        raise ModelError(
            f"The model has {space.size:,} coordinates, {largest.size:,} of them in "
            f"{space.owners(np.isin(np.arange(space.size), largest))}. The limit is {MAX_SIZE:,}, "
            "where a default run's draws alone take 1.6 GB. If the model is differentiable, use "
            "NUTS (plain pm.sample()). Otherwise give this step some of the variables."
        )


def _refuse_other_space(envelope: Envelope, target: Target) -> None:
    if envelope.space != target.space:
        fitted, wanted = (
            ", ".join(
                f"{n} {s} {d}"
                for n, s, d in zip(space.names, space.shapes, space.dtypes, strict=True)
            )
            for space in (envelope.space, target.space)
        )
        raise ModelError(
            f"The envelope was fitted to the variables {fitted}, but this step samples {wanted}. "
            "Call fit_envelope on this model."
        )
