"""Sums of squared residuals that are linear in a few parameters, reduced once to a small matrix."""

import operator
from functools import reduce

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable

from pymc_rdim.backend.graph import core_op, is_lookup, scalar_op, static_size
from pymc_rdim.backend.linear import summands
from pymc_rdim.numerics import Array

MAX_COLUMNS = 128  # Past this, the factorisation takes longer than a run would save.
ROWS_PER_COLUMN = 4  # With fewer, R is hardly smaller than A.
BLOCK = 2**14  # Rows that are factorised at once, to bound the memory.

# Columns of data, each with the vector that multiplies them; None stands for the constant one.
Parts = list[tuple[Array, Variable | None]]


def sum_of_squares(residual: Variable) -> Variable | None:
    """Return ‖A θ‖² as ‖R θ‖², with R from A = QR; None if the residual is not linear."""
    length = static_size(residual)
    parts = _linear(residual, length) if length and residual.dtype == "float64" else None
    if (
        not parts
        or length is None
        or sum(a.shape[1] for a, _ in parts) > min(MAX_COLUMNS, length / ROWS_PER_COLUMN)
    ):
        return None
    factor = np.empty((0, sum(a.shape[1] for a, _ in parts)))
    for start in range(0, length, BLOCK):
        rows = np.hstack([a[start : start + BLOCK] for a, _ in parts])
        factor = np.linalg.qr(np.vstack([factor, rows]), mode="r")
    if not np.isfinite(factor).all():
        return None
    blocks = np.split(factor, np.cumsum([a.shape[1] for a, _ in parts])[:-1], axis=1)
    products = [
        block[:, 0]
        if v is None
        else block[:, 0] * v.squeeze()
        if block.shape[1] == 1
        else block @ v
        for block, (_, v) in zip(blocks, parts, strict=True)
    ]
    return pt.sqr(reduce(operator.add, products)).sum()


def _linear(value: Variable, length: int) -> Parts | None:
    """Write a vector, or a scalar that is broadcast to one, as a sum of data times parameters."""
    size = static_size(value)
    if size not in (1, length) or (size > 1 and max(value.type.shape) != length):
        return None
    if isinstance(value, Constant):
        return [(np.broadcast_to(value.data.reshape(-1, 1), (length, 1)).astype(float), None)]
    if size == 1:
        return [(np.ones((length, 1)), value.astype("float64"))]
    # Narrower types round or wrap, which is not linear.
    if value.owner is None or value.dtype != "float64":
        return None
    if signed := summands(value):
        return _of_sum(signed, length)
    if isinstance(scalar_op(value), ps.Mul | ps.TrueDiv):
        return _of_scaled(value, length)
    return _of_design(value, length)


def _of_sum(signed: list[tuple[int, Variable]], length: int) -> Parts | None:
    parts: Parts = []
    for sign, summand in signed:
        if (own := _linear(summand, length)) is None:
            return None
        parts += [(data if sign > 0 else -data, vector) for data, vector in own]
    return parts


def _of_scaled(value: Variable, length: int) -> Parts | None:
    """Handle one linear vector, times or over data."""
    inputs, is_ratio = value.owner.inputs, isinstance(scalar_op(value), ps.TrueDiv)
    varying = [v for v in inputs if not isinstance(v, Constant)]
    if len(varying) > 1 or (is_ratio and varying[0] is inputs[1]):
        return None
    if (parts := _linear(varying[0], length)) is None:
        return None
    factors = (v.data.reshape(-1, 1).astype(float) for v in inputs if v not in varying)
    column = reduce(operator.mul, factors)
    column = 1 / column if is_ratio else column
    return [(data * column, vector) for data, vector in parts]


def _of_design(value: Variable, length: int) -> Parts | None:
    """Handle a design matrix times a vector, or a vector's entries looked up by group."""
    inputs = value.owner.inputs
    if type(core_op(value.owner)).__name__ == "Dot" and isinstance(inputs[0], Constant):
        if inputs[0].data.shape == (length, static_size(inputs[1])):
            return [(np.asarray(inputs[0].data, float), inputs[1].flatten())]
    elif is_lookup(value) and isinstance(inputs[1], Constant) and inputs[0].ndim == 1:
        levels = static_size(inputs[0]) or np.inf
        if levels <= MAX_COLUMNS:
            return [(np.eye(int(levels), dtype="int8")[inputs[1].data.ravel()], inputs[0])]
    return None
