"""The private names of PyMC's steps and traces, and what differs between its versions."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import pymc as pm
from pymc.backends.base import MultiTrace
from pymc.backends.ndarray import NDArray
from pymc.step_methods.compound import BlockedStep, StepMethodState
from pymc.util import get_random_generator
from rich.progress import TextColumn
from rich.table import Column

from pymc_rdim.numerics import Rng

Stats = dict[str, Any]

RECENT_DRAWS = 500  # The progress bar averages over about this many.


class SampleCall(NamedTuple):
    """What a call of ``pm.sample`` was given and does not pass on to a step."""

    model: pm.Model | None = None
    seeds: Sequence[int] = (0,)
    initvals: Any = None


def calling_sample() -> SampleCall | None:
    """Describe the ``pm.sample`` that is calling. ``seeds`` is a new list for each call."""
    frame, code = inspect.currentframe(), inspect.unwrap(pm.sample).__code__
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    if frame is None:
        return None
    known = frame.f_locals
    return SampleCall(pm.modelcontext(known["model"]), known["random_seed_list"], known["initvals"])


class VersionedStep(BlockedStep):
    """Turns each version's per-chain hook into `begin_chain`, and fills the progress bar."""

    _state_class = StepMethodState
    # Statistics to average in the progress bar, each with its title and format.
    _COLUMNS: ClassVar[dict[str, tuple[str, str]]] = {}

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Leave only the splitting of variables to PyMC, which insists on a model at once."""
        if kwargs.get("blocked") in (None, True):
            return object.__new__(cls)
        if kwargs.get("rng") is None:
            # PyMC would give each part an unseeded generator, and its fit would not repeat.
            kwargs["rng"] = 0
        return super().__new__(cls, *args, **kwargs)

    def __getnewargs_ex__(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (), {}

    def __getstate__(self) -> dict[str, Any]:
        # PyMC keeps the constructor's arguments, among which an executor cannot be pickled.
        return self.__dict__ | {"_BlockedStep__newargs": None}

    def begin_chain(self, rng: Rng, draws: int | None) -> None:
        """Forget the last chain. ``draws`` is the number that will be kept, where PyMC tells."""
        raise NotImplementedError

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        """Start a chain, from PyMC 6.3."""
        self.begin_chain(get_random_generator(rng, copy=False), draws)

    def set_rng(self, rng: Any) -> None:
        """Start a chain, up to PyMC 6.2."""
        self.begin_chain(get_random_generator(rng, copy=False), None)

    def _progressbar_config(self, n_chains: int = 1) -> tuple[list[Any], dict[str, list[float]]]:
        columns = [
            TextColumn(
                f"{{task.fields[{name}]:{style}}}", table_column=Column(title, width=len(title))
            )
            for name, (title, style) in self._COLUMNS.items()
        ]
        return columns, {name: [0.0] * n_chains for name in self._COLUMNS}

    def _make_progressbar_update_functions(self) -> tuple[Callable[[Stats], Stats]]:
        # PyMC does not say which chain a draw is from, so the averages are over recent draws of
        # all.
        averages, state = dict.fromkeys(self._COLUMNS, 0.0), {"count": 0, "failing": False}

        def update(stats: Stats) -> Stats:
            state["count"] += 1
            state["failing"] |= stats["warning"] is not None
            for name, average in averages.items():
                memory = min(state["count"], RECENT_DRAWS)
                averages[name] += (float(stats[name]) - average) / memory
            return {**averages, "failing": state["failing"]}

        return (update,)


def filled_trace(
    model: Any, variables: list[Any], values: dict[str, Any], stats: Any, seconds: float
) -> MultiTrace:
    """Put arrays of shape (chain, draw, ...) in PyMC's own trace, for its converter to read."""
    traces = []
    for chain in range(len(stats["lp"])):
        trace = NDArray(
            model=model,
            vars=variables,
            fn=list,  # Never called; without one, PyMC would compile its own.
            var_shapes={name: value.shape[2:] for name, value in values.items()},
            var_dtypes={name: value.dtype for name, value in values.items()},
        )
        trace.setup(0, chain, [{name: value.dtype for name, value in stats.items()}])
        trace.samples = {name: value[chain] for name, value in values.items()}
        trace._stats = [{name: value[chain] for name, value in stats.items()}]
        trace.draws = trace.draw_idx = stats["lp"].shape[1]
        traces.append(trace)
    result = MultiTrace(traces)
    report = result.report
    report._n_tune, report._n_draws, report._t_sampling = 0, len(result), seconds
    return result
