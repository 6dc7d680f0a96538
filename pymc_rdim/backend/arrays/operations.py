"""NumPy functions for the nodes of a vectorised graph.

Each takes the node's input values and returns a list of its output values. An Op with no entry
here runs through its own ``perform``, so the entries change speed and never results.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
import scipy
from pytensor.graph.basic import Apply, Constant
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Sum

from pymc_rdim.compat import scan_copy
from pymc_rdim.numerics import Array

Operation = Callable[..., Sequence[Any]]
SHORT = 12  # NumPy spends longer starting an inner loop of fewer elements than running it.
LONG = 4 * SHORT  # An axis that repays being made the inner one.
_RECIPROCALS = -2, -3  # Of precisions and their gradients. NumPy is fast for ±1, 2 and ½ alone.
MAX_OPERANDS = 32  # Of a NumPy ufunc, and so of PyTensor's own elementwise `perform`.


def _softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _sigmoid(x: Array) -> Array:
    # SciPy's expit does not use vector instructions.
    return 1 / (1 + np.exp(-x))


def _log1mexp(x: Array) -> Array:
    return np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def _power(exponent: Any, x: Array, _: Array) -> Array:
    if exponent in _RECIPROCALS and x.dtype.kind == "f":
        return 1 / (x * x if exponent == -2 else x * x * x)
    return x if exponent == 1 else x**exponent


def _switch(condition: Array, if_true: Array, if_false: Array) -> Array:
    # Most switches in a log density guard a rare case, and counting is faster than choosing.
    count = np.count_nonzero(condition)
    if count in (0, condition.size):
        chosen = if_true if count else if_false
        shape = np.broadcast(condition, if_true, if_false).shape
        return chosen if chosen.shape == shape else np.broadcast_to(chosen, shape)
    return np.where(condition, if_true, if_false)


# By name, because the set of scalar Ops differs between PyTensor versions. SciPy's functions
# are looked up late, as its submodules are slow to import.
_SCALAR: dict[str, Callable[..., Any]] = {
    "Softplus": _softplus,
    "Sigmoid": _sigmoid,
    "Log1mexp": _log1mexp,
    "Switch": _switch,
    "Clip": lambda x, low, high: np.where(x < low, low, np.where(x > high, high, x)),
    "Second": lambda model, x: np.broadcast_to(x, np.broadcast(model, x).shape),
    "Identity": np.asarray,
    "Cast": np.asarray,
    "TriGamma": lambda x: scipy.special.polygamma(1, x),
    "PolyGamma": lambda n, x: scipy.special.polygamma(n, x),
    "RoundHalfAwayFromZero": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "I0e": lambda x: scipy.special.i0e(x),
    "I1e": lambda x: scipy.special.i1e(x),
}
_REDUCTIONS = {"AND": np.logical_and, "OR": np.logical_or}


def array_function(op: Any) -> Callable[..., Any] | None:
    """Return the function that applies a scalar Op to whole arrays, if there is one."""
    if type(op).__name__ in _SCALAR:
        return _SCALAR[type(op).__name__]
    if not getattr(op, "nfunc_spec", None):
        return None
    module, _, name = op.nfunc_spec[0].rpartition(".")
    return getattr(scipy.special if module == "scipy.special" else np, name, None)


def performer(node: Apply) -> Operation:
    """Run a node through its Op's own Python implementation."""
    op = scan_copy(node.op) if isinstance(node.op, Scan) else node.op

    def perform(*values: Any) -> list[Any]:
        storage: list[list[Any]] = [[None] for _ in node.outputs]
        op.perform(node, list(values), storage)
        return [cell[0] for cell in storage]

    return perform


