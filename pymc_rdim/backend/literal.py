"""Two ways to evaluate a graph that do not use the back end: as written, and compiled."""

import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise

from pymc_rdim.backend.arrays.blockwise import core_node
from pymc_rdim.backend.arrays.operations import performer
from pymc_rdim.backend.graph import is_opaque, is_soft_check
from pymc_rdim.compat import is_lazy, scan_copy
from pymc_rdim.numerics import Array

# Rough nanoseconds, as written: for a node, for an element of its inputs, for a step of a scan.
NODE_WORK, ELEMENT_WORK, STEP_WORK = 10_000, 5, 100_000
# The same when compiled: for a batch, for a row, for an element of the data.
BATCH_COST, ROW_COST, DATUM_COST = 1e4, 2e4, 10.0


class Literal:
    """Evaluates graphs at one point through each Op's own ``perform``, with no rewrite.

    Parameters
    ----------
    point : mapping
        From the inputs to their values.
    check_bounds : bool
        Whether failed parameter checks give −inf, or are dropped.
    scans : dict
        Where the functions for ``scan`` are kept from one point to the next.

    Attributes
    ----------
    doubtful : set of Variable
        Results that passed through an overflow, an underflow or an invalid operation, which
        PyMC's stabilising rewrites might have avoided.
    work : int
        A rough count of the nanoseconds spent, from the sizes alone.
    """

    def __init__(
        self, point: Mapping[Variable, Any], check_bounds: bool, scans: dict[Any, Any]
    ) -> None:
        self._values, self._check_bounds, self._scans = dict(point), check_bounds, scans
        self._varying, self._flags = set(point), list[str]()
        self.doubtful: set[Variable] = set()
        self.work = 0

    def __call__(self, output: Variable) -> Any:
        """Return one graph's value."""
        stack, values = [output], self._values
        with np.errstate(all="call", call=lambda kind, _: self._flags.append(kind)):
            while stack:
                variable = stack.pop()
                if variable in values:
                    continue
                if isinstance(variable, Constant):
                    values[variable] = variable.data
                elif isinstance(variable, SharedVariable):
                    values[variable] = variable.get_value(borrow=True)
                elif missing := [v for v in self._needed(variable.owner) if v not in values]:
                    stack += [variable, *missing]
                else:
                    self._run(variable.owner)
        return values[output]

    def _needed(self, node: Apply) -> Sequence[Variable]:
        if not is_lazy(node.op):
            return node.inputs
        condition, count = node.inputs[0], len(node.outputs)
        if condition not in self._values:
            return [condition]
        start = 1 if self._values[condition] else 1 + count
        return [condition, *node.inputs[start : start + count]]

    def _run(self, node: Apply) -> None:
        sources = self._needed(node)
        inputs = [self._values[v] for v in sources]
        self._flags.clear()
        self._values.update(zip(node.outputs, self._perform(node, inputs), strict=True))
        if type(getattr(node.op, "scalar_op", None)).__name__ == "Switch":
            taken = True, np.any(inputs[0]), not np.all(inputs[0])
            sources = [v for v, is_taken in zip(sources, taken, strict=True) if is_taken]
        if not self._varying.isdisjoint(node.inputs):
            self._varying.update(node.outputs)
            if self._flags or not self.doubtful.isdisjoint(sources):
                self.doubtful.update(node.outputs)

    def _perform(self, node: Apply, inputs: list[Any]) -> Sequence[Any]:
        op = node.op
        self.work += NODE_WORK + ELEMENT_WORK * sum(getattr(v, "size", 1) for v in inputs)
        if is_lazy(op):
            return inputs[1:]
        if isinstance(op, CAReduce) and not np.ndim(inputs[0]):
            return [np.asarray(inputs[0], node.outputs[0].dtype)]
        if is_soft_check(op):
            fails = self._check_bounds and not all(map(np.all, inputs[1:]))
            return [np.full(np.shape(inputs[0]), -np.inf) if fails else inputs[0]]
        # Left to themselves, the next three would compile their inner graphs.
        if isinstance(op, OpFromGraph):
            return self._inlined(op, inputs)
        if isinstance(op, Blockwise):
            return self._looped(node, inputs)
        if isinstance(op, Scan):
            return self._scanned(node, inputs)
        return _performed(node, inputs)

    def _inlined(self, op: OpFromGraph, inputs: list[Any]) -> list[Any]:
        point = dict(zip(op.inner_inputs, inputs, strict=True))
        inner = Literal(point, self._check_bounds, self._scans)
        results = [inner(v) for v in op.inner_outputs]
        self._flags += ["inner" for v in op.inner_outputs if v in inner.doubtful]
        return results

    def _scanned(self, node: Apply, inputs: list[Any]) -> Sequence[Any]:
        self.work += STEP_WORK * int(inputs[0])
        with pytensor.config.change_flags(cxx=""):
            if node.op not in self._scans:
                copy = scan_copy(node.op, pytensor.compile.Mode("vm", None))
                self._scans[node.op] = performer(copy.make_node(*(v.type() for v in node.inputs)))
            return self._scans[node.op](*inputs)

    def _looped(self, node: Apply, inputs: list[Array]) -> list[Array]:
        core, batch = core_node(node), node.op.batch_ndim(node)
        shape = np.broadcast_shapes(*(v.shape[:batch] for v in inputs))
        full = [np.broadcast_to(v, shape + v.shape[batch:]) for v in inputs]
        rows = [self._perform(core, [v[(*i, ...)] for v in full]) for i in np.ndindex(shape)]
        return [
            np.reshape(column, shape + np.shape(column[0])) for column in zip(*rows, strict=True)
        ]


def _performed(node: Apply, inputs: list[Any]) -> Sequence[Any]:
    if isinstance(node.op, Elemwise) and (dtype := node.outputs[0].dtype).startswith("float"):
        # Compiled code does this too; NumPy would take log(int8) in half precision.
        inputs = [v.astype(dtype) if v.dtype.kind in "biu" else v for v in map(np.asarray, inputs)]
    if is_opaque(node.op):
        # The user's code may write to its inputs, and its overflows are its own affair.
        with np.errstate(all="ignore"):
            return [np.array(v) for v in performer(node)(*map(np.array, inputs))]
    return performer(node)(*inputs)


class Compiled:
    """PyMC's own function for some graphs, called one row at a time. It stands for a `Program`."""

    # A compiled function keeps its working values, so threads must take turns.
    _lock = threading.RLock()
    call_cost, looped, calls = BATCH_COST, ("PyMC's function",), ()

    def __init__(
        self, model: pm.Model, inputs: Sequence[Variable], outputs: Sequence[Variable]
    ) -> None:
        self._model, self._inputs, self._outputs = model, list(inputs), list(outputs)
        data = (v.data for v in graph_inputs(outputs) if isinstance(v, Constant))
        self.cost = ROW_COST + DATUM_COST * sum(getattr(v, "size", 1) for v in data)

    @cached_property
    def _function(self) -> Any:
        with self._model:  # Which holds check_bounds.
            return pm.pytensorf.compile(self._inputs, self._outputs, on_unused_input="ignore")

    def __call__(self, values: Sequence[Array], context: Sequence[Array] = ()) -> list[Array]:
        """Evaluate any number of rows."""
        with self._lock, np.errstate(all="ignore"):
            rows = [
                [np.array(v) for v in self._function(*map(np.array, (*row, *context)))]
                for row in zip(*values, strict=True)
            ]
        return [np.stack(column) for column in zip(*rows, strict=True)]
