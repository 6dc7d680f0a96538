"""What the steps share: PyMC's life cycle, points and statistics."""

import multiprocessing
import os
import uuid
from array import array
from collections.abc import Mapping
from copy import deepcopy
from functools import cached_property
from operator import itemgetter
from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pymc.stats.convergence import SamplerWarning, WarningType
from pymc.step_methods.compound import Competence, StepMethodState

from pymc_rdim.errors import ModelError
from pymc_rdim.model.target import Target
from pymc_rdim.model.variables import value_variables
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.results.statistics import CROSSCHECK_FAILED
from pymc_rdim.runs.options import MOST_SEEDS
from pymc_rdim.steps.compat import SampleCall, Stats, VersionedStep, calling_sample

Point = dict[str, Array]

FIRST_REVIEW = 100  # Where PyMC does not say how many draws it wants, they are judged from here on.


class _Notice(SamplerWarning):
    """Problems that are logged once for each key, however many chains send them.

    Chains cannot hear each other, but PyMC reads all their warnings in the parent, to log them.
    """

    _logged: ClassVar[set[Any]] = set()

    def __init__(self, parts: dict[Any, str]) -> None:
        self.kind, self._parts = WarningType.CONVERGENCE, parts

    @cached_property
    def _news(self) -> list[str]:
        news = [text for key, text in self._parts.items() if key not in self._logged]
        self._logged.update(self._parts)
        return news

    @property
    def level(self) -> str:
        return "warn" if self._news else "debug"

    @property
    def message(self) -> str:
        return "\n".join(self._news) or "Another chain has the same problem."


def scalar_statistics(dtypes: Mapping[str, type]) -> dict[str, Any]:
    """Declare statistics as PyMC wants them, with the one that carries warnings to its log."""
    return {name: (dtype, []) for name, dtype in dtypes.items()} | {
        CROSSCHECK_FAILED: (bool, []),
        "warning": (SamplerWarning, None),
    }


