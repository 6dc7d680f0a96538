"""Which Ops are linear, and how a sum is opened into its parts."""

from enum import Flag, auto
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum

from pymc_rdim.backend.graph import equals, is_made_by, scalar_op


class Role(Flag):
    """What a linear Op does with the elements of its floating-point inputs."""

    NOT_LINEAR = 0
    ARRANGES = auto()  # Keeps each element of its first input, once.
    JOINS = auto()  # Keeps each element of every input, once.
    SELECTS = auto()  # May drop or repeat elements.
    ADDS = auto()  # Adds each element into one result.
    SCATTERS = auto()  # Adds elements into any number of results, and may leave zeros.
    SUBTRACTS = auto()
    CONVERTS = auto()  # Changes the type, which may round.
    CHECKS = auto()  # Returns its first input, if the others are true.

    COPIES = ARRANGES | JOINS | SELECTS  # Every result is one of the elements.
    NEVER_CANCELS = COPIES | ADDS | SCATTERS  # Every coefficient is positive or zero.


# By name, because these Ops move between modules.
_NAMES = {
    Role.ARRANGES: "DimShuffle Reshape SpecifyShape ViewOp Identity",
    Role.JOINS: "Join MakeVector",
    Role.SELECTS: "Subtensor AdvancedSubtensor AdvancedSubtensor1 Split Alloc ExtractDiag Repeat",
    Role.ADDS: "Add Sum",
    Role.SCATTERS: "IncSubtensor AdvancedIncSubtensor AdvancedIncSubtensor1 AllocDiag CumOp",
    Role.SUBTRACTS: "Sub Neg",
    Role.CONVERTS: "Cast TensorFromScalar ScalarFromTensor",
    Role.CHECKS: "CheckAndRaise Assert CheckParameterValue",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}


def name_of(op: Any) -> str:
    """Return the name of an Op's class, or that of the scalar Op which it applies elementwise."""
    return type(op.scalar_op if isinstance(op, Elemwise) else op).__name__


def role_of(op: Any) -> Role:
    """Say in which way an Op is linear, if it is."""
    if name_of(op) == "CumOp" and op.mode != "add":
        return Role.NOT_LINEAR
    return _ROLES.get(name_of(op), Role.NOT_LINEAR)


def summands(value: Variable) -> list[tuple[int, Variable]]:
    """Return the signs and the tensors that were added up to make a value; none if it is no sum.

    An elementwise sum may broadcast them, and so count an element several times.
    """
    op = scalar_op(value)
    if isinstance(op, ps.Neg):
        return [(-1, value.owner.inputs[0])]
    if isinstance(op, ps.Sub):
        return list(zip((1, -1), value.owner.inputs, strict=True))
    if isinstance(op, ps.Add) or is_made_by(value, Sum | DimShuffle):
        return [(1, part) for part in value.owner.inputs]
    return []


def guarded_branch(value: Variable) -> int | None:
    """Return which input of a switch is its result, if the other branch is −inf."""
    if isinstance(scalar_op(value), ps.Switch):
        for kept, other in ((1, 2), (2, 1)):
            if equals(value.owner.inputs[other], -np.inf):
                return kept
    return None
