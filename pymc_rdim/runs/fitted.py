"""A target together with its envelope: what the step and the driver both sample from."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace

import numpy as np

from pymc_rdim.deadline import OutOfTime, within
from pymc_rdim.errors import BudgetError, ModelError
from pymc_rdim.exact.chain import Chain
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.fit.envelope import Envelope
from pymc_rdim.fit.fit import fit
from pymc_rdim.fit.given import assess, with_constant
from pymc_rdim.fit.leads import checked
from pymc_rdim.model.posterior import as_posterior
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array, Rng, serial_blas
from pymc_rdim.runs.given_density import GivenDensity
from pymc_rdim.runs.hints import head_start_from
from pymc_rdim.runs.identity import is_fitted_to, stamped
from pymc_rdim.runs.options import FitOptions
from pymc_rdim.runs.progress import progress
from pymc_rdim.runs.repeatability import check_repeatable, noise_size
from pymc_rdim.search.start import Start

_log = logging.getLogger("pymc.rdim")

MAX_SIZE = 50_000
CHECK_SHARE = 0.5  # Of what the fit left of max_evaluations. The rest is kept for draws.
# A batch should repay its overhead, or with an executor keep the workers busy.
BATCH_SECONDS, MOST_IN_BATCH, WORKERS_BATCH = 3e-4, 256, 32
SPREAD_DRAWS, CORE_DRAWS = 20, 13  # Of so many draws from h, the densest are typical of π too.


@dataclass(frozen=True)
class Fitted:
    """A target, as the fit saw it, and its envelope; ``noise`` is a log estimate's spread."""

    target: Target
    posterior: Posterior
    envelope: Envelope
    noise: float | None = None

    def chain(self, rng: Rng, least_batch: int | None = None) -> Chain:
        """Return a new chain."""
        return self.envelope.chain(self.posterior, rng, least_batch or self.least_batch)

    @property
    def least_batch(self) -> int:
        """The fewest trials worth evaluating together."""
        if self.target.evaluator.workers:
            return WORKERS_BATCH
        return self.posterior.affordable(BATCH_SECONDS, 1, MOST_IN_BATCH)


@contextmanager
def numerics(target: Target) -> Iterator[None]:
    """Let overflow pass in silence, and keep BLAS serial unless the user's code may want it."""
    with np.errstate(all="ignore"), nullcontext() if target.is_opaque else serial_blas():
        yield


@contextmanager
def fitting_within(max_seconds: float, left: float) -> Iterator[None]:
    """Give a fit or its check the seconds that are left for it, and explain if they run out."""
    try:
        with within(left):
            yield
    except OutOfTime:
        raise BudgetError(
            f"max_seconds={max_seconds:g} ran out before there was a sound and checked envelope. "
            "Raise it. If the model runs your own code, pymc_rdim.sample(checkpoint=...) keeps "
            "the calls that were made."
        ) from None


def fit_target(
    target: Target,
    rng: Rng,
    options: FitOptions | None = None,
    *,
    progressbar: bool = True,
    is_vouched: bool = False,
) -> Fitted:
    """Fit an envelope to a target, or take the one that the user gave, and have it checked.

    One that ``is_vouched`` for is known to be from this model and data, and to have been checked.
    """
    options = options or FitOptions()
    fitted = fit_unchecked(target, rng, options, progressbar, is_vouched)
    return fitted if is_vouched else check_fitted(fitted, rng, options, progressbar)


def fit_unchecked(
    target: Target, rng: Rng, options: FitOptions, progressbar: bool, is_vouched: bool = False
) -> Fitted:
    """Do the part of `fit_target` that runs with different seeds may share."""
    envelope, before = options.envelope, target.evaluations
    _refuse_too_large(target)
    with numerics(target), progress(target, "Fitting", progressbar):
        posterior, result = target.crosscheck.around(
            lambda: _fit(target, rng, options, is_vouched), lambda fitted: _typical(fitted[1])
        )
        noise = noise_size(posterior, result.landmarks[:, :-1]) if target.noisy else None
    if not (isinstance(envelope, Envelope) and result.report is envelope.report):
        report = replace(result.report, evaluations=target.evaluations - before)
        result = replace(result, report=report)
    return Fitted(target, posterior, result, noise)


