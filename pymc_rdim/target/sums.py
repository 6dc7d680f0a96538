"""Sums of log-density terms, rearranged to touch large data as little as possible."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.elemwise import CAReduce, DimShuffle
from pytensor.tensor.math import Dot

from pymc_rdim.target.graph import Simplifier, scalar_op, static_size

TILE = 8192  # Elements of a term that are evaluated together, so that a block stays in cache.
WORTHWHILE = 200  # Smaller terms take longer to rearrange than to evaluate.


def total(terms: Sequence[Variable], tiled: bool = True) -> Variable:
    """Return a graph for the sum of every element of the terms."""
    parts = [_sum(tile) for term in terms for tile in (_tiles(term) if tiled else [term])]
    return Simplifier()([pt.add(np.float64(0), np.float64(0), *parts)])[0]


def _tiles(term: Variable) -> list[Variable]:
    size = static_size(term)
    if size is None or size <= 2 * TILE or scalar_op(term) is None:
        return [term]
    length = term.type.shape[0]
    step = -(-length // min(length, -(-size // TILE), 256))
    return [_rows(term, slice(start, start + step)) for start in range(0, length, step)]


def _rows(term: Variable, rows: slice) -> Variable:
    """Return ``term[rows]``, with the slicing moved onto the data."""
    length = term.type.shape[0]

    @cache
    def cut(value: Variable) -> Variable:
        if value.type.shape[0] == 1 != length:
            return value
        if isinstance(value, Constant):
            return pt.constant(value.data[rows])
        op, inputs = (value.owner.op, value.owner.inputs) if value.owner else (None, [])
        if any(static_size(v) is None for v in inputs if hasattr(v.type, "shape")):
            return value[rows]
        if scalar_op(value) is not None:
            return op(*map(cut, inputs))
        if (
            isinstance(op, Dot)
            or (isinstance(op, DimShuffle) and op.new_order[0] == 0)
            or (isinstance(op, CAReduce) and op.axis is not None and 0 not in op.axis)
        ):
            return op(cut(inputs[0]), *inputs[1:])
        is_lookup = type(op).__name__.startswith("AdvancedSubtensor") and len(inputs) == 2
        is_lookup = is_lookup and len(getattr(op, "idx_list", [0])) == 1
        if is_lookup and inputs[1].dtype != "bool":
            return op(inputs[0], cut(inputs[1]))
        return value[rows]

    return cut(term)


def _sum(value: Variable) -> Variable:
    size, op = static_size(value), scalar_op(value)
    if size is None or size < WORTHWHILE or op is None or not value.dtype.startswith("float"):
        return value.sum(dtype="float64")
    inputs = value.owner.inputs
    if any(static_size(v) is None for v in inputs):
        return value.sum(dtype="float64")

    def spread(part: Variable) -> Variable:
        return _sum(part) * np.float64(size / (static_size(part) or 1))

    scalars = [v.squeeze() for v in inputs if static_size(v) == 1]
    arrays = [v for v in inputs if static_size(v) != 1]
    if isinstance(op, ps.Add | ps.Sub | ps.Neg):
        return value.owner.op(*map(spread, inputs))
    if isinstance(op, ps.Mul) and scalars:
        return pt.mul(*scalars, _sum(pt.mul(*arrays) if len(arrays) > 1 else arrays[0]))
    if isinstance(op, ps.TrueDiv) and static_size(inputs[1]) == 1:
        return _sum(inputs[0]) / scalars[0]
    if isinstance(op, ps.Switch) and static_size(inputs[0]) == 1:
        return pt.switch(scalars[0], spread(inputs[1]), spread(inputs[2]))
    if isinstance(op, ps.Switch) and (shared := _shared_branch(*inputs)) is not None:
        return _sum(shared)
    if isinstance(op, ps.Softplus):
        # A sum needs only absolute accuracy, and log is three times as fast as log1p.
        (x,) = inputs
        return pt.maximum(x, 0).sum(dtype="float64") + _sum(pt.log(1 + pt.exp(-abs(x))))
    is_square = isinstance(op, ps.Sqr) or (isinstance(op, ps.Pow) and _equals(inputs[1], 2))
    if is_square and isinstance(scalar_op(inputs[0]), ps.TrueDiv):
        numerator, denominator = inputs[0].owner.inputs
        if static_size(denominator) == 1:
            return pt.sqr(numerator).sum(dtype="float64") / pt.sqr(denominator.squeeze())
    return value.sum(dtype="float64")


def _equals(value: Variable, number: float) -> bool:
    return isinstance(value, Constant) and bool(np.all(value.data == number))


def _shared_branch(mask: Variable, left: Variable, right: Variable) -> Variable | None:
    """Turn switch(mask, f(a), f(b)) into f(switch(mask, a, b)), so that f runs once."""
    if not isinstance(mask, Constant):
        return None
    if isinstance(scalar_op(left), ps.Neg) and left.owner.inputs[0] is right:
        return right * np.where(mask.data, -1, 1).astype(right.dtype)
    if isinstance(scalar_op(right), ps.Neg) and right.owner.inputs[0] is left:
        return left * np.where(mask.data, 1, -1).astype(left.dtype)
    op = scalar_op(left)
    if op is None or op != scalar_op(right) or len(left.owner.inputs) != 1:
        return None
    branches = left.owner.inputs[0], right.owner.inputs[0]
    inner = _shared_branch(mask, *branches)
    return left.owner.op(pt.switch(mask, *branches) if inner is None else inner)
