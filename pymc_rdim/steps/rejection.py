"""The rejection-driven independence step."""

import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pymc as pm

from pymc_rdim.backend.graph import calls_user_code
from pymc_rdim.exact.chain import Draws
from pymc_rdim.fit.block.adapting import AdaptingBlock
from pymc_rdim.fit.envelope import Envelope
from pymc_rdim.model.noise import refuse_step
from pymc_rdim.numerics import Array
from pymc_rdim.results import statistics
from pymc_rdim.results.problems import fit_problems, rejection_problems
from pymc_rdim.runs.carried_runs import remember
from pymc_rdim.runs.fitted import Fitted, check_fitted, fit_unchecked, fitting_within, numerics
from pymc_rdim.runs.hints import hints_from, usable_hints
from pymc_rdim.runs.options import checked_options, checked_seconds
from pymc_rdim.runs.run_statistics import mass_of_prior, run_statistics
from pymc_rdim.steps.base import Point, Stats, Step, scalar_statistics

_log = logging.getLogger("pymc.rdim")

BLOCK_TUNE = 600
IDLE_SECONDS = 5e-6  # Tuning draws that cost more than this are skipped, once they are not needed.
# Within pm.sample, draws are made ahead in batches of about this long.
AHEAD_SECONDS, LEAST_AHEAD, MOST_AHEAD, WORKERS_AHEAD = 0.05, 16, 2048, 512
CAUTIOUS_AHEAD = 8  # Where something else may move the state, a batch grows only to this.


