"""What the steps share: PyMC's life cycle, points, statistics and the progress bar."""

import logging
import uuid
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pymc.stats.convergence import SamplerWarning, WarningType
from pymc.step_methods.compound import Competence, StepMethodState
from rich.progress import TextColumn
from rich.table import Column

from pymc_rdim.numerics import Array, Rng
from pymc_rdim.steps.compat import VersionedStep
from pymc_rdim.target.target import Target, value_variables

Point = dict[str, Array]
Stats = dict[str, Any]


class _Notice(str):
    """A message that is logged once for each ``key``, however many chains send it."""

    key: tuple[Any, ...]


class _Once(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._seen: set[tuple[Any, ...]] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if not isinstance(record.msg, _Notice):
            return True
        is_new = record.msg.key not in self._seen
        self._seen.add(record.msg.key)
        return is_new


# Chains cannot hear each other, but their warnings all pass through this logger in the parent.
logging.getLogger("pymc.stats.convergence").addFilter(_Once())


class Step(VersionedStep):
    """A step on a `Target`, rebuilt when the data changes and reset for every chain.

    Subclasses implement `_build`, `_start` and `_advance`.
    """

    _state_class = StepMethodState
    _COLUMNS: ClassVar[dict[str, tuple[str, str]]] = {}
    _target: Target

    def _configure(
        self,
        variables: Any,
        model: pm.Model | None,
        rng: Any,
        initial_point: Any,
        compile_kwargs: Any,
    ) -> None:
        self.model = pm.modelcontext(model)
        self.vars = value_variables(self.model, variables)
        self._names = [variable.name for variable in self.vars]
        self._initial_point, self._compile_kwargs = initial_point, compile_kwargs
        self.rng = np.random.default_rng(deepcopy(rng))
        # With no seed the fit is still repeatable, so that pm.sample's seed alone fixes the draws.
        self._fit_seed = 0 if rng is None else int(self.rng.integers(2**62))
        self._identity, self._run = uuid.uuid4().hex, None
        self.tune, self._remaining = True, None
        self._in_sample = self._started = False
        self._build()

    def _new_target(self, executor: Any = None) -> Target:
        return Target(self.model, self.vars, self._initial_point, self._compile_kwargs, executor)

    def _declare(self, statistics: Mapping[str, type]) -> None:
        self.stats_dtypes_shapes = {name: (dtype, []) for name, dtype in statistics.items()}
        self.stats_dtypes_shapes["warning"] = (SamplerWarning, None)
        self.stats_dtypes = [{name: kind for name, (kind, _) in self.stats_dtypes_shapes.items()}]

    def _build(self) -> None:
        """Make everything that depends on the data."""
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
        return self.__dict__ | {"_started": False, "_chain": None, "_queue": None}

    def step(self, point: Point) -> tuple[Point, list[Stats]]:
        """Make one transition from a PyMC point."""
        if self._target.is_stale(thorough=not self._started):
            self._build()
            self._started = False
        if not self._started:
            self._require_shapes(point)
            self._held, self._warning, self._warned = b"", None, set[str]()
            self._start(point)
            self._started = True
        # Bytes, because a worker's point is shared memory that is overwritten.
        held = self._bytes(point)
        values, stats = self._advance(point, held != self._held)
        if values is None:
            self._held = held
        else:
            point = point | values
            self._held = self._bytes(values)
        if self._remaining and not self.tune:
            self._remaining -= 1
        stats["warning"], self._warning = self._warning, None
        return point, [stats]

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
        """Send the first problem that this chain has not yet sent along with the next draw."""
        for kind in problems:
            if kind not in self._warned and self._warning is None:
                self._warned.add(kind)
                notice = _Notice(problems[kind])
                notice.key = self._identity, self._run, kind
                self._warning = SamplerWarning(WarningType.CONVERGENCE, notice, "warn")

    @staticmethod
    def competence(var: Any, has_grad: bool = False) -> Competence:
        """Accept every kind of variable, without being chosen automatically."""
        return Competence.COMPATIBLE

    def _progressbar_config(self, n_chains: int = 1) -> tuple[list[Any], dict[str, list[float]]]:
        columns = [
            TextColumn(f"{{task.fields[{name}]:{style}}}", table_column=Column(title, ratio=1))
            for name, (title, style) in self._COLUMNS.items()
        ]
        return columns, {name: [0.0] * n_chains for name in self._COLUMNS}

    def _make_progressbar_update_functions(self) -> tuple[Callable[[Stats], Stats]]:
        # PyMC does not say which chain a draw is from, so the averages are over recent draws of all.
        averages, state = dict.fromkeys(self._COLUMNS, 0.0), {"count": 0, "failing": False}

        def update(stats: Stats) -> Stats:
            state["count"] += 1
            state["failing"] |= stats["warning"] is not None
            for name, average in averages.items():
                averages[name] += (float(stats[name]) - average) / min(state["count"], 500)
            return {**averages, "failing": state["failing"]}

        return (update,)