def elementwise(node: Apply) -> Operation:
    """Return the function for an ``Elemwise`` node, with PyTensor's result type."""
    op, dtype = node.op.scalar_op, np.dtype(node.outputs[0].dtype)
    function = array_function(op)
    if function is None:
        has_many = len(node.inputs) + len(node.outputs) > MAX_OPERANDS
        return partial(_by_element, node) if has_many else performer(node)
    casts = _needs_cast(node, dtype)
    exponent = node.inputs[-1]
    if isinstance(op, ps.Pow) and isinstance(exponent, Constant) and exponent.data.size == 1:
        function = partial(_power, exponent.data.item())
    if isinstance(function, np.ufunc):
        arity, function = function.nin, _along_long_axis(function, node.outputs[0].type.shape)
        if len(node.inputs) != arity:
            pairwise = function
            function = lambda *values: reduce(pairwise, sorted(values, key=np.size))  # noqa: E731
    if not any(casts):
        return lambda *values: [np.asarray(function(*values), dtype)]

    def apply(*values: Any) -> list[Array]:
        cast = [
            np.asarray(v, dtype) if needed else v for v, needed in zip(values, casts, strict=True)
        ]
        return [np.asarray(function(*cast), dtype)]

    return apply


def _needs_cast(node: Apply, dtype: np.dtype) -> list[bool]:
    """Say which inputs to cast, or NumPy takes log(int8) in half precision and adds as "or"."""
    op = node.op.scalar_op
    exempt = dtype.kind == "b" or isinstance(op, ps.Cast | ps.Second)
    return [
        not (exempt or v.dtype == dtype or (i == 0 and isinstance(op, ps.Switch)))
        and np.can_cast(v.dtype, dtype, "same_kind")
        for i, v in enumerate(node.inputs)
    ]


def _by_element(node: Apply, *values: Array) -> list[Array]:
    """Apply a scalar Op of any number of operands, such as the loop for ₂F₁'s derivative."""
    arrays = np.broadcast_arrays(*values)
    results = [np.empty(arrays[0].shape, v.dtype) for v in node.outputs]
    for index in np.ndindex(arrays[0].shape):
        found = node.op.scalar_op.impl(*(array[index] for array in arrays))
        for result, value in zip(results, found if len(results) > 1 else [found], strict=True):
            result[index] = value
    return results


def _along_long_axis(ufunc: np.ufunc, shape: Sequence[int | None]) -> Callable[..., Any]:
    """Run the inner loop along another axis when the last is too short to pay for one."""
    if len(shape) < 2 or shape[0] == 1 or (shape[-1] or SHORT) >= SHORT:
        return ufunc
    axis = int(np.argmax([length or 0 for length in shape]))
    if (shape[axis] or 0) < LONG:
        return partial(ufunc, order="F")
    return lambda *xs: ufunc(*[x.swapaxes(axis, -1) for x in xs], order="C").swapaxes(axis, -1)


def _is_take(node: Apply) -> bool:
    return type(node.op).__name__ == "AdvancedSubtensor" and "int" in node.inputs[1].dtype


def _lookup(x: Array, index: Array) -> list[Array]:
    # Unlike x[:, index], this keeps each row contiguous, as the arrays that it will meet are.
    return [x.take(index, axis=1)]


def operation(node: Apply) -> Operation:
    """Return the function for a node that is not a ``Blockwise``."""
    op = node.op
    if isinstance(op, Elemwise):
        return elementwise(node)
    if isinstance(op, DimShuffle):
        order = [*op.shuffle, *op.drop]
        index: Any = [None if axis == "x" else slice(None) for axis in op.new_order]
        index = (*index, *[0] * len(op.drop), ...)
        if order == sorted(order):
            return lambda x: [np.asarray(x)[index]]
        return lambda x: [x.transpose(order)[index]]
    if getattr(op, "idx_list", ()) == (slice(None), 0) and _is_take(node):
        return _lookup
    if isinstance(op, Sum) and node.inputs[0].dtype == node.outputs[0].dtype == "float64":
        # einsum is several times as fast as add.reduce when the inner axis is short.
        axes = list(range(node.inputs[0].ndim))
        kept = [] if op.axis is None else [axis for axis in axes if axis not in op.axis]
        return lambda x: [np.asarray(np.einsum(x, axes, kept))]
    if isinstance(op, CAReduce):
        ufunc = _REDUCTIONS.get(type(op.scalar_op).__name__) or array_function(op.scalar_op)
        if isinstance(ufunc, np.ufunc):
            dtype = node.outputs[0].dtype
            wide = getattr(op, "acc_dtype", None) or dtype
            return lambda x: [np.asarray(ufunc.reduce(x, axis=op.axis, dtype=wide), dtype)]
    return performer(node)
