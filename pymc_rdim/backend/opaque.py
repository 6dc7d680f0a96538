"""Ops that run the user's code, and the calls that a batch makes to them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.tensor.blockwise import Blockwise

from pymc_rdim.backend.arrays.blockwise import core_node
from pymc_rdim.backend.arrays.operations import performer
from pymc_rdim.calls.evaluator import Evaluator
from pymc_rdim.calls.tasks import CallFailed, Row
from pymc_rdim.errors import ModelError
from pymc_rdim.numerics import Array

LEAST_KEY = 2**61  # A smaller seed is from one of PyMC's own graphs, which hold no run's key.
ROUNDING = 1e-14  # Back ends compute the same arguments to this relative accuracy.


class BlackBox(Op):
    """The Op behind `black_box`. If it is ``noisy``, its last input seeds the call's generator."""

    def __init__(
        self,
        fn: Callable[..., Any],
        result_type: Any,
        vectorized: bool = False,
        noisy: bool = False,
    ) -> None:
        self.fn, self.result_type, self.vectorized, self.noisy = fn, result_type, vectorized, noisy
        self.offer([])

    def __str__(self) -> str:
        return f"black_box({getattr(self.fn, '__name__', 'fn')})"

    def make_node(self, *inputs: Variable) -> Apply:
        """Build the node."""
        return Apply(self, [pt.as_tensor(v) for v in inputs], [self.result_type()])

    def perform(self, node: Apply, inputs: Sequence[Array], outputs: list[list[Any]]) -> None:
        """Call the function for one point, unless its result was offered."""
        # The arguments may differ by another back end's rounding.
        own = self._arguments(inputs)
        is_seeded = self.noisy and inputs[-1] >= LEAST_KEY
        for arguments, result in [] if is_seeded else self._offered.get(_rounded(own), []):
            pairs = zip(own, arguments, strict=True)
            if all(np.shape(a) == b.shape and np.allclose(a, b, ROUNDING, 0) for a, b in pairs):
                outputs[0][0] = result.copy()
                return
        outputs[0][0] = self.evaluate([inputs])[0]

    def offer(self, calls: Iterable[tuple[Row, Array]]) -> None:
        """Keep these arguments and results, and no others, to spare PyTensor the same calls."""
        self._offered: dict[bytes, list[tuple[Row, Array]]] = {}
        for row, result in calls:
            arguments = self._arguments(row)
            self._offered.setdefault(_rounded(arguments), []).append((arguments, result))

    def _arguments(self, row: Row) -> Row:
        return row[:-1] if self.noisy else row

    def evaluate(self, rows: Sequence[Sequence[Array]]) -> list[Array]:
        """Call the function for each row of arguments, which it is free to modify."""
        dtype = "float64" if self.result_type is None else self.result_type.dtype
        rngs = [np.random.default_rng(int(row[-1])) if self.noisy else None for row in rows]
        rows = [self._arguments(row) for row in rows]

        def call(arguments: Iterable[Any], rng: Any) -> Any:
            return self.fn(*arguments, rng=rng) if self.noisy else self.fn(*arguments)

        if self.vectorized:
            batch = call((np.stack(column) for column in zip(*rows, strict=True)), rngs)
            if np.ndim(batch) == 0 or len(batch) != len(rows):
                raise ModelError(
                    f"{self} got {len(rows)} points and returned shape {np.shape(batch)}. With "
                    "vectorized=True, return one result for each entry of the leading axis."
                )
            return [self._checked(result, dtype) for result in _unmasked(batch, dtype, self)]
        return [
            self._checked(call((np.array(v)[()] for v in row), rng), dtype)
            for row, rng in zip(rows, rngs, strict=True)
        ]

    def _checked(self, result: Any, dtype: str) -> Array:
        if result is None:
            raise ModelError(f"{self} returned None. Return a number or an array.")
        result = _unmasked(result, dtype, self)
        expected = None if self.result_type is None else self.result_type.shape
        if expected is None or None in expected or result.shape == expected:
            return result
        if result.ndim == 0 and np.isnan(result):
            return np.full(expected, np.nan)
        raise ModelError(
            f"{self} returned shape {result.shape} after {expected}. Return one shape always, "
            "with NaN where the computation fails."
        )


def _rounded(arguments: Row) -> bytes:
    """Return a key that arguments share if they differ by rounding, but for a tiny chance."""
    mantissas = (np.frexp(np.ravel(v)[:16].real.astype(float))[0] for v in arguments)
    return b"".join(v.astype("float32").tobytes() for v in mantissas)


def _unmasked(result: Any, dtype: str, op: Op) -> Array:
    """Copy a result to an array of this dtype, with NaN where it is masked."""
    if not isinstance(result, float) and type(result) is not np.ndarray:
        result = np.ma.asarray(result)
    if np.iscomplexobj(result) and np.dtype(dtype).kind != "c":
        raise ModelError(
            f"{op} returned complex numbers. Return real ones: take .real or abs() if that is what "
            "you mean, and give NaN where the result is undefined."
        )
    if np.ma.is_masked(result):
        result = np.ma.filled(result.astype(dtype), np.nan)
    return np.array(result, dtype=dtype)


class _Task:
    """Calls one opaque Op for rows of arguments. It holds the data, and goes to a worker once."""

    def __init__(self, node: Apply, constants: dict[int, Array]) -> None:
        self._node, self._constants = node, constants
        self.is_stateful = not isinstance(node.op, BlackBox | FromFunctionOp)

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
        dtypes = [v.dtype for v in self._node.outputs]
        return [
            [_unmasked(*pair, op) for pair in zip(perform(*row), dtypes, strict=True)]
            for row in arguments
        ]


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
        op = function = core.op
        if isinstance(op, BlackBox):
            # One function may have an Op for each subject.
            function = id(op.fn), op.result_type, op.vectorized, op.noisy
        self._name = evaluator.name_of(function, constants)
        self._dtypes = [v.dtype for v in node.outputs]
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        self._register()

    def _register(self) -> None:
        vectorized = isinstance(self._op, BlackBox) and self._op.vectorized
        self._evaluator.functions.setdefault(self._name, (self._task, vectorized))
        # What was offered may be from before the function changed.
        self._latest: list[tuple[Row, Row]] = []
        self.offer_latest()

    def __call__(self, *values: Array) -> list[Array]:
        """Return the outputs for every row."""
        count = max(map(len, values))
        columns = [np.broadcast_to(values[i], (count, *values[i].shape[1:])) for i in self._varying]
        rows = [[column[i, ...] for column in columns] for i in range(count)]
        try:
            results = self._evaluator.map_calls(self._name, rows)
        except CallFailed as failure:
            failure.batch_size = count
            raise
        self._latest = list(zip(rows, results, strict=True))
        outputs = zip(zip(*results, strict=True), self._dtypes, strict=True)
        return [np.array(column, dtype=dtype) for column, dtype in outputs]

    def offer_latest(self) -> None:
        """Leave the last results with the Op, for PyMC's trace, which is about to ask for them."""
        if isinstance(self._op, BlackBox):
            self._op.offer((self._task.arguments(row), result[0]) for row, result in self._latest)