def check_fitted(fitted: Fitted, rng: Rng, options: FitOptions, progressbar: bool) -> Fitted:
    """Get a second opinion on the chain, and add any modes that it finds. A block has none."""
    target, posterior = fitted.target, fitted.posterior
    if target.others:
        return fitted
    hints = np.reshape(options.hints, (-1, posterior.size))
    before = target.evaluations
    budget, target.budget = target.budget, before + CHECK_SHARE * (target.budget - before)
    try:
        with numerics(target), progress(target, "Checking", progressbar):
            may_mend = not options.is_given
            envelope = checked(posterior, fitted.envelope, hints, options.effort, may_mend, rng)
    except BudgetError:
        _log.warning(
            "max_evaluations leaves too little to check the fit, so a mode may be missing."
        )
        envelope = replace(fitted.envelope, report=replace(fitted.envelope.report, scouts=0))
    finally:
        target.budget = budget
    spent = envelope.report.evaluations + target.evaluations - before
    return replace(
        fitted, envelope=replace(envelope, report=replace(envelope.report, evaluations=spent))
    )


def _fit(
    target: Target, rng: Rng, options: FitOptions, is_vouched: bool
) -> tuple[Posterior, Envelope]:
    posterior, given, log_c = as_posterior(target), options.envelope, options.log_c
    check_repeatable(target, posterior, posterior.initial_point[None])
    if isinstance(given, Envelope):
        _refuse_other_space(given, target)
        centred = replace(posterior, angle_centre=given.angle_centre)
        if (saved := _if_reusable(given, target, centred, is_vouched)) is not None:
            return centred, with_constant(saved, log_c)
    if isinstance(given, Envelope | None):
        result = with_constant(fit(posterior, _start(posterior, options), rng), log_c)
    else:
        centred = posterior.centred_on(np.zeros(posterior.size))
        result = assess(centred, GivenDensity(target, given), log_c, rng)
    posterior = replace(posterior, angle_centre=result.angle_centre)
    check_repeatable(target, posterior, result.landmarks[:, :-1])
    return posterior, stamped(result, target)


def _if_reusable(
    envelope: Envelope, target: Target, posterior: Posterior, is_vouched: bool
) -> Envelope | None:
    """Return a saved envelope with its model, if it can be used as it is."""
    if is_vouched or is_fitted_to(envelope, target, posterior):
        with suppress(ModelError):
            return envelope.bound(posterior)
    return None


def _start(posterior: Posterior, options: FitOptions) -> Start:
    """Gather the hints. An envelope that was fitted to something else is a head start."""
    points = [posterior.initial_point, *(x for x in options.hints if np.isfinite(x).all())]
    partial = tuple(x for x in options.hints if np.isnan(x).any() and np.isfinite(x).any())
    head_start = None if options.draws is None else head_start_from(options.draws)
    if (saved := options.envelope) is not None:
        points, head_start = [*points, saved.landmarks[0, :-1]], saved.density
    return Start(np.array(points), partial, head_start, options.effort)


def _typical(envelope: Envelope) -> Array:
    """Return the landmarks, with draws from the core of h between them to show the spread."""
    landmarks = envelope.landmarks[:, :-1]
    x = envelope.density.sample(np.random.default_rng(0), SPREAD_DRAWS)
    x = x[np.isfinite(x).all(axis=1)]
    core = x[np.argsort(-envelope.density.log_density(x))[:CORE_DRAWS]]
    return np.concatenate([landmarks[:1], core, landmarks[1:]])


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