class RejectionIndependenceMH(Step):
    """Tierney's rejection-driven independence Metropolis chain.

    Rejection sampling under a fixed envelope c·h, which need not dominate the posterior, makes a
    proposal, and a Metropolis test corrects it. With no arguments, h and c are fitted here.

    Parameters
    ----------
    vars : variable or list of variables, optional
        What the step samples. All free variables by default.
    envelope : Envelope, path, distribution or dict, optional
        The density h. It may be the result of `fit_envelope`, or the file that it was saved to,
        which is only a head start if the model runs your own code or has changed. Or it is a PyMC
        ``.dist()`` or frozen SciPy distribution, for one variable in its own space; or a dict of
        those by name, where ``"sigma"`` means the variable's own space and ``"sigma_log__"`` the
        transformed one.
    log_c : float, optional
        The log of c, on the scale of the model's joint density.
    initvals : dict, list of dicts, DataTree or InferenceData, optional
        Hints of where mass lies, for every chain: values by name, or any sampler's draws.
    executor : concurrent.futures.Executor, optional
        Evaluates the likelihood. Use it with ``pm.sample(cores=1)``.
    effort : float, default 1
        Scales the search for modes. Raise it to be surer that none is missed.
    max_seconds : float, optional
        The fit and its check end by then with the best sound envelope, or raise `BudgetError`.
        To limit the draws too, use `pymc_rdim.sample`.
    progressbar : bool, default True
        Whether a fit that takes more than two seconds shows its progress.
    model : pymc.Model, optional
        With none here or in context, the step fits the model in whose context it is sampled.
    rng : int or Generator, optional
        Seeds the fit, which is repeatable without it. ``pm.sample``'s seed drives the chains.
    initial_point : dict, optional
        Values of the value variables, where the search starts.
    compile_kwargs : dict, optional
        With a ``"mode"``, such as ``"JAX"`` or ``"NUMBA"``, PyTensor compiles the batched graph.
    blocked : bool, default True
        If false, each variable gets a step of its own.

    Examples
    --------
    >>> with model:
    ...     idata = pm.sample(step=RejectionIndependenceMH())
    """

    name = "rejection_independence_mh"
    stats_dtypes_shapes = scalar_statistics(statistics.REJECTION)
    _COLUMNS: ClassVar = {
        "rdim_n_trials": ("Trials", ".1f"),
        "rdim_accepted": ("Accept", ".0%"),
    }

    _WATCHED = (
        "rdim_accepted",
        "rdim_candidate_log_weight",
        "rdim_n_trials",
        "rdim_n_nan",
        "rdim_walk_acceptance",
        "rdim_diverging",
    )

    def __init__(
        self,
        vars: Any = None,
        *,
        envelope: Any = None,
        log_c: float | None = None,
        initvals: Any = None,
        executor: Executor | None = None,
        effort: float = 1.0,
        max_seconds: float | None = None,
        progressbar: bool = True,
        model: pm.Model | None = None,
        rng: Any = None,
        initial_point: Point | None = None,
        compile_kwargs: dict[str, Any] | None = None,
        blocked: bool = True,
    ) -> None:
        self._options, self._initvals = checked_options(envelope, log_c, effort), initvals
        self._given = self._options.envelope
        self._executor, self._progressbar = executor, progressbar
        self._max_seconds = checked_seconds(max_seconds)
        self._wants_executor = executor is not None
        self._configure(vars, model, rng, initial_point, compile_kwargs)

    def _describe(self) -> None:
        known = statistics.REJECTION | dict.fromkeys(
            self._constants.keys() - statistics.REJECTION, bool
        )
        known |= {"rdim_noise": float} if self._target.noisy else {}
        self._declare(known | ({"lp": float} if self._target.is_whole else {}))
        self.default_tune_steps = BLOCK_TUNE if self._adapts else self._burn_in

    @property
    def envelope(self) -> Envelope:
        """The envelope; for a block, the one at the other variables' initial values."""
        self._require_model()
        if not self._is_checked:
            self._check()
        return self._fitted.envelope

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_executor": None}

    def _build(self) -> None:
        deadline = time.monotonic() + self._max_seconds
        target = self._target = self._new_target(self._executor)
        points, draws = hints_from(target, self._initvals)
        self._options = replace(self._options, hints=points, draws=draws)
        rng = np.random.default_rng(self._fit_seed)
        with fitting_within(self._max_seconds, deadline - time.monotonic()):
            self._unchecked = fit_unchecked(target, rng, self._options, self._shows_progress)
        # The check needs the time more, as the prior's constant serves only the evidence.
        spare = (deadline - time.monotonic()) / 2
        self._mass = mass_of_prior(self._unchecked, spare, self._shows_progress)
        self._check_seconds = deadline - time.monotonic()
        self._adapts = bool(target.others) and self._given is None
        self._feeds_trace = not target.others and calls_user_code(self.model.deterministics)
        self._announced: dict[str, str] = {}
        self._is_checked = False
        self._adopt(self._unchecked)

    @property
    def _shows_progress(self) -> bool:
        """Whether to show progress, which would garble PyMC's own once chains have begun."""
        return self._progressbar and not self._in_sample

    def _adopt(self, fitted: Fitted) -> None:
        self._fitted, envelope, posterior = fitted, fitted.envelope, fitted.posterior
        self._constants = run_statistics(fitted, self._mass, self._options)
        self._burn_in = envelope.burn_in
        seconds = posterior.cost + envelope.inner_loop(posterior).proposal.cost
        seconds *= envelope.report.trials_per_draw
        self._is_idle = envelope.is_hybrid or seconds > IDLE_SECONDS
        if not self._in_sample and not self._target.others:
            problems = fit_problems(self._constants)
            for kind, message in problems.items():
                if kind not in self._announced:
                    _log.warning(message)
            self._announced = problems

    def _prepare(self) -> None:
        """Check the fit with each call's own seed, so that another seed is a second opinion."""
        self._check()
        self._describe()

    def _check(self) -> None:
        rng = np.random.default_rng([self._fit_seed, self._call.seeds[0]])
        hints = [*self._options.hints, *usable_hints(self._target, self._call.initvals)]
        options = replace(self._options, hints=hints)
        with fitting_within(self._max_seconds, self._check_seconds):
            self._adopt(check_fitted(self._unchecked, rng, options, self._shows_progress))
        self._is_checked = True
        remember(self._fitted, options.effort, self._progressbar)

    def _start(self, point: Point) -> None:
        target, self._count = self._target, 0
        if not self._is_checked:
            self._check()
        self._warned.update(self._announced)
        self._queue: Iterator[tuple[Point, Stats]] = iter(())
        self._last: Stats = {}
        self._ahead = 1
        workers = target.evaluator.workers
        if self._wants_executor and not (workers and workers.is_usable()):
            self._warn(
                {
                    "executor": (
                        "PyMC's worker processes cannot use the executor, so each evaluates the "
                        "model itself. The draws are the same. Pass cores=1 to pm.sample, or use "
                        "pymc_rdim.sample."
                    )
                }
            )
        self._chain: Any
        with numerics(target):
            if target.others:
                self._start_block()
                return
            fitted = self._fitted
            self._chain = fitted.chain(self.rng)
            self._chain.restart(target.space.flatten(point))
        self._held = self._bytes(point)
        if self._in_sample:
            affordable = fitted.posterior.affordable(AHEAD_SECONDS, LEAST_AHEAD, MOST_AHEAD)
            self._ahead = WORKERS_AHEAD if workers else affordable
            if self._given is None or fitted.envelope.is_hybrid:
                self._chain.forget_start(unless_dominated=not self.tune)

    def _start_block(self) -> None:
        target, posterior = self._target, self._fitted.posterior

        def set_others(values: Sequence[Array]) -> None:
            target.context = list(values)

        set_others([target.point[variable.name] for variable in target.others])
        self._chain = AdaptingBlock(
            posterior, self.envelope, set_others, self.rng, self._adapts, self._options.log_c
        )

    def _advance(self, point: Point, moved: bool) -> tuple[Point | None, Stats]:
        self._count += 1
        if self._target.others:
            values, stats = self._update_block(point)
        elif (
            self.tune
            and self._in_sample
            and self._count > self._burn_in
            and not moved
            and self._is_idle
        ):
            # PyMC 5 and Bambi tune for 1,000 draws whatever the step needs; they should be free.
            return None, self._last | {"rdim_accepted": False, "rdim_n_trials": 0, "rdim_n_nan": 0}
        else:
            values, stats = self._next_draw(point, moved)
        self._last = stats
        return values, stats

    def _update_block(self, point: Point) -> tuple[Point, Stats]:
        space = self._target.space
        others = [np.array(point[v.name], dtype=v.dtype) for v in self._target.others]
        with np.errstate(all="ignore"):
            if not self.tune:
                self._chain.freeze()
            x, stats = self._chain.update(space.flatten(point), others)
        values = {
            name: value[0, ...]
            for name, value in zip(space.names, space.split(x[None]), strict=True)
        }
        return values, self._constants | stats

    def _next_draw(self, point: Point, moved: bool) -> tuple[Point, Stats]:
        if moved:
            if self._in_sample:
                refuse_step(self._target.noisy, "another step on the same variables")
            # Draws made ahead followed from another state, and more would be wasted likewise.
            self._queue, self._ahead = iter(()), 1
            with np.errstate(all="ignore"):
                self._chain.restart(self._target.space.flatten(point))
        draw = next(self._queue, None)
        if draw is None:
            count = self._burn_in if self.tune and self._is_idle else self._remaining or self._ahead
            with numerics(self._target) if self._ahead > 1 else np.errstate(all="ignore"):
                later = max(0, (self._remaining or 0) - self._ahead)
                self._queue = self._unpack(self._chain.run(min(count, self._ahead), later))
            if not moved and self._ahead < CAUTIOUS_AHEAD:
                self._ahead += 1
            draw = next(self._queue)
        return draw

    def _unpack(self, draws: Draws) -> Iterator[tuple[Point, Stats]]:
        x = draws.pop("x")
        if not self._target.is_whole:
            del draws["lp"]
        values = list(zip(self._names, self._target.space.split(x), strict=True))
        rows = zip(*(column.tolist() for column in draws.values()), strict=True)
        for i, row in enumerate(rows):
            if self._feeds_trace:
                self._target.offer_to_trace(x[i])
            stats = self._constants.copy()
            stats.update(zip(draws, row, strict=True))
            yield {name: value[i, ...] for name, value in values}, stats

    def _problems(self, stats: statistics.Statistics) -> dict[str, str]:
        return rejection_problems(self._constants | stats)
