"""A vectorised PyTensor graph, linked to NumPy without compiling anything."""

import os
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from pymc_rdim.backend.arrays.blockwise import batched, with_one_batch_axis
from pymc_rdim.backend.arrays.operations import Operation, array_function, operation
from pymc_rdim.backend.arrays.scans import BatchedScan, can_carry_batch
from pymc_rdim.backend.batch_ops import BatchOp, with_batch_ops
from pymc_rdim.backend.gradient import Backward
from pymc_rdim.backend.graph import Simplifier, constant, core_op, is_opaque, prepare
from pymc_rdim.backend.opaque import Calls
from pymc_rdim.calls.evaluator import Evaluator
from pymc_rdim.numerics import Array

NANOSECOND = 1e-9
CACHED_ELEMENTS = 2**17  # An intermediate of this size stays in the processor's cache.
MAX_ELEMENTS = 2**21  # No intermediate grows past this, unless a single row does.
LEAST_ROWS, MOST_ROWS = 16, 4096  # In a block: enough to pay for Python, few enough to share out.
HEAP_ELEMENTS = 2 * MAX_ELEMENTS - 2**16  # Just under the largest array that glibc adapts to.
LEAST_PADDED, PADDING_FACTOR = 8, 4  # JAX compiles again for each shape, so there are few sizes.
# Rough nanoseconds: to start a node, for one turn of a Python loop, and for a step of a scan.
NODE_COST, LOOP_COST, STEP_COST = 3000, 5000, 10
# For one element: of arithmetic or a copy, a division, a special function, a factorised matrix.
SIMPLE_COST, DIVISION_COST, SPECIAL_COST, MATRIX_COST = 0.6, 1.5, 6, 8
# Inner steps that take a nanosecond, in a product and in a factorisation.
PRODUCT_SPEED, FACTORISATION_SPEED = 10, 20
_FACTORISATIONS = "Cholesky", "Solve", "MatrixInverse", "Det", "SLogDet"
_ARITHMETIC = frozenset(
    "Add Sub Mul Neg Abs Sqr Pow Switch Cast Second Maximum Minimum GT GE LT LE EQ NEQ AND OR".split()  # noqa: E501, SIM905
)


