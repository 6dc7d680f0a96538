"""Sums of log-density terms, rearranged to touch large data as little as possible."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.elemwise import CAReduce, DimShuffle
from pytensor.tensor.math import Dot, Sum

from pymc_rdim.backend.graph import Simplifier, equals, is_float, is_lookup, scalar_op, static_size
from pymc_rdim.backend.linear import summands
from pymc_rdim.backend.rearranging.squares import sum_of_squares

TILE = 8192  # Elements of a term that are evaluated together, so that a block stays in cache.
MAX_TILES = 256  # Each is a copy of the term's graph.
WORTHWHILE = 100  # Smaller terms take longer to rearrange than to evaluate.


def total(terms: Sequence[Variable], tiled: bool = True) -> Variable:
    """Return a graph for the sum of every element of the terms."""
    return Simplifier(rule=quick_softplus)([rearranged(terms, tiled)])[0]


def quick_softplus(op: Any, inputs: list[Variable]) -> Variable | None:
    """Sum a softplus with log, which is faster than log1p: a sum needs only absolute accuracy.

    This comes after differentiating, as the two kinks do not cancel in the gradient at zero.
    """
    if not (isinstance(op, Sum) and isinstance(scalar_op(inputs[0]), ps.Softplus)):
        return None
    (x,) = inputs[0].owner.inputs
    if x.dtype != "float64" or (static_size(x) or 0) < WORTHWHILE:
        return None
    return op(pt.maximum(x, 0)) + op(pt.log(1 + pt.exp(-abs(x))))


def rearranged(terms: Sequence[Variable], tiled: bool) -> Variable:
    """Return the same sum, with scalars taken outside it and linear residuals reduced."""
    parts = []
    for term in terms:
        squares: list[Variable] = []
        whole = _sum(term, squares)
        tiles = _tiles(term) if tiled and not squares else [term]
        parts += [whole] if len(tiles) == 1 else [_sum(tile, None) for tile in tiles]
    return added(parts)


def added(parts: Sequence[Variable]) -> Variable:
    """Return the sum of any number of scalars, in double precision."""
    return (pt.add(*parts) if len(parts) > 1 else pt.as_tensor(*parts or [0.0])).astype("float64")


def _tiles(term: Variable) -> list[Variable]:
    size = static_size(term)
    if size is None or size <= 2 * TILE or scalar_op(term) is None:
        return [term]
    length = term.type.shape[0]
    step = -(-length // min(length, -(-size // TILE), MAX_TILES))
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
        if value.owner is None:
            return value[rows]
        op, inputs = value.owner.op, value.owner.inputs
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
        if is_lookup(value) and inputs[1].ndim:
            return op(inputs[0], cut(inputs[1]))
        return value[rows]

    return cut(term)


def _sum(value: Variable, squares: list[Variable] | None) -> Variable:
    """Sum a tensor. Unless ``squares`` is None, linear residuals are reduced and noted there."""
    size, op = static_size(value), scalar_op(value)
    if size == 1:
        return value.squeeze().astype("float64")
    if size is None or not _is_worth_opening(value):
        return value.sum(dtype="float64")
    inputs = value.owner.inputs

    def spread(part: Variable) -> Variable:
        repeats = size // (static_size(part) or 1)
        return _sum(part, squares) if repeats == 1 else _sum(part, squares) * np.float64(repeats)

    if signed := summands(value):
        return value.owner.op(*(spread(part) for _, part in signed))
    if isinstance(op, ps.Switch) and static_size(inputs[0]) == 1:
        return pt.switch(inputs[0].squeeze(), spread(inputs[1]), spread(inputs[2]))
    if isinstance(op, ps.Switch) and (shared := _shared_branch(*inputs)) is not None:
        return _sum(shared, squares)
    if _is_square(value) and static_size(inputs[0]) == size:
        return _sum_of_square(value, squares)
    return _sum_with_scalars_outside(value, squares)


def _is_square(value: Variable) -> bool:
    op = scalar_op(value)
    return isinstance(op, ps.Sqr) or (isinstance(op, ps.Pow) and equals(value.owner.inputs[1], 2))


def _is_worth_opening(value: Variable) -> bool:
    """Say whether a value is a large elementwise result, of inputs whose sizes are known."""
    if (static_size(value) or 0) < WORTHWHILE or scalar_op(value) is None or not is_float(value):
        return False
    return all(static_size(v) is not None for v in value.owner.inputs)


def _sum_with_scalars_outside(value: Variable, squares: list[Variable] | None) -> Variable:
    op, inputs = scalar_op(value), value.owner.inputs
    scalars = [v.squeeze() for v in inputs if static_size(v) == 1]
    arrays = [v.astype(value.dtype) for v in inputs if static_size(v) != 1]
    if isinstance(op, ps.Mul) and scalars:
        return pt.mul(*scalars, _sum(pt.mul(*arrays) if len(arrays) > 1 else arrays[0], squares))
    if isinstance(op, ps.TrueDiv) and static_size(inputs[1]) == 1:
        return _sum(inputs[0], squares) / scalars[0]
    return value.sum(dtype="float64")


def _sum_of_square(value: Variable, squares: list[Variable] | None) -> Variable:
    residual, scale = value.owner.inputs[0], pt.constant(1.0)
    if isinstance(scalar_op(residual), ps.TrueDiv) and static_size(residual.owner.inputs[1]) == 1:
        residual, scale = residual.owner.inputs[0], residual.owner.inputs[1].squeeze()
    residual = residual.astype(value.dtype)
    if squares is not None and (reduced := sum_of_squares(residual)) is not None:
        squares.append(reduced)
    else:
        reduced = pt.sqr(residual).sum(dtype="float64")
    return reduced / pt.sqr(scale.astype("float64"))


def _shared_branch(mask: Variable, left: Variable, right: Variable) -> Variable | None:
    """Turn switch(mask, f(a), f(b)) into f(switch(mask, a, b)), so that f runs once."""
    if not (isinstance(mask, Constant) and left.dtype == right.dtype and "float" in left.dtype):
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
