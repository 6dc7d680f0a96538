"""The direct driver: the same fit and chain as the step, with no loop over draws."""

import logging
import math
import numbers
import os
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeRemainingColumn

from pymc_rdim.calls.checkpoint import Checkpoint
from pymc_rdim.calls.workers import WorkersFailed
from pymc_rdim.deadline import OutOfTime, within
from pymc_rdim.errors import BudgetError, OutOfEvaluations
from pymc_rdim.exact.chain import BLOCK_DRAWS, Draws
from pymc_rdim.model.recorded import Recorded
from pymc_rdim.model.variables import value_variables
from pymc_rdim.results.diagnostics import diagnose
from pymc_rdim.results.problems import is_hybrid, rejection_problems
from pymc_rdim.runs.carried_runs import remember
from pymc_rdim.runs.columns import Columns
from pymc_rdim.runs.fitted import Fitted, fit_target, fitting_within, numerics
from pymc_rdim.runs.hints import hints_from
from pymc_rdim.runs.options import MOST_SEEDS, checked_options, checked_seconds
from pymc_rdim.runs.resume import ResumableTarget
from pymc_rdim.runs.run_statistics import mass_of_prior, run_statistics, sparing_the_draws
from pymc_rdim.runs.stored_run import Chains, fit_once
from pymc_rdim.steps.compat import filled_trace

_log = logging.getLogger("pymc.rdim")

# One round advances a chain for about this long, so that progress shows and is stored.
ROUND_SECONDS, LEAST_ROUND, WORKERS_ROUND = 0.25, 50, 512
ROUND_NUMBERS = 2**20  # Its draws hold at most this many numbers.
LEAST_DRAWS_FOR_ESS = 20
# By these shares of max_seconds the fit ends, and the draws do. The prior's constant has the rest.
FIT_SHARE, DRAWS_SHARE = 0.8, 0.95
# A round that time cuts short is lost. So with a limit, the first has so many draws, each fills at
# most this share of the time that is left, and a hybrid chain's walkers hand theirs over this
# often.
FIRST_TIMED_ROUND, TIMED_SHARE, TIMED_BLOCK = 2, 0.5, 48
# Short of target_ess, a run grows by nearly the shortfall, as the ESS is only an estimate.
GROWTH_SHARE, LEAST_GROWTH, MOST_GROWTH = 0.9, 1.005, 4

# The fit behind each result, by its id, for as long as it lives. It cannot be put in the result
# itself, which must stay fit to save.
origins: dict[int, Fitted] = {}
_CAUSES = {OutOfEvaluations: "max_evaluations ran out", OutOfTime: "max_seconds ran out"}
_NOT_TAKEN = {
    "tune": "the fit takes the place of tuning, so leave it out",
    "cores": "pass executor= to evaluate the likelihood in parallel",
    "step": "it is the rejection step; give other steps to pm.sample",
}