class Program:
    """Evaluates graphs for a batch of rows, a block at a time.

    Parameters
    ----------
    inputs : sequence of Variable
        Inputs that gain a leading batch axis.
    outputs : sequence of Variable
        Graphs from ``graph.prepare``.
    evaluator : Evaluator
        Runs the user's code and shares out blocks.
    context : sequence of Variable
        Inputs that are the same for every row.
    compile_kwargs : dict, optional
        If it names a mode, PyTensor compiles the vectorised graph in that mode.

    Attributes
    ----------
    width : int
        Elements of the largest intermediate, for one row. Zero before the first call.
    cost, call_cost : float
        Rough counts of nanoseconds for one row and for one block, from the graph's sizes.
    wide_cost : float
        The part of ``cost`` that is in special functions and linear algebra.
    looped : list of str
        The Ops that run in a Python loop.
    """

    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        evaluator: Evaluator,
        context: Sequence[Variable] = (),
        compile_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.width, self.cost, self.wide_cost, self.call_cost = 0, 0.0, 0.0, 0.0
        self.looped: list[str] = []
        self.calls: list[Calls] = []
        self._evaluator = evaluator
        self._name = evaluator.new_name()
        self._inner: list[Program] = []
        self._n_batched = len(inputs)
        batch = {v: pt.tensor(dtype=v.dtype, shape=(None, *v.type.shape)) for v in inputs}
        restated = with_batch_ops(outputs, self._nested)
        try:
            vectorised = vectorize_graph(restated, batch)
        except (NotImplementedError, TypeError, ValueError):
            batch, vectorised = {v: v for v in inputs}, restated
            self.looped.append("the whole graph")
        self._by_row = vectorised is restated
        self._unbatched = [new.ndim == old.ndim for new, old in zip(vectorised, outputs)]  # noqa: B905
        self._link([*batch.values(), *context], vectorised)
        self._compiled, self._process = None, os.getpid()
        is_plain = not (self.calls or self._by_row) and restated == list(outputs)
        if compile_kwargs and compile_kwargs.get("mode") is not None and is_plain:
            options = {**compile_kwargs, "on_unused_input": "ignore"}
            self._compiled = pytensor.function([*batch.values(), *context], vectorised, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_process": os.getpid()}

    @property
    def nodes(self) -> int:
        """How many it has, with those inside its loops."""
        return len(self._steps) + sum(inner.nodes for inner in self._inner)

    @property
    def _is_compiled(self) -> bool:
        """Whether to use the compiled graph; JAX would deadlock in a forked process."""
        if self._compiled is None or not self.width:
            return False
        return (
            os.getpid() == self._process or "JAX" not in type(self._compiled.maker.linker).__name__
        )

    def _link(self, inputs: list[Variable], outputs: list[Variable]) -> None:
        nodes, known = _with_padding_folded(outputs)
        slots = {v: i for i, v in enumerate(inputs)}
        last_use = {v: node for node in nodes for v in node.inputs}
        for variable in (*(v for node in nodes for v in node.outputs), *last_use, *outputs):
            slots.setdefault(variable, len(slots))
        self._initial = [getattr(known.get(v, v), "data", None) for v in slots]
        self._results = [slots[v] for v in outputs]
        self._steps = [
            (
                node,
                self._operation(node, [known.get(v, v) for v in node.inputs]),
                _fetcher([slots[v] for v in node.inputs]),
                slice(slots[node.outputs[0]], slots[node.outputs[-1]] + 1),
                [slots[v] for v in node.inputs if last_use[v] is node and v not in outputs],
            )
            for node in nodes
        ]

    def _operation(self, node: Apply, inputs: list[Variable]) -> Operation:
        op = core_op(node)
        if isinstance(node.op, Elemwise) and array_function(node.op.scalar_op) is None:
            self.looped.append(str(op))
        if isinstance(op, BatchOp):
            is_batched = isinstance(node.op, Blockwise)
            return with_one_batch_axis(node, op.function) if is_batched else operation(node)
        if is_opaque(op):
            calls = Calls(node, self._evaluator)
            self.calls.append(calls)
            if isinstance(node.op, Blockwise):
                return with_one_batch_axis(node, calls)
            return lambda *values: [v[0] for v in calls(*(np.asarray(v)[None] for v in values))]
        if not isinstance(node.op, Blockwise):
            return operation(node)
        if isinstance(op, Scan) and can_carry_batch(op):
            return with_one_batch_axis(node, BatchedScan(op, lambda args: self._step_of(op, args)))
        return batched(node, inputs, lambda: self.looped.append(str(op)))

    def _step_of(self, scan: Scan, values: list[Array]) -> Operation:
        inputs = [pt.tensor(dtype=v.dtype, shape=v.shape[1:]) for v in values]
        outputs = prepare(scan.inner_outputs, dict(zip(scan.inner_inputs, inputs, strict=True)))
        if scan.info.n_mit_mot:  # Only differentiation makes these.
            outputs = Simplifier(rule=Backward())(outputs)
        return self._nested(inputs, outputs)

    def _nested(self, inputs: list[Variable], outputs: list[Variable]) -> Operation:
        inner = Program(inputs, outputs, self._evaluator)
        inner.looped = self.looped
        self.calls.extend(inner.calls)
        self._inner.append(inner)
        return inner.run

    def run(self, *values: Array) -> list[Array]:
        """Evaluate one block. A result that is the same for all rows has one row."""
        if not self._by_row:
            return self._run(values, len(values[0]))
        batched, context = values[: self._n_batched], values[self._n_batched :]
        rows = (
            self._run([*map(np.asarray, row), *context], 1) for row in zip(*batched, strict=True)
        )
        return [np.concatenate(column) for column in zip(*rows, strict=True)]

    def _run(self, values: Sequence[Array], rows: int) -> list[Array]:
        memory: list[Any] = [*values, *self._initial[len(values) :]]
        measuring = not self.width
        if measuring:  # Again, if an earlier attempt raised.
            self.cost, self.wide_cost, self.call_cost, self._widest = 0.0, 0.0, 0.0, 1
        for node, function, fetch, results, freed in self._steps:
            memory[results] = function(*fetch(memory))
            if measuring:
                self._measure(node, fetch(memory), memory[results.start], rows)
            for slot in freed:
                memory[slot] = None
        if measuring:
            self.width = max([self._widest, *(inner.width for inner in self._inner)])
        return [
            np.asarray(memory[slot])[None] if unbatched else memory[slot]
            for slot, unbatched in zip(self._results, self._unbatched)  # noqa: B905
        ]

    def _measure(self, node: Apply, inputs: Sequence[Any], output: Any, rows: int) -> None:
        size, op = np.size(output) / rows, core_op(node)
        if isinstance(op, DimShuffle):
            return
        self.call_cost += NODE_COST
        self._widest = max(self._widest, int(size))
        if isinstance(op, BatchOp):
            self.cost += size + op.cost + sum(inner.cost for inner in self._inner[-2:])
        elif isinstance(op, Scan) and self._inner:
            steps = float(np.max(inputs[0]))
            self.cost += steps * (self._inner[-1].cost + STEP_COST)
            self.wide_cost += steps * self._inner[-1].wide_cost
            self.call_cost += steps * self._inner[-1].call_cost
        else:
            cost, is_wide = _cost(op, inputs, size, rows)
            self.cost += cost
            self.wide_cost += cost if is_wide else 0.0
        if self._by_row or str(op) in self.looped:
            self.cost += LOOP_COST

    def __call__(self, values: Sequence[Array], context: Sequence[Array] = ()) -> list[Array]:
        """Evaluate any number of rows in bounded memory."""
        rows = len(values[0])
        if not self.width:
            # Freeing one large array makes glibc keep its heap between blocks. Otherwise page
            # faults on the intermediates cost more than the arithmetic.
            np.empty(HEAP_ELEMENTS)
            first = self._blocks([[*(v[:1] for v in values), *context]])[0]
            if rows == 1:
                return first
        # Loops and calls to the user's code have a cost per block, so they take large ones.
        elements = MAX_ELEMENTS if self.calls or self._inner or self._compiled else CACHED_ELEMENTS
        size = max(elements // self.width, min(LEAST_ROWS, MAX_ELEMENTS // self.width), 1)
        size = min(size, MOST_ROWS)
        blocks = [[*(v[i : i + size] for v in values), *context] for i in range(0, rows, size)]
        results: Sequence[Sequence[Array]]
        if self.calls or self._compiled:
            results = self._blocks(blocks)
        else:
            results = self._evaluator.map_blocks(
                self._name, self._blocks, blocks, NANOSECOND * self.cost * rows, bool(self.looped)
            )
        if len(results) == 1:
            return list(results[0])
        return [np.concatenate(column) for column in zip(*results, strict=True)]

    def _blocks(self, blocks: Sequence[Sequence[Array]]) -> list[list[Array]]:
        results = []
        with np.errstate(all="ignore"):
            for block in blocks:
                rows = len(block[0])
                outputs = self._run_compiled(block) if self._is_compiled else None
                results.append(
                    [
                        v if len(v) == rows else np.broadcast_to(v, (rows, *v.shape[1:]))
                        for v in outputs or self._run_ragged(block)
                    ]
                )
        return results

    def _run_ragged(self, block: Sequence[Array]) -> list[Array]:
        """Evaluate one block, a row at a time if an intermediate's shape differs between rows."""
        try:
            return self.run(*block)
        except ValueError as error:
            if len(block[0]) == 1 or type(error) is not ValueError:
                raise
        batched, context = block[: self._n_batched], block[self._n_batched :]
        rows = (self.run(*(v[None] for v in row), *context) for row in zip(*batched, strict=True))
        return [np.concatenate(column) for column in zip(*rows, strict=True)]

    def _run_compiled(self, block: Sequence[Array]) -> list[Array]:
        assert self._compiled is not None
        rows = len(block[0])
        power = int(np.ceil(np.log2(rows) / np.log2(PADDING_FACTOR)))
        index = np.arange(max(LEAST_PADDED, PADDING_FACTOR**power)) % rows
        outputs = self._compiled(
            *(v[index] for v in block[: self._n_batched]), *block[self._n_batched :]
        )
        return [
            np.asarray(v)[None] if unbatched else np.asarray(v)[:rows]
            for v, unbatched in zip(outputs, self._unbatched, strict=True)
        ]


def _cost(op: Any, inputs: Sequence[Any], size: float, rows: int) -> tuple[float, bool]:
    """Return rough nanoseconds for a row of a node with this result, and whether they are wide."""
    name = type(getattr(op, "scalar_op", op)).__name__
    if isinstance(op, Elemwise) and name == "TrueDiv":
        return size * DIVISION_COST, False
    if isinstance(op, Elemwise) and name not in _ARITHMETIC:
        return size * SPECIAL_COST, True
    if name == "Dot":
        return size * (1 + inputs[0].shape[-1] / PRODUCT_SPEED), True
    read = np.size(inputs[0]) / rows if inputs else 0
    if name in _FACTORISATIONS:
        return read * (MATRIX_COST + inputs[0].shape[-1] / FACTORISATION_SPEED), True
    return SIMPLE_COST * max(size, read), False


def _with_padding_folded(outputs: list[Variable]) -> tuple[list[Apply], dict[Variable, Variable]]:
    """Return the nodes to run, and the constants that vectorising padded with a batch axis."""
    known: dict[Variable, Variable] = {}
    nodes = []
    for node in toposort(outputs):
        source = known.get(node.inputs[0], node.inputs[0]) if node.inputs else None
        if isinstance(node.op, DimShuffle) and isinstance(source, Constant):
            known[node.outputs[0]] = constant(source, operation(node)(source.data)[0])
        else:
            nodes.append(node)
    return nodes, known


def _fetcher(slots: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """Return a function that takes these entries of a list, always as a sequence."""
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))
