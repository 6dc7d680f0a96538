"""Ops that run the user's code, and the calls that a batch makes to them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.tensor.blockwise import Blockwise

from pymc_rdim.backend.blockwise import core_node
from pymc_rdim.backend.operations import performer
from pymc_rdim.calls.evaluator import Evaluator
from pymc_rdim.calls.workers import CallFailed
from pymc_rdim.errors import ModelError
from pymc_rdim.numerics import Array


class BlackBox(Op):
    """The Op behind `black_box`.

    Attributes
    ----------
    known : tuple or None
        Arguments and their result, left here to spare the next call at the same point.
    """

    def __init__(self, fn: Callable[..., Any], result_type: Any, vectorized: bool = False) -> None:
        self.fn, self.result_type, self.vectorized = fn, result_type, vectorized
        self.known: tuple[Sequence[Array], Array] | None = None

    def __str__(self) -> str:
        return f"black_box({getattr(self.fn, '__name__', 'fn')})"

    def make_node(self, *inputs: Variable) -> Apply:
        """Build the node."""
        return Apply(self, [pt.as_tensor(v) for v in inputs], [self.result_type()])

    def perform(self, node: Apply, inputs: Sequence[Array], outputs: list[list[Any]]) -> None:
        """Call the function for one point."""
        recalled = self.recall(inputs)
        outputs[0][0] = self.evaluate([inputs])[0] if recalled is None else recalled.copy()

    def recall(self, arguments: Sequence[Array]) -> Array | None:
        """Return the known result if these are its arguments, up to another back end's rounding."""
        if self.known is None:
            return None
        pairs = zip(arguments, self.known[0], strict=True)
        if all(np.shape(a) == b.shape and np.allclose(a, b, rtol=1e-14, atol=0) for a, b in pairs):
            return self.known[1]
        return None

    def evaluate(self, rows: Sequence[Sequence[Array]]) -> list[Array]:
        """Call the function for each row of arguments, which it is free to modify."""
        dtype = "float64" if self.result_type is None else self.result_type.dtype
        if self.vectorized:
            batch = self.fn(*(np.stack(column) for column in zip(*rows, strict=True)))
            if np.ndim(batch) == 0 or len(batch) != len(rows):
                raise ModelError(
                    f"{self} got {len(rows)} points and returned shape {np.shape(batch)}. With "
                    "vectorized=True, return one result for each entry of the leading axis."
                )
            return [self._checked(result, dtype) for result in np.asarray(batch)]
        return [self._checked(self.fn(*(np.array(v)[()] for v in row)), dtype) for row in rows]

    def _checked(self, result: Any, dtype: str) -> Array:
        if result is None:
            raise ModelError(f"{self} returned None. Return a number or an array.")
        result = np.array(result, dtype=dtype)
        expected = None if self.result_type is None else self.result_type.shape
        if expected is None or None in expected or result.shape == expected:
            return result
        if result.ndim == 0 and np.isnan(result):
            return np.full(expected, np.nan)
        raise ModelError(
            f"{self} returned shape {result.shape} after {expected}. Return one shape always, "
            "with NaN where the computation fails."
        )


class _Task:
    """Calls one opaque Op for rows of arguments. It holds the data, and goes to a worker once."""

    def __init__(self, node: Apply, constants: dict[int, Array]) -> None:
        self._node, self._constants = node, constants

    def arguments(self, row: Sequence[Array]) -> list[Array]:
        varying = iter(row)
        count = len(row) + len(self._constants)
        return [self._constants[i] if i in self._constants else next(varying) for i in range(count)]

    def __call__(self, rows: Sequence[Sequence[Array]]) -> list[list[Array]]:
        op = self._node.op
        if isinstance(op, BlackBox):
            return [[result] for result in op.evaluate([self.arguments(row) for row in rows])]
        perform = performer(self._node)
        # Copies both ways, because the user's code may write to its inputs or reuse its outputs.
        arguments = (self.arguments([np.array(v) for v in row]) for row in rows)
        return [[np.array(result) for result in perform(*row)] for row in arguments]


class Calls:
    """The function for a node that runs the user's code: one call for each distinct row."""

    def __init__(self, node: Apply, evaluator: Evaluator) -> None:
        is_batched = isinstance(node.op, Blockwise)
        batch = node.op.batch_ndim(node) if is_batched else 0
        core = (
            core_node(node) if is_batched else node.op.make_node(*(v.type() for v in node.inputs))
        )
        constants = {}
        for i, variable in enumerate(node.inputs):
            padded = variable.owner is not None and len(variable.owner.inputs) == 1
            source = variable.owner.inputs[0] if padded else variable
            if isinstance(source, Constant) and source.ndim == variable.ndim - batch:
                constants[i] = source.data
        self._varying = [i for i in range(len(node.inputs)) if i not in constants]
        self._task, self._evaluator, self._op = _Task(core, constants), evaluator, core.op
        self._name = evaluator.name_of(core.op, constants)
        self._dtypes = [v.dtype for v in node.outputs]
        self._latest: tuple[Sequence[Array], Array] | None = None

    def __call__(self, *values: Array) -> list[Array]:
        """Return the outputs for every row."""
        count = max(map(len, values))
        columns = [np.broadcast_to(values[i], (count, *values[i].shape[1:])) for i in self._varying]
        rows = [[column[i, ...] for column in columns] for i in range(count)]
        op = self._op
        if isinstance(op, BlackBox) and op.known is not None and count == 1:
            recalled = op.recall(self._task.arguments(rows[0]))
            if recalled is not None and self._evaluator.remember(self._name, rows[0], [recalled]):
                op.known = None
        try:
            results = self._evaluator.map_calls(
                self._name, self._task, rows, getattr(op, "vectorized", False)
            )
        except CallFailed as failure:
            failure.batch_size = count
            raise
        self._latest = rows[-1], results[-1][0]
        outputs = zip(zip(*results, strict=True), self._dtypes, strict=True)
        return [np.array(column, dtype=dtype) for column, dtype in outputs]

    def offer_latest(self) -> None:
        """Leave the last result with the Op, for PyMC's trace, which is about to ask for it."""
        if isinstance(self._op, BlackBox) and self._latest is not None:
            self._op.known = self._task.arguments(self._latest[0]), self._latest[1]