def sample(
    draws: int = 1000,
    *,
    chains: int = 4,
    random_seed: Any = None,
    target_ess: float | None = None,
    max_evaluations: int | None = None,
    max_seconds: float | None = None,
    executor: Executor | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    envelope: Any = None,
    log_c: float | None = None,
    initvals: Any = None,
    var_names: list[str] | str | None = None,
    effort: float = 1.0,
    progressbar: bool = True,
    idata_kwargs: dict[str, Any] | None = None,
    compile_kwargs: dict[str, Any] | None = None,
    model: pm.Model | None = None,
    **unknown: Any,
) -> Any:
    """Sample a whole model with the rejection-driven chain, without going through ``pm.sample``.

    Parameters
    ----------
    draws : int, default 1000
        Draws in each chain. Unused if ``target_ess`` is given.
    chains : int, default 4
    random_seed : int or Generator, optional
        Seeds the fit and the chains.
    target_ess : float, optional
        Draw until every free variable has this bulk effective sample size.
    max_evaluations : int, optional
        Stop before evaluating the likelihood more often than this, the fit included.
    max_seconds : float, optional
        Return the draws so far by then, or raise `BudgetError` if there are none.
    executor : concurrent.futures.Executor, optional
        Evaluates the likelihood. The draws do not depend on it.
    checkpoint : path-like, optional
        A file that records the run. The same call resumes it, and one with more draws extends it.
        It is refused if the log density has changed since.
    envelope, log_c : optional
        As for `RejectionIndependenceMH`.
    initvals : dict, list of dicts, DataTree or InferenceData, optional
        Hints of where mass lies: values by name, or any sampler's draws.
    var_names : str or list of str, optional
        The variables to keep. All by default.
    effort : float, default 1
        Scales the search for modes. Raise it to be surer that none is missed.
    progressbar : bool, default True
    idata_kwargs : dict, optional
        Passed to ``pm.to_inference_data``.
    compile_kwargs : dict, optional
        With a ``"mode"``, such as ``"JAX"``, PyTensor compiles the batched graph.
    model : pymc.Model, optional

    Returns
    -------
    DataTree or InferenceData
        What ``pm.sample`` returns. ``sample_stats.attrs["evaluations"]`` counts the evaluations.
    """
    for name in unknown:
        remedy = _NOT_TAKEN.get(name, "help(pymc_rdim.sample) lists the arguments")
        raise TypeError(f"pymc_rdim.sample takes no {name}=: {remedy}.")
    began, options = time.monotonic(), checked_options(envelope, log_c, effort)
    model, limit = pm.modelcontext(model), checked_seconds(max_seconds)
    draws, chains = _count("draws", draws), _count("chains", chains)
    target_ess = None if target_ess is None else _count("target_ess", np.ceil(target_ess))
    target = ResumableTarget(model, value_variables(model, None), None, compile_kwargs, executor)
    if max_evaluations is not None:
        target.budget = _count("max_evaluations", max_evaluations)
    hints, given_draws = hints_from(target, initvals)
    options = replace(options, hints=hints, draws=given_draws)
    recorded = Recorded(target, [var_names] if isinstance(var_names, str) else var_names)
    seed = None
    if random_seed is not None:
        seed = int(np.random.default_rng(random_seed).integers(MOST_SEEDS))
    with ExitStack() as stack:
        try:
            store = None
            if checkpoint is not None:
                store = stack.enter_context(target.resumed(checkpoint, seed))
                seed = store.header["seed"]
            fit_rng, *rngs = np.random.default_rng(seed).spawn(chains + 1)
            fit = partial(fit_target, target, fit_rng, progressbar=progressbar)
            with fitting_within(limit, began + FIT_SHARE * limit - time.monotonic()):
                fitted = fit_once(store, target, options, fit) if store else fit(options)
            run = _Run(fitted, recorded, rngs, store, began + DRAWS_SHARE * limit)
            stack.enter_context(numerics(target))
            run.sample(draws, target_ess, progressbar, resumable=checkpoint is not None)
        except WorkersFailed as failure:
            raise failure.__cause__ from None  # type: ignore[misc]
        except OutOfTime:
            raise BudgetError(
                f"max_seconds={limit:g} ran out before the first draw. Raise it, and pass "
                "checkpoint= to keep the fit."
            ) from None
        except OutOfEvaluations:
            raise BudgetError(
                f"max_evaluations={max_evaluations:,} ran out before the first draw. A fit takes "
                "a few thousand for ten parameters: raise it, and pass checkpoint= to keep what "
                "was spent."
            ) from None
    left = max(began + limit - time.monotonic(), (1 - DRAWS_SHARE) * limit)
    columns, stats = run.values(recorded.wanted), run.statistics()
    constants = run_statistics(fitted, mass_of_prior(fitted, left, progressbar), options)
    stats |= {name: np.full(stats["lp"].shape, value) for name, value in constants.items()}
    variables = list(recorded.wanted.values())
    trace_of = partial(
        filled_trace, model, variables, stats=stats, seconds=time.monotonic() - began
    )
    idata = _converted(trace_of, columns, model, idata_kwargs)
    idata.sample_stats.attrs["evaluations"] = target.evaluations
    remember(fitted, options.effort, progressbar)
    origins[id(idata)] = fitted
    weakref.finalize(idata, origins.pop, id(idata))
    with sparing_the_draws("The run could not be checked for problems"):
        # Where local moves make the draws, only the draws themselves can show a problem.
        if rejection_problems(stats) or is_hybrid(stats):
            for message in diagnose(idata).problems:
                _log.warning(message)
    return idata


def _converted(
    trace_of: Callable[[Draws], Any], columns: Draws, model: pm.Model, options: Any
) -> Any:
    if options:
        with sparing_the_draws("idata_kwargs is ignored"):
            return pm.to_inference_data(trace_of(columns), model=model, **options)
    # The converter copies what it is given, so it labels blanks, and the draws then replace them.
    blanks = {name: np.broadcast_to(False, values.shape) for name, values in columns.items()}
    idata = pm.to_inference_data(trace_of(blanks), model=model)
    for name, labelled in idata.posterior.data_vars.items():
        labelled.data = columns[name]
    return idata


def _count(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Real) or not 1 <= float(value) < np.inf or value % 1:
        raise ValueError(f"{name} must be a positive whole number, not {value!r}.")
    return int(float(value))