class Step(VersionedStep):
    """A step on a `Target`, rebuilt when the data or user's code changes, reset for each chain.

    Subclasses implement `_build`, `_describe`, `_start`, `_advance` and `_problems`.
    """

    _WATCHED: tuple[str, ...]
    _target: Target

    def _configure(
        self,
        variables: Any,
        model: pm.Model | None,
        rng: Any,
        initial_point: Any,
        compile_kwargs: Any,
    ) -> None:
        self._chosen, self._bound, self._call = variables, None, SampleCall()
        self._initial_point, self._compile_kwargs = initial_point, compile_kwargs
        self.rng = np.random.default_rng(deepcopy(rng))
        # With no seed the fit is still repeatable, so that pm.sample's seed alone fixes the draws.
        self._fit_seed = 0 if rng is None else int(self.rng.integers(MOST_SEEDS))
        model = pm.Model.get_context(error_if_none=False) if model is None else model
        self._follows_context = model is None
        if model is not None:
            self._bind(model)

    @property
    def model(self) -> pm.Model:
        """The model that the step samples."""
        self._require_model()
        return self._bound

    @property
    def vars(self) -> list[Any]:
        """The value variables that the step samples."""
        # pm.sample asks for these first, and in the parent process, so workers inherit one fit.
        call = calling_sample()
        model = call.model if call else pm.Model.get_context(error_if_none=False)
        if self._follows_context and model is not None and model is not self._bound:
            self._bind(model)
        self._require_model()
        is_new_call = False
        if call is not None and call.seeds is not self._call.seeds:
            self._call, self._in_sample, is_new_call = call, False, True
        if self._target.is_stale() or (is_new_call and self._code_has_changed()):
            self._build()
            self._describe()
            self._started = False
        if is_new_call:
            self._prepare()
        return self._variables

    def _prepare(self) -> None:
        """Do whatever depends on the seed or the initvals of a call, before any chain starts."""

    def _code_has_changed(self) -> bool:
        """Forget the results of the user's code, and try it again."""
        with np.errstate(all="ignore"):
            return not self._target.evaluator.start_afresh()

    def _require_model(self) -> None:
        if self._bound is None:
            raise ModelError(
                f"This {type(self).__name__} has no model yet. Give it model=, make it inside "
                "`with model:`, or pass it to pm.sample first."
            )

    def _bind(self, model: pm.Model) -> None:
        self._variables = value_variables(model, self._chosen)
        self._names = [variable.name for variable in self._variables]
        self._identity, self._run, self.tune = uuid.uuid4().hex, "", True
        self._process = os.getpid()
        self._warning: SamplerWarning | None
        self._held: bytes
        self._until_review: int
        self._remaining: int | None = None
        self._in_sample = self._started = False
        self._bound = model
        try:
            self._build()
        except BaseException:
            self._bound = None
            raise
        self._said = self._target.fault
        self._describe()

    def _new_target(self, executor: Any = None) -> Target:
        # A forked worker that builds again has only a dead copy of the executor.
        executor = executor if os.getpid() == self._process else None
        point, options = self._initial_point, self._compile_kwargs
        return Target(self.model, self._variables, point, options, executor)

    def _declare(self, statistics: Mapping[str, type]) -> None:
        self.stats_dtypes_shapes = scalar_statistics(statistics)
        self.stats_dtypes = [{name: kind for name, (kind, _) in self.stats_dtypes_shapes.items()}]

    def _build(self) -> None:
        """Make everything that depends on the data."""
        raise NotImplementedError

    def _describe(self) -> None:
        """Tell PyMC of the statistics and the tuning that this model needs."""
        raise NotImplementedError

    def _start(self, point: Point) -> None:
        """Make everything that belongs to one chain."""
        raise NotImplementedError

    def _advance(self, point: Point, moved: bool) -> tuple[Point | None, Stats]:
        """Return the step's new values, or None to stay; ``moved`` says another step moved them."""
        raise NotImplementedError

    def begin_chain(self, rng: Rng, draws: int | None) -> None:
        """Forget the last chain."""
        self.rng, self._remaining = rng, draws
        # The chains of one call to pm.sample share their generators' entropy.
        self._run = str(getattr(rng.bit_generator.seed_seq, "entropy", None))
        self.tune, self._in_sample, self._started = True, True, False

    @property
    def sampling_state(self) -> StepMethodState:
        """The generator's state. Setting it starts the chain afresh."""
        return super().sampling_state

    @sampling_state.setter
    def sampling_state(self, state: StepMethodState) -> None:
        VersionedStep.sampling_state.fset(self, state)
        self._started = False

    def __getstate__(self) -> dict[str, Any]:
        # A copy starts its own chain, so it needs no buffers.
        return super().__getstate__() | {"_started": False, "_chain": None, "_queue": None}

    def step(self, point: Point) -> tuple[Point, list[Stats]]:
        """Make one transition from a PyMC point."""
        if self._bound is None:
            self.vars  # noqa: B018
        if self._target.is_stale(thorough=not self._started):
            self._build()
            self._started = False
        if not self._started:
            self._start_chain(point)
        # Bytes, because a worker's point is shared memory that is overwritten.
        held = self._bytes(point)
        values, stats = self._advance(point, held != self._held)
        # A worker's log reaches nobody, so the parent must be told.
        if (
            self._target.fault not in (None, self._said)
            and multiprocessing.current_process().daemon
        ):
            self._warn({"density": str(self._target.fault)})
        if values is None:
            self._held = held
        else:
            point = point | values
            self._held = self._bytes(values)
        if not self.tune:
            self._history.extend(self._watched(stats))
            self._until_review -= 1
            if self._remaining:
                self._remaining -= 1
            if not self._until_review:
                self._review()
        stats[CROSSCHECK_FAILED] = self._target.crosscheck.has_failed
        stats["warning"], self._warning = self._warning, None
        return point, [stats]

    def _start_chain(self, point: Point) -> None:
        self._require_shapes(point)
        self._held, self._warning, self._warned = b"", None, set[str]()
        self._history, self._watched = array("d"), itemgetter(*self._WATCHED)
        self._until_review = self._remaining or FIRST_REVIEW
        self._start(point)
        self._started = True

    def _review(self) -> None:
        """Look for problems at the last draw, or every so often if PyMC does not tell it."""
        columns = np.array(self._history).reshape(-1, len(self._WATCHED)).T
        self._until_review = max(FIRST_REVIEW, 10 ** int(np.log10(columns.shape[1])))
        try:
            found = self._problems(dict(zip(self._WATCHED, columns[:, None], strict=True)))
        except Exception as error:  # Raised here, it would cost every chain its draws.
            found = {"review": f"The run could not be checked for problems, because of {error!r}."}
        self._warn(found)

    def _problems(self, stats: dict[str, Array]) -> dict[str, str]:
        """Return what the ``_WATCHED`` statistics of this chain's kept draws show, by kind."""
        raise NotImplementedError

    def _bytes(self, point: Point) -> bytes:
        return b"".join([np.asarray(point[name]).tobytes() for name in self._names])

    def _require_shapes(self, point: Point) -> None:
        for name, shape in zip(self._names, self._target.space.shapes, strict=True):
            if np.shape(point[name]) != shape:
                raise ValueError(
                    f"The starting value of {name!r} has shape {np.shape(point[name])}. "
                    f"Give it shape {shape}."
                )

    def _warn(self, problems: Mapping[str, str]) -> None:
        """Send the problems that this chain has not yet sent along with the next draw."""
        new = {kind: text for kind, text in problems.items() if kind not in self._warned}
        if new:
            self._warned.update(new)
            key = self._identity, self._run
            self._warning = _Notice({(*key, kind): text for kind, text in new.items()})

    @staticmethod
    def competence(var: Any, has_grad: bool = False) -> Competence:
        """Accept every kind of variable, without being chosen automatically."""
        return Competence.COMPATIBLE
