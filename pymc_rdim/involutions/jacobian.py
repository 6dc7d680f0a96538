"""log|det J| by automatic differentiation, as cheaply as the Jacobian's structure allows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
import scipy
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.replace import graph_replace, vectorize_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import Elemwise

from pymc_rdim.backend.arrays.operations import performer
from pymc_rdim.backend.graph import is_float, prepare, static_size
from pymc_rdim.backend.linear import Role, role_of
from pymc_rdim.backend.program import Program
from pymc_rdim.calls.evaluator import Evaluator
from pymc_rdim.numerics import Array

MAX_PASSES = 6  # With more backward passes than this, the whole matrix is as cheap.


def log_jacobian(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Variable:
    """Return a graph for log|det ∂outputs/∂inputs|, over those that are continuous.

    The graphs are prepared, the inputs have static shapes, and each output is shaped as its input.
    """
    pairs = [(a, b) for a, b in zip(inputs, outputs, strict=True) if is_float(a)]
    if not pairs:
        return pt.constant(0.0, dtype="float64")
    inputs, outputs = zip(*pairs, strict=True)
    ends = np.cumsum([static_size(v) or 0 for v in inputs])
    size, seed = int(ends[-1]), pt.tensor(dtype="float64", shape=(int(ends[-1]),))
    parts = [seed[end - (static_size(v) or 0) : end] for v, end in zip(inputs, ends, strict=True)]
    cost = sum((part * v.ravel()).sum() for part, v in zip(parts, outputs, strict=True))
    pullbacks = pt.grad(cost, inputs, disconnected_inputs="ignore", return_disconnected="zero")
    (row,) = prepare([pt.concatenate([v.ravel().astype("float64") for v in pullbacks])], {})
    if all(v.owner or v is seed or isinstance(v, Constant) for v in ancestors([row])):
        (matrix,) = Program([seed], [row], Evaluator())([np.eye(size)])
        return pt.constant(np.linalg.slogdet(matrix)[1], dtype="float64")
    sparse = _by_blocks(_dependencies(inputs, outputs, size), row, seed)
    if sparse is not None:
        return sparse
    return pt.linalg.slogdet(vectorize_graph(row, {seed: pt.constant(np.eye(size))}))[1]


def _dependencies(inputs: Sequence[Variable], outputs: Sequence[Variable], size: int) -> Array:
    """Return which outputs (rows) may depend on which inputs, from the graph and not values."""
    marks, start = {}, 0
    for variable in inputs:
        count = static_size(variable) or 0
        marks[variable] = np.eye(size, count, -start, dtype=bool).reshape(
            size, *variable.type.shape
        )
        start += count
    for node in toposort(outputs):
        if marks.keys().isdisjoint(node.inputs) or not any(map(is_float, node.outputs)):
            continue
        if any(static_size(v) is None for v in node.outputs if is_float(v)):
            return np.ones((size, size), bool)
        results = _passed_on(node, marks, size)
        for output, result in zip(node.outputs, results, strict=True):
            if is_float(output):
                marks[output] = np.broadcast_to(result, (size, *output.type.shape))
    columns = [
        marks[new].reshape(size, -1)
        if new in marks
        else np.zeros((size, static_size(old) or 0), bool)
        for old, new in zip(inputs, outputs, strict=True)
    ]
    return np.concatenate(columns, axis=1).T


def _passed_on(node: Apply, marks: dict[Variable, Array], size: int) -> list[Array]:
    """Return the marks of a node's outputs: for each coordinate, the elements that it may reach."""
    marked = [marks[v] for v in node.inputs if v in marks]
    if isinstance(node.op, Elemwise):
        return [np.any(np.broadcast_arrays(*marked), axis=0)] * len(node.outputs)
    is_fixed = all(
        isinstance(v, Constant) or (is_float(v) and static_size(v) is not None) for v in node.inputs
    )
    if is_fixed and role_of(node.op) & Role.NEVER_CANCELS:
        return _traced(node, marks, size)
    reached = np.any([mark.reshape(size, -1).any(axis=1) for mark in marked], axis=0)
    return [reached.reshape(size, *[1] * getattr(v, "ndim", 0)) for v in node.outputs]


def _traced(node: Apply, marks: dict[Variable, Array], size: int) -> list[Array]:
    """Run an Op that only moves or adds elements on the marks themselves."""

    def argument(variable: Variable, coordinate: int) -> Any:
        if variable in marks:
            return marks[variable][coordinate, ...].astype(variable.dtype)
        return (
            np.zeros(variable.type.shape, variable.dtype) if is_float(variable) else variable.data
        )

    rows = [performer(node)(*(argument(v, i) for v in node.inputs)) for i in range(size)]
    return [np.array(column) != 0 for column in zip(*rows, strict=True)]


def _by_blocks(pattern: Array, row: Variable, seed: Variable) -> Variable | None:
    """Use the block-triangular form, if its blocks are at most 2 × 2 and take few passes."""
    size = len(pattern)
    column_of = scipy.sparse.csgraph.maximum_bipartite_matching(
        scipy.sparse.csr_array(pattern), perm_type="column"
    )
    if (column_of < 0).any():
        return pt.constant(-np.inf, dtype="float64")
    pattern = pattern[:, column_of]
    _, block = scipy.sparse.csgraph.connected_components(
        scipy.sparse.csr_array(pattern), connection="strong"
    )
    counts = np.bincount(block)
    if counts.max() > 2:
        return None
    # Rows can share a backward pass if none touches a column in which another's entry is needed.
    clashes = (block[:, None] == block).astype(float) @ pattern.T > 0
    clashes |= clashes.T
    colour = np.full(size, -1)
    for i in range(size):
        colour[i] = np.setdiff1d(np.arange(MAX_PASSES + 1), colour[clashes[i]])[0]
        if colour[i] == MAX_PASSES:
            return None
    seeds = [pt.constant((colour == c).astype(float)) for c in range(colour.max() + 1)]
    passes = pt.concatenate([graph_replace(row, {seed: marked}, strict=False) for marked in seeds])

    def entry(i: Array, j: Array) -> Variable:
        return passes[colour[i] * size + column_of[j]]

    single, paired = (np.flatnonzero(counts[block] == n) for n in (1, 2))
    a, b = paired[np.argsort(block[paired], kind="stable")].reshape(-1, 2).T
    determinants = [entry(single, single)] if single.size else []
    determinants += [entry(a, a) * entry(b, b) - entry(a, b) * entry(b, a)] if a.size else []
    return pt.add(0.0, *(pt.log(abs(d)).sum() for d in determinants))
