"""A target together with its envelope: what the step and the driver both sample from."""

import numbers
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from rich.console import Console
from rich.live import Live

from pymc_rdim.envelopes.envelope import Envelope
from pymc_rdim.errors import ModelError
from pymc_rdim.fitting.envelope import assess, fit, fits_target, with_constant
from pymc_rdim.fitting.problem import Problem
from pymc_rdim.model.given import GivenDensity
from pymc_rdim.model.problem import as_problem, check_repeatable
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array, Rng, serial_blas

QUIET_SECONDS = 2.0  # A fit that ends sooner shows nothing.


@dataclass(frozen=True)
class Fitted:
    """A target, as the fit saw it, and its envelope."""

    target: Target
    problem: Problem
    envelope: Envelope

    @property
    def least_batch(self) -> int:
        """The fewest trials worth evaluating together."""
        return 32 if self.target.evaluator.workers else self.problem.affordable(3e-4, 1, 256)


@contextmanager
def numerics(target: Target) -> Iterator[None]:
    """Let overflow pass in silence, and keep BLAS serial unless the user's code may want it."""
    with np.errstate(all="ignore"), nullcontext() if target.is_opaque else serial_blas():
        yield


@contextmanager
def _progress(target: Target, shown: bool) -> Iterator[Callable[[str], None]]:
    stages = ["starting"]
    live = Live(
        get_renderable=lambda: (
            f"Fitting the envelope: {stages[-1]}, {target.evaluations:,} evaluations"
        ),
        console=Console(stderr=True, quiet=not shown),
        redirect_stdout=False,
        redirect_stderr=False,
    )
    timer = threading.Timer(QUIET_SECONDS, live.start)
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


def checked_log_c(log_c: Any) -> float | None:
    """Return the user's constant as a float."""
    if log_c is None:
        return None
    value = np.asarray(log_c)
    if value.size != 1 or not isinstance(value.item(), numbers.Real) or not np.isfinite(value):
        raise ValueError(
            f"log_c must be one finite number, not {log_c!r}. Leave it out to have it chosen."
        )
    return float(value.item())


def fit_target(
    target: Target,
    rng: Rng,
    envelope: Any = None,
    log_c: float | None = None,
    hints: Sequence[Array] = (),
    progressbar: bool = True,
) -> Fitted:
    """Fit an envelope to a target, or check the one that the user gave."""
    before = target.evaluations
    with numerics(target), _progress(target, progressbar) as announce:
        problem, result = target.witness.around(
            lambda: _fit(target, as_problem(target, hints, announce), rng, envelope, log_c),
            lambda fitted: _typical(fitted[1]),
        )
    if not (isinstance(envelope, Envelope) and result.report is envelope.report):
        report = replace(result.report, evaluations=target.evaluations - before)
        result = replace(result, report=report)
    return Fitted(target, _silent(problem), result)


def _fit(
    target: Target, problem: Problem, rng: Rng, envelope: Any, log_c: float | None
) -> tuple[Problem, Envelope]:
    check_repeatable(target, problem, problem.starts[:1])
    if envelope is None:
        result = with_constant(fit(problem, rng), log_c)
    elif not isinstance(envelope, Envelope):
        problem = replace(problem, angle_centre=np.zeros(problem.size))
        result = assess(problem, GivenDensity(target, envelope), log_c, rng)
    else:
        _refuse_other_space(envelope, target)
        problem = replace(problem, angle_centre=envelope.angle_centre)
        if fits_target(problem, envelope):
            return problem, with_constant(envelope, log_c)
        result = assess(problem, envelope.density, log_c, rng)
        error = envelope.report.normaliser_mcse
        result = replace(result, report=replace(result.report, normaliser_mcse=error))
    problem = replace(problem, angle_centre=result.angle_centre)
    check_repeatable(target, problem, result.landmarks[:, :-1])
    return problem, result


def _typical(envelope: Envelope) -> Array:
    """Return the landmarks, with draws from the core of h between them to show the spread."""
    landmarks, x = envelope.landmarks[:, :-1], envelope.density.sample(np.random.default_rng(0), 20)
    x = x[np.isfinite(x).all(axis=1)]
    core = x[np.argsort(-envelope.density.log_density(x))[:13]]
    return np.concatenate([landmarks[:1], core, landmarks[1:]])


def _silent(problem: Problem) -> Problem:
    return replace(problem, announce=lambda stage: None)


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
