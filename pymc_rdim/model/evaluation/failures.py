"""Exceptions in a batch: finding the row that raised, and saying what it holds."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from pymc.logprob.utils import ParameterValueError
from pytensor.graph.utils import MethodNotDefined

from pymc_rdim.backend.graph import calls_user_code
from pymc_rdim.backend.literal import Compiled
from pymc_rdim.backend.program import Program
from pymc_rdim.calls.tasks import CallFailed
from pymc_rdim.calls.workers import WorkersFailed
from pymc_rdim.errors import BudgetError, LikelihoodError, ModelError
from pymc_rdim.exact.target.space import describe
from pymc_rdim.model.evaluation.door import RuledOut
from pymc_rdim.numerics import Array

if TYPE_CHECKING:
    from pymc_rdim.model.target import Target

# From rows of values, and the values that all rows share, to rows of results.
Evaluable = Callable[[Sequence[Array], Sequence[Array]], list[Array]]
Errors = tuple[type[Exception], ...]

INVALID = np.linalg.LinAlgError, ParameterValueError  # The model has no density at such a row.
UNIMPLEMENTED = NotImplementedError, MethodNotDefined  # An Op may have code only for a compiler.


class GraphFailed(LikelihoodError):
    """An exception, at one row of ``values``, that may be the back end's and not the model's."""

    values: list[Array]


def isolating_failures(
    target: "Target",
    program: Evaluable,
    values: list[Array],
    shape: tuple[int, ...],
    tolerated: Errors,
) -> Array:
    """Run a program, and halve the rows that raise until one is left. See `Target.evaluate`."""
    count = len(values[0])
    if not count:
        return np.empty((0, *shape))
    # PyMC's function takes the rows in turn anyway, and would repeat its calls after a failure.
    if count == 1 or not isinstance(program, Compiled):
        try:
            return _joined(program(values, target.context), count, shape)
        except RuledOut:
            return np.full((count, *shape), np.nan)
        except (BudgetError, LikelihoodError):
            raise
        except WorkersFailed as failure:
            raise failure.__cause__ from None  # type: ignore[misc]
        except CallFailed as failure:
            _raise_if_located(target, failure, values)
            if isinstance(program, Program):  # The failed call is made again; a `Door` would know.
                target.spend(1)
        except Exception as error:
            if count == 1 and isinstance(error, (*INVALID, *tolerated)):
                return np.full((1, *shape), np.nan)
            if count == 1:
                raise _graph_failed(target, error, values) from error
    halves = [v[: count // 2] for v in values], [v[count // 2 :] for v in values]
    return np.concatenate(
        [isolating_failures(target, program, h, shape, tolerated) for h in halves]
    )


def _joined(outputs: list[Array], count: int, shape: tuple[int, ...]) -> Array:
    flat = [output.reshape(count, -1) for output in outputs]
    return (flat[0] if len(flat) == 1 else np.concatenate(flat, axis=1)).reshape(count, *shape)


def _raise_if_located(target: "Target", failure: CallFailed, values: list[Array]) -> None:
    """Raise for the user's code, if the call that failed shows which row it was made for."""
    error, count = failure.error, len(values[0])
    if isinstance(error, ModelError):
        raise error from None
    if count in (1, failure.batch_size):
        row = failure.rows[0] if count > 1 else 0
        values = [value[row : row + 1] for value in values]
        if isinstance(error, UNIMPLEMENTED):
            raise _graph_failed(target, error, values) from error
        raise LikelihoodError(describe_failure(target, error, values)) from error


def _graph_failed(target: "Target", error: BaseException, values: list[Array]) -> GraphFailed:
    failure = GraphFailed(describe_failure(target, error, values))
    failure.values = values
    return failure


def describe_failure(target: "Target", error: BaseException, values: list[Array]) -> str:
    """Return the message for an exception at one row of values, which names those values."""
    point = dict(zip(target.space.names, (value[0] for value in values), strict=False))
    point |= {v.name: value for v, value in zip(target.others, target.context, strict=True)}
    rvs = [target.model.values_to_rvs[v] for v in target.variables if target.transform(v)]
    with suppress(Exception):  # The transforms may be what raised.
        graphs = target.prepare(target.model.replace_rvs_by_values(rvs))
        if rvs and not calls_user_code(graphs):
            natural = target.program(graphs)(values[: len(target.variables)], target.context)
            point = {rv.name: value[0] for rv, value in zip(rvs, natural, strict=True)} | point
    return (
        f"The model raised {type(error).__name__}: {error}\nat {describe(point)}.\n"
        "If the model is undefined there, return NaN or narrow the prior."
    )
