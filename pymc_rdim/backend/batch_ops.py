"""Stand-ins for the Ops that PyTensor cannot vectorise: ``ifelse``, sparse products, scatters."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors, walk

from pymc_rdim.backend.arrays.operations import Operation
from pymc_rdim.backend.graph import Simplifier, is_dense, rebuilt
from pymc_rdim.compat import is_lazy
from pymc_rdim.numerics import Array

Linker = Callable[[list[Variable], list[Variable]], Operation]


class BatchOp(Op):
    """An Op that is given as a function of arrays with one leading batch axis.

    ``cost`` is in nanoseconds a row, and ``backward`` takes the inputs and the outputs' cotangents.
    """

    def __init__(
        self,
        function: Operation,
        like: Sequence[Variable],
        cost: float = 0.0,
        backward: "BatchOp | None" = None,
    ) -> None:
        self.function, self._types = function, [v.type for v in like]
        self.cost, self._backward = cost, backward

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        """Return the inputs' cotangents."""
        if self._backward is None:
            raise NotImplementedError
        return self._backward.make_node(*inputs, *cotangents).outputs

    L_op = pullback  # Its name before PyTensor 3.

    def make_node(self, *inputs: Variable) -> Apply:
        """Build the node."""
        return Apply(self, list(inputs), [kind() for kind in self._types])

    def perform(self, node: Apply, inputs: Sequence[Array], outputs: list[list[Any]]) -> None:
        """Evaluate one row."""
        results = self.function(*(np.asarray(v)[None] for v in inputs))
        for cell, result in zip(outputs, results, strict=True):
            cell[0] = result[0, ...]


def with_batch_ops(outputs: Sequence[Variable], link: Linker) -> list[Variable]:
    """Put the stand-ins in place; ``link`` makes a batched function of inputs and outputs."""

    def needed(variable: Variable) -> Sequence[Variable]:
        node = variable.owner
        return [] if node is None else node.inputs[:1] if is_lazy(node.op) else node.inputs

    certain = set(walk(outputs, needed))

    def rule(node: Apply, new: Callable[[Variable], Variable]) -> Sequence[Variable] | None:
        if certain.isdisjoint(node.outputs):
            return node.outputs
        if is_lazy(node.op):
            op, given = _with_branches(node, certain, link)
            return op.make_node(*map(new, given)).outputs
        if type(node.op).__name__ in ("Dot", "StructuredDot") and is_dense(node.outputs[0]):
            return _sparse_product(node, new)
        if type(node.op).__name__ == "AdvancedIncSubtensor" and not all(map(is_dense, node.inputs)):
            return _on_flat_cells(node.op, *map(new, node.inputs))
        return None

    return rebuilt(outputs, rule)


def _with_branches(
    node: Apply, certain: set[Variable], link: Linker
) -> tuple[BatchOp, list[Variable]]:
    """Return an Op for ``ifelse``, and its inputs: the condition, and what is computed anyway."""
    edge = [v for v in certain if is_dense(v)]
    given = [
        v
        for v in ancestors(node.inputs[1:], blockers=edge)
        if is_dense(v) and not isinstance(v, Constant) and (v in certain or not v.owner)
    ]
    fresh = {v: v.type() for v in given}
    cases = rebuilt(node.inputs[1:], swaps=fresh)
    # The condition is an input of each branch, so that even a constant one has rows.
    inputs, count = [node.inputs[0].type(), *fresh.values()], len(node.outputs)
    branches = link(inputs, cases[:count]), link(inputs, cases[count:])
    return BatchOp(partial(_branched, branches), node.outputs), [node.inputs[0], *given]


def _sparse_product(node: Apply, new: Callable[[Variable], Variable]) -> list[Variable] | None:
    for is_right, (matrix, other) in ((False, node.inputs), (True, node.inputs[::-1])):
        if isinstance(matrix, Constant) and not is_dense(matrix) and is_dense(other):
            op = BatchOp(partial(_product, matrix.data, is_right), node.outputs)
            return [op(pt.cast(new(other), node.outputs[0].dtype))]
    return None


def _on_flat_cells(op: Any, x: Variable, y: Variable, *index: Variable) -> list[Variable]:
    """Restate ``x[:, i] += y`` with no slice, which PyTensor 2 cannot vectorise."""
    (cells,) = Simplifier()([pt.arange(x.size).reshape(x.shape)[index]])
    flat = pt.inc_subtensor(
        x.ravel()[cells],
        y,
        set_instead_of_inc=op.set_instead_of_inc,
        ignore_duplicates=op.ignore_duplicates,
    )
    return [pt.specify_shape(flat.reshape(x.shape, ndim=x.ndim), x.type.shape)]


def _branched(branches: Sequence[Operation], *values: Array) -> list[Array]:
    """Run each branch on its own rows only: it may not be defined on the others."""
    rows = max(map(len, values))
    full = [np.broadcast_to(v, (rows, *v.shape[1:])) for v in values]
    groups = np.flatnonzero(full[0]), np.flatnonzero(full[0] == 0)
    results = [
        [np.broadcast_to(v, (len(own), *v.shape[1:])) for v in branch(*(v[own] for v in full))]
        for branch, own in zip(branches, groups, strict=True)
        if len(own)
    ]
    order = np.argsort(np.concatenate(groups))
    return [np.concatenate(column)[order] for column in zip(*results, strict=True)]


def _product(matrix: Any, is_right: bool, x: Array) -> list[Array]:
    matrix, axis = (matrix.T, -1) if is_right else (matrix, 1)
    columns = np.moveaxis(x, axis, 0)
    result = matrix @ columns.reshape(len(columns), -1)
    return [np.moveaxis(result.reshape(-1, *columns.shape[1:]), 0, axis)]
