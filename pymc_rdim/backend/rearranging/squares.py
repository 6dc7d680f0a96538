"""Sums of squared residuals that are linear in a few parameters, reduced once to a small matrix."""

import operator
from functools import reduce

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.elemwise import DimShuffle

from pymc_rdim.backend.graph import core_op, is_lookup, is_made_by, scalar_op, static_size
from pymc_rdim.numerics import Array

MAX_COLUMNS = 128
BLOCK = 2**14

# Columns of data, each with the vector that multiplies them; None stands for the constant one.
Parts = list[tuple[Array, Variable | None]]


def sum_of_squares(residual: Variable) -> Variable | None:
    """Return ‖A θ‖² as ‖R θ‖², with R from A = QR; None if the residual is not linear."""
    length = static_size(residual)
    parts = _linear(residual, length) if length and residual.dtype == "float64" else None
    if (
        not parts
        or length is None
        or sum(a.shape[1] for a, _ in parts) > min(MAX_COLUMNS, length / 4)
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
    op, inputs = scalar_op(value), value.owner.inputs
    if is_made_by(value, DimShuffle):
        return _linear(inputs[0], length)
    if isinstance(op, ps.Add | ps.Sub | ps.Neg):
        signs = [1] * len(inputs) if isinstance(op, ps.Add) else [1, -1][-len(inputs) :]
        sides = [(sign, _linear(v, length)) for sign, v in zip(signs, inputs, strict=True)]
        if any(side is None for _, side in sides):
            return None
        return [(a if sign > 0 else -a, v) for sign, side in sides for a, v in side or []]
    if isinstance(op, ps.Mul | ps.TrueDiv):
        varying = [v for v in inputs if not isinstance(v, Constant)]
        if len(varying) > 1 or (isinstance(op, ps.TrueDiv) and varying[0] is inputs[1]):
            return None
        column = reduce(
            operator.mul, (v.data.reshape(-1, 1).astype(float) for v in inputs if v not in varying)
        )
        column = column if isinstance(op, ps.Mul) else 1 / column
        return [(a * column, v) for a, v in _linear(varying[0], length) or []] or None
    if type(core_op(value.owner)).__name__ == "Dot" and isinstance(inputs[0], Constant):
        if inputs[0].data.shape == (length, static_size(inputs[1])):
            return [(np.asarray(inputs[0].data, float), inputs[1].flatten())]
    elif is_lookup(value) and isinstance(inputs[1], Constant) and inputs[0].ndim == 1:
        levels = static_size(inputs[0]) or np.inf
        if levels <= MAX_COLUMNS:
            return [(np.eye(int(levels), dtype="int8")[inputs[1].data.ravel()], inputs[0])]
    return None
