"""Whole-batch NumPy functions for the Ops that PyTensor would loop over.

Inputs have leading batch axes, of length one where an input is the same for every row.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
import scipy
from pytensor.graph.basic import Apply, Constant, Variable

from pymc_rdim.backend.arrays.operations import Operation, performer
from pymc_rdim.compat import index_of
from pymc_rdim.numerics import Array

LONG_ROW = 4000  # Elements in a row past which a loop over the rows costs next to nothing.
SHORT_ROW = 8  # Rows with fewer elements may be shapes, and are quick to compare.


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
    if size > rows or size**2 * b.shape[2] > LONG_ROW:
        trsm = scipy.linalg.get_blas_funcs("trsm", (a, b))
        pairs = zip(a, np.broadcast_to(b, (rows, *b.shape[1:])), strict=True)
        return np.array([trsm(1.0, m, right, lower=lower, diag=unit) for m, right in pairs])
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
    shared = all(map(_is_shared, indices))
    layout = getattr(op, "idx_list", ())
    if shared:
        core = index_of(op, [index[0] for index in indices])
        fancy = [i for i, entry in enumerate(core) if not isinstance(entry, slice)]
        all_scalar = all(np.ndim(core[i]) == 0 for i in fancy)
        if all_scalar or fancy == list(range(fancy[0], fancy[-1] + 1)):
            return (slice(None), *core)
    elif not any(isinstance(e, slice) for e in layout) and all(i.dtype != bool for i in indices):
        ndim = max(index.ndim for index in indices)
        return tuple(_padded(index, ndim) for index in (np.arange(rows), *indices))
    return None


def _is_shared(value: Array) -> bool:
    """Say whether all rows are the same, as lengths that were read from a batch's shape are."""
    return len(value) == 1 or (
        value.size < SHORT_ROW * len(value) and bool((value == value[0]).all())
    )


def _split(op: Any, x: Array, *given: Array) -> tuple[Array, ...] | None:
    if not all(map(_is_shared, given)):
        return None
    return tuple(np.split(x, np.cumsum(given[-1][0])[:-1], axis=_axis(op, x, given[:-1])))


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
    result = np.array(
        np.broadcast_to(x, (rows, *x.shape[1:])), order="F" if rows > x.shape[-1] else "C"
    )
    y = _padded(y, result[index].ndim)
    if op.set_instead_of_inc:
        result[index] = y
    elif not _accumulates(op):
        result[index] += y
    else:
        np.add.at(result, index, y)
    return result


def _accumulates(op: Any) -> bool:
    """Say whether an Op adds once for each time that an index is repeated."""
    is_advanced = type(op).__name__.startswith("AdvancedIncSubtensor")
    return is_advanced and not (op.set_instead_of_inc or getattr(op, "ignore_duplicates", False))


class _Scatter:
    """``x[indices] += y`` for constant indices: a sparse product, ten times as fast as add.at."""

    def __init__(self) -> None:
        self._matrices: dict[tuple[int, ...], tuple[Any, tuple[int, ...]]] = {}

    def __call__(self, op: Any, x: Array, y: Array, *indices: Array) -> Array | None:
        core = x.shape[1:]
        if core not in self._matrices:
            cells = _take(op, np.arange(prod(core)).reshape(1, *core), *indices)
            if cells is None:
                return None
            entries = np.ones(cells.size), (cells.ravel(), np.arange(cells.size))
            matrix = scipy.sparse.csr_array(entries, shape=(prod(core), cells.size))
            self._matrices[core] = matrix, cells.shape[1:]
        matrix, shape = self._matrices[core]
        if y.shape[1:] != shape:
            y = np.broadcast_to(_padded(y, 1 + len(shape)), (len(y), *shape))
        rows = y.reshape(len(y), matrix.shape[1])
        is_long = rows.shape[1] > LONG_ROW
        sums = np.array([matrix @ row for row in rows]) if is_long else (matrix @ rows.T).T
        return np.add(x, sums.reshape(len(y), *core), order="C")


def _alloc(op: Any, value: Array, *shape: Array) -> Array | None:
    if not all(map(_is_shared, shape)):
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


def _softmax_gradient(op: Any, cotangent: Array, p: Array) -> Array | None:
    if op.axis is None:
        return None
    return p * (cotangent - (cotangent * p).sum(axis=_axis(op, p, ()), keepdims=True))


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
    "Split": _split,
    "SoftmaxGrad": _softmax_gradient,
    "AllocDiag": _diagonal_matrix,
    "SortOp": lambda op, x, *axis: np.sort(x, axis=_axis(op, x, axis)),
    "ArgSortOp": lambda op, x, *axis: np.argsort(x, axis=_axis(op, x, axis), kind=op.kind),
}


def _axis(op: Any, x: Array, given: Sequence[Array]) -> int:
    return 1 + int(given[0][0] if given else op.axis) % (x.ndim - 1)


def batched(node: Apply, inputs: Sequence[Variable], on_loop: Callable[[], None]) -> Operation:
    """Return the function for a ``Blockwise`` node.

    ``inputs`` are the node's, with constants folded; ``on_loop`` hears when it falls to a loop.
    """
    op, dtypes = node.op.core_op, [v.dtype for v in node.outputs]
    function = BATCHED.get(type(op).__name__, lambda *args: None)
    is_fixed = all(isinstance(v, Constant) for v in inputs[2:])
    if _accumulates(op) and is_fixed and dtypes == ["float64"]:
        function = _Scatter()
    loops: list[Operation] = []

    def apply(*values: Array) -> Sequence[Array]:
        result = function(op, *values)
        if result is None:
            if not loops:
                on_loop()
                loops.append(row_loop(node))
            return loops[0](*values)
        results = result if isinstance(result, tuple) else (result,)
        if len(results[0]) != (rows := max(map(len, values))):
            results = tuple(np.broadcast_to(r, (rows, *r.shape[1:])) for r in results)
        return [np.asarray(r, dtype) for r, dtype in zip(results, dtypes, strict=True)]

    return with_one_batch_axis(node, apply)