class _Run:
    """Chains that advance in turn, so that they are of equal length whenever the run stops."""

    def __init__(
        self,
        fitted: Fitted,
        recorded: Recorded,
        rngs: list[Any],
        checkpoint: Checkpoint | None,
        deadline: float,
    ) -> None:
        self._fitted, self._recorded, self._count = fitted, recorded, len(rngs)
        self._deadline, self._is_timed = deadline, math.isfinite(deadline)
        self._chains = Chains(
            fitted, rngs, checkpoint, TIMED_BLOCK if self._is_timed else BLOCK_DRAWS
        )
        self._timed_draws, self._timed_seconds = 0, 0.0
        self._values, self._statistics = Columns(), Columns()
        self._length = 0

    def sample(
        self, draws: int, target_ess: int | None, progressbar: bool, resumable: bool
    ) -> None:
        columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeRemainingColumn()
        count, wanted = self._count, draws
        if target_ess is not None:
            wanted = max(LEAST_DRAWS_FOR_ESS, math.ceil(target_ess / count))
        try:
            with Progress(*columns, console=Console(stderr=True), disable=not progressbar) as bar:
                task = bar.add_task("Sampling", total=wanted * count)
                while self._length < wanted:
                    self._extend(wanted - self._length, partial(bar.advance, task))
                    if target_ess is not None and self._length == wanted:
                        wanted = self._needed_for(target_ess)
                    bar.update(task, completed=self._length * count, total=wanted * count)
        except (OutOfEvaluations, OutOfTime, KeyboardInterrupt) as stop:
            # With a checkpoint nothing is lost, and a short run should not pass for a whole one.
            if not self._length or (resumable and isinstance(stop, KeyboardInterrupt)):
                raise
            cause = _CAUSES.get(type(stop), "Interrupted")
            _log.warning("%s after %d of %d draws in each chain.", cause, self._length, wanted)

    def _extend(self, missing: int, advance: Callable[[int], None]) -> None:
        batches = self._chains.read(missing) if self._chains.unread else self._new(missing, advance)
        values = [self._recorded(batch.pop("x")) for batch in batches]
        self._values.write(self._length, values, self._length + missing)
        self._statistics.write(self._length, batches, self._length + missing)
        self._length += len(batches[0]["lp"])

    def _new(self, missing: int, advance: Callable[[int], None]) -> list[Draws]:
        posterior, target = self._fitted.posterior, self._fitted.target
        trials = self._fitted.envelope.report.trials_per_draw
        most = (
            WORKERS_ROUND
            if target.evaluator.workers
            else posterior.affordable(
                ROUND_SECONDS / trials, LEAST_ROUND, ROUND_NUMBERS / posterior.size
            )
        )
        affordable = (target.budget - target.evaluations) / (2 * trials * self._count)
        # Burn-in goes with the first batch, as workers would idle through one of its own.
        burn = 0 if self._length else self._fitted.envelope.burn_in
        count = int(max(1, min(missing, most, affordable - burn, self._timed_round)))
        later = int(max(0, min(missing, affordable - burn) - count))
        began = time.monotonic()
        with within(self._deadline - began):
            batches = self._chains.run(burn, count, later, advance)
        self._timed_draws += count
        self._timed_seconds += time.monotonic() - began
        return batches

    @property
    def _timed_round(self) -> float:
        """How many draws each chain can safely make before the deadline."""
        if not self._is_timed:
            return math.inf
        if not self._timed_seconds:
            return FIRST_TIMED_ROUND
        rate = self._timed_draws / self._timed_seconds
        return TIMED_SHARE * rate * (self._deadline - time.monotonic())

    def _needed_for(self, target_ess: int) -> int:
        from arviz_stats.base import array_stats

        values = [
            np.moveaxis(v, (0, 1), (-2, -1)) for v in self.values(self._recorded.free).values()
        ]
        with np.errstate(all="ignore"):
            sizes = np.concatenate([np.ravel(array_stats.ess(v.astype(float))) for v in values])
        shortfall = target_ess / np.min(sizes[np.isfinite(sizes)], initial=np.inf)
        if shortfall <= 1:
            return self._length
        growth = min(LEAST_GROWTH + GROWTH_SHARE * (shortfall - 1), MOST_GROWTH)
        return math.ceil(self._length * growth)

    def values(self, names: Iterable[str]) -> Draws:
        return self._by_walker(self._values.read(names, self._length))

    def statistics(self) -> Draws:
        return self._by_walker(self._statistics.read(self._statistics.arrays, self._length))

    def _by_walker(self, draws: Draws) -> Draws:
        """Join each walker's short blocks, as mixing them up would hide its autocorrelation."""
        if not (self._is_timed and self._fitted.envelope.is_hybrid):
            return draws
        walkers = self._statistics.arrays["rdim_walker"][:, : self._length]
        rows = np.arange(self._count)[:, None], np.argsort(walkers, axis=1, kind="stable")
        return {name: values[rows] for name, values in draws.items()}
