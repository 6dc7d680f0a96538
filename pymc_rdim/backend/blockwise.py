"""Whole-batch NumPy functions for the Ops that PyTensor would loop over.

Inputs have leading batch axes, of length one where an input is the same for every row.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
import scipy
from pytensor.graph.basic import Apply
from pytensor.tensor.subtensor import indices_from_subtensor

from pymc_rdim.backend.operations import Operation, performer
from pymc_rdim.numerics import Array


def core_node(node: Apply) -> Apply:
    """Return the node that a ``Blockwise`` applies to each row."""
    batch = node.op.batch_ndim(node)
    op = node.op.core_op
    types = getattr(op, "itypes", None) or [
        v.type.clone(shape=v.type.shape[batch:]) for v in node.inputs
    ]
    return op.make_node(*(kind() for kind in types))


def row_loop(node: Apply) -> Operation:
    """Apply the core Op to one row at a time."""
    perform = performer(core_node(node))

    def loop(*values: Array) -> list[Array]:
        rows = [
            perform(*(v[i if len(v) > 1 else 0, ...] for v in values))
            for i in range(max(map(len, values)))
        ]
        return [np.stack(column) for column in zip(*rows, strict=True)]

    return loop


def with_one_batch_axis(node: Apply, function: Operation) -> Operation:
    """Adapt a function of one batch axis to a node that may have none or several."""
    batch = node.op.batch_ndim(node)
    if batch == 1:
        return function

    def adapted(*values: Array) -> list[Array]:
        shape = np.broadcast_shapes(*(v.shape[:batch] for v in values))
        flat = []
        for value in values:
            core = value.shape[batch:]
            if value.shape[:batch] == (1,) * batch:
                flat.append(value.reshape(1, *core))
            else:
                flat.append(np.broadcast_to(value, shape + core).reshape(prod(shape), *core))
        return [result.reshape(shape + result.shape[1:]) for result in function(*flat)]

    return adapted


def _matmul(op: Any, a: Array, b: Array) -> Array:
    # With one factor shared, the batch is one matrix product.
    if len(a) == 1 < len(b):
        return _matmul(op, b.swapaxes(1, 2), a.swapaxes(1, 2)).swapaxes(1, 2)
    if len(b) == 1:
        rows = a.reshape(a.shape[0] * a.shape[1], a.shape[2])
        return (rows @ b[0]).reshape(*a.shape[:2], b.shape[2])
    return a @ b


def _cholesky(op: Any, a: Array) -> Array:
    try:
        return np.linalg.cholesky(a, upper=not op.lower)
    except np.linalg.LinAlgError:
        # PyTensor gives NaN for a matrix that is not positive definite; NumPy does not say which.
        potrf = scipy.linalg.get_lapack_funcs("potrf", (a,))
        factors, failed = map(np.array, zip(*(potrf(m, lower=op.lower) for m in a), strict=True))
        factors[failed != 0] = np.nan
        return factors


def _substitute(a: Array, b: Array, lower: bool, unit: bool = False) -> Array:
    """Solve triangular systems with matrices ``b`` on the right."""
    size, rows = a.shape[1], max(len(a), len(b))
    options = {"lower": lower, "unit_diagonal": unit, "check_finite": False}
    if len(a) == 1:
        columns = b.swapaxes(0, 1).reshape(size, -1)
        solved = scipy.linalg.solve_triangular(a[0], columns, **options)
        return solved.reshape(size, rows, -1).swapaxes(0, 1)
    x = np.array(np.broadcast_to(b, (rows, *b.shape[1:])), dtype=np.result_type(a, b))
    for i in range(size) if lower else reversed(range(size)):
        known = slice(0, i) if lower else slice(i + 1, size)
        x[:, i] -= np.einsum("bk,bkm->bm", a[:, i, known], x[:, known])
        if not unit:
            x[:, i] /= a[:, i, i, None]
    return x


def _solver(solve: Callable[[Any, Array, Array], Array]) -> Callable[..., Array]:
    return lambda op, a, b: solve(op, a, b[..., None])[..., 0] if b.ndim == 2 else solve(op, a, b)


def _cholesky_solve(op: Any, factor: Array, b: Array) -> Array:
    lower = factor if op.lower else factor.swapaxes(1, 2)
    return _substitute(lower.swapaxes(1, 2), _substitute(lower, b, True), False)


def _index(op: Any, indices: Sequence[Array], rows: int) -> tuple[Any, ...] | None:
    """Return an index into a batch, or None where NumPy would not keep the batch axis first."""
    shared = all(len(index) == 1 for index in indices)
    # Before PyTensor 3, advanced indexing lists no positions: its inputs are the whole index.
    layout = getattr(op, "idx_list", ())
    if shared:
        core = tuple(index[0] for index in indices)
        core = indices_from_subtensor(core, layout) if layout else core
        fancy = [i for i, entry in enumerate(core) if not isinstance(entry, slice)]
        all_scalar = all(np.ndim(core[i]) == 0 for i in fancy)
        if all_scalar or fancy == list(range(fancy[0], fancy[-1] + 1)):
            return (slice(None), *core)
    elif not any(isinstance(e, slice) for e in layout) and all(i.dtype != bool for i in indices):
        ndim = max(index.ndim for index in indices)
        return tuple(_padded(index, ndim) for index in (np.arange(rows), *indices))
    return None


def _padded(value: Array, ndim: int) -> Array:
    return value.reshape(len(value), *[1] * (ndim - value.ndim), *value.shape[1:])


def _take(op: Any, x: Array, *indices: Array) -> Array | None:
    index = _index(op, indices, len(x))
    return None if index is None else x[index]


def _put(op: Any, x: Array, y: Array, *indices: Array) -> Array | None:
    rows = max(len(x), len(y), *map(len, indices))
    index = _index(op, indices, rows)
    if index is None:
        return None
    result = np.array(np.broadcast_to(x, (rows, *x.shape[1:])), order="F" if rows > 8 else "C")
    y = _padded(y, result[index].ndim)
    if op.set_instead_of_inc:
        result[index] = y
    elif getattr(op, "ignore_duplicates", True):
        result[index] += y
    else:
        np.add.at(result, index, y)
    return result


def _alloc(op: Any, value: Array, *shape: Array) -> Array | None:
    if any(len(length) > 1 for length in shape):
        return None
    lengths = [int(length[0]) for length in shape]
    return np.broadcast_to(_padded(value, len(shape) + 1), (len(value), *lengths))


def _join(op: Any, *parts: Array) -> Array:
    given, parts = ((), parts) if hasattr(op, "axis") else (parts[:1], parts[1:])
    rows = max(map(len, parts))
    full = [np.broadcast_to(part, (rows, *part.shape[1:])) for part in parts]
    return np.concatenate(full, axis=_axis(op, parts[0], given))


def _diagonal_matrix(op: Any, x: Array) -> Array | None:
    if x.ndim != 2 or op.offset:
        return None
    return np.where(np.eye(x.shape[1], dtype=bool), x[:, None], 0)


def _solve(op: Any, a: Array, b: Array) -> Array | None:
    if op.assume_a in ("sym", "pos", "her"):
        half = np.tril(a) if op.lower else np.triu(a).swapaxes(1, 2)
        a = half + np.tril(half, -1).swapaxes(1, 2)
    elif op.assume_a != "gen":
        return None
    return _solver(lambda op, a, b: np.linalg.solve(a, b))(op, a, b)


# By name, because these Ops moved between modules in PyTensor 3. None declines a call.
BATCHED: dict[str, Callable[..., Any]] = {
    "Dot": _matmul,
    "Cholesky": _cholesky,
    "SolveTriangular": _solver(lambda op, a, b: _substitute(a, b, op.lower, op.unit_diagonal)),
    "CholeskySolve": _solver(_cholesky_solve),
    "Solve": _solve,
    "MatrixInverse": lambda op, a: np.linalg.inv(a),
    "Det": lambda op, a: np.linalg.det(a),
    "SLogDet": lambda op, a: tuple(np.linalg.slogdet(a)),
    "Expm": lambda op, a: scipy.linalg.expm(a),
    "Subtensor": _take,
    "AdvancedSubtensor": _take,
    "AdvancedSubtensor1": _take,
    "AdvancedIncSubtensor1": _put,
    "IncSubtensor": _put,
    "AdvancedIncSubtensor": _put,
    "Alloc": _alloc,
    "Join": _join,
    "AllocDiag": _diagonal_matrix,
    "SortOp": lambda op, x, *axis: np.sort(x, axis=_axis(op, x, axis)),
    "ArgSortOp": lambda op, x, *axis: np.argsort(x, axis=_axis(op, x, axis), kind=op.kind),
}


def _axis(op: Any, x: Array, given: Sequence[Array]) -> int:
    return 1 + int(given[0][0] if given else op.axis) % (x.ndim - 1)


def batched(node: Apply, on_loop: Callable[[], None]) -> Operation:
    """Return the function for a ``Blockwise`` node; ``on_loop`` hears when it falls to a loop."""
    op, dtypes = node.op.core_op, [v.dtype for v in node.outputs]
    function = BATCHED.get(type(op).__name__, lambda *args: None)
    loops: list[Operation] = []

    def apply(*values: Array) -> Sequence[Array]:
        result = function(op, *values)
        if result is None:
            if not loops:
                on_loop()
                loops.append(row_loop(node))
            return loops[0](*values)
        results = result if isinstance(result, tuple) else (result,)
        return [np.asarray(r, dtype) for r, dtype in zip(results, dtypes, strict=True)]

    return with_one_batch_axis(node, apply)
