"""The gradient of a log density, as graphs that share its forward pass."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.elemwise import Elemwise

from pymc_rdim.backend.graph import (
    Simplifier,
    core_op,
    equals,
    is_float,
    rebuilt,
    scalar_op,
    static_size,
)
from pymc_rdim.backend.linear import guarded_branch, summands
from pymc_rdim.backend.rearranging.sums import added, quick_softplus, rearranged
from pymc_rdim.compat import SLogDet


class NoGradient(Exception):
    """PyTensor cannot differentiate some Op on the way to the inputs."""


def derivatives(logp: Variable, inputs: Sequence[Variable]) -> list[Variable]:
    """Return PyTensor's gradient for each floating-point input, and zeros for the others."""
    floats = [v for v in inputs if is_float(v)]
    logp = _with_determinant_gradients(logp)
    try:
        gradients = pt.grad(logp, floats, disconnected_inputs="ignore")
    except Exception as error:  # Ops have many ways to say that they have none.
        raise NoGradient(error) from error
    found = dict(zip(floats, gradients, strict=True))
    return [found[v] if v in found else pt.zeros(v.type.shape) for v in inputs]


def _with_determinant_gradients(logp: Variable) -> Variable:
    """Give ``SLogDet``, which has none, the gradient A⁻ᵀ, through a term whose value is zero."""

    def rule(node: Apply, new: Callable[[Variable], Variable]) -> Sequence[Variable] | None:
        if not isinstance(core_op(node), SLogDet):
            return None
        matrix = new(node.inputs[0])
        fixed = disconnected_grad(matrix)
        sign, log = map(disconnected_grad, node.outputs)
        return [sign, log + (pt.linalg.inv(fixed).mT * (matrix - fixed)).sum(axis=(-2, -1))]

    return rebuilt([logp], rule)[0]


def with_gradient(
    stages: Sequence[Sequence[Variable]], inputs: Sequence[Variable]
) -> list[Variable]:
    """Return the sum of each stage's terms, then the gradient of the whole for each input."""
    forward = Simplifier()
    sums = forward([rearranged(terms, tiled=False) for terms in stages])
    (logp,) = forward([added([_where_finite(part) for part in sums])])
    backward = forward.continued(Backward())(derivatives(logp, inputs))
    return Simplifier(rule=quick_softplus)([*sums, *backward])


def _where_finite(total: Variable) -> Variable:
    """Drop the guards that can only make a sum infinite, as its gradient is then of no use."""

    @cache
    def strip(value: Variable) -> Variable:
        inputs = list(value.owner.inputs) if value.owner else []
        if (kept := guarded_branch(value)) and inputs[kept].type == value.type:
            return strip(inputs[kept])
        if isinstance(scalar_op(value), ps.Switch):
            new = [inputs[0], *map(strip, inputs[1:])]
        elif parts := summands(value):
            new = [strip(part) for _, part in parts]
        else:
            return value
        return value if new == inputs else value.owner.op(*new)

    return strip(total)


class Backward:
    """The `Simplifier` rule for a backward pass.

    A branch that was not taken has a zero cotangent, and may have an infinite derivative. So, as
    in PyTensor's compiled gradients, a switch to zero is applied after products and not before.
    """

    def __init__(self) -> None:
        self._folded: dict[Variable, list[Variable]] = {}

    def __call__(self, op: Any, inputs: list[Variable]) -> Variable | None:
        """Return a replacement for the Op's output, or None."""
        # The derivatives of special functions are loops, with an output for each running value.
        if not isinstance(op, Elemwise) or op.scalar_op.nout != 1:
            return None
        scalar = op.scalar_op
        if all(isinstance(v, Constant) for v in inputs):
            if not (isinstance(scalar, ps.Switch) or any(v in self._folded for v in inputs)):
                return None
            # Folding must not lose which zeros stand for a branch not taken.
            switch = op(*inputs) if isinstance(scalar, ps.Switch) else self._sunk(op, inputs)
            if switch is None:
                return None
            folded, *self._folded[folded] = Simplifier()([switch, *switch.owner.inputs])
            return folded
        sunk = self._sunk(op, inputs)
        return _without_broadcasts(op, inputs) if sunk is None else sunk

    def _sunk(self, op: Any, inputs: list[Variable]) -> Variable | None:
        if not isinstance(op.scalar_op, ps.Mul | ps.TrueDiv | ps.Neg):
            return None
        for i, v in enumerate(inputs if isinstance(op.scalar_op, ps.Mul) else inputs[:1]):
            parts = v.owner.inputs if isinstance(scalar_op(v), ps.Switch) else self._folded.get(v)
            for kept, other in ((1, 2), (2, 1)) if parts else ():
                if parts and equals(parts[other], 0):
                    product = op(*inputs[:i], parts[kept].astype(v.dtype), *inputs[i + 1 :])
                    zero = np.zeros((), product.dtype)
                    result = pt.switch(parts[0], *(product, zero)[:: other - kept])
                    return result if result.type == op(*inputs).type else None
        return None


def _without_broadcasts(op: Any, inputs: list[Variable]) -> Variable | None:
    """Spare the passes that fill a cotangent out to full size, or multiply by one."""
    if isinstance(op.scalar_op, ps.Second):
        model, value = inputs
        if isinstance(model, Constant) or static_size(model) is None:
            return None
        return op(pt.constant(np.zeros(model.type.shape, bool)), value)
    small = [_unfilled(v) for v in inputs]
    if isinstance(op.scalar_op, ps.Mul | ps.Add) and len(inputs) == 2:
        neutral = int(isinstance(op.scalar_op, ps.Mul))
        for value, other in (inputs, inputs[::-1]):
            if equals(other, neutral) and value.type == op(*inputs).type and static_size(value):
                return value
    if small == inputs:
        return None
    full, result = op(*inputs), op(*small)
    if static_size(full) is None:
        return None
    return pt.second(pt.constant(np.zeros(full.type.shape, bool)), result)


def _unfilled(value: Variable) -> Variable:
    if isinstance(scalar_op(value), ps.Second):
        return value.owner.inputs[1]
    if isinstance(value, Constant) and value.data.size > 1 and equals(value, value.data.flat[0]):
        return pt.constant(np.full((1,) * value.ndim, value.data.flat[0]))
    return value
