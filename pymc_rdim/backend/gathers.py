"""Undoing a Python loop: many slices of a few tensors, joined again, are one look-up."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import walk

from pymc_rdim.backend.graph import Simplifier, constant, is_float, static_size
from pymc_rdim.backend.linear import Role, role_of

LEAST_PARTS = 4  # Fewer are as quick to join as to look up.


def gathered(op: Any, inputs: list[Variable]) -> Variable | None:
    """Do so, as a `Simplifier` rule. Each slice's gradient would fill a whole tensor."""
    if role_of(op) is not Role.JOINS or len(inputs) < LEAST_PARTS:
        return None
    joined = op(*inputs)
    sources = [v for v in walk([joined], _copied) if not _copied(v)]
    sizes = [static_size(v) or 0 for v in sources]
    if joined in sources or 2 * len(sources) > len(inputs) or not all(sizes):
        return None
    places = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    swaps = {v: constant(v, p.reshape(v.type.shape)) for v, p in zip(sources, places, strict=True)}
    (index,) = Simplifier(swaps)([joined])
    flat, index = pt.concatenate([v.ravel() for v in sources]), index.data.astype(int)
    if np.array_equal(index.ravel(), np.arange(sum(sizes))):
        return (sources[0] if len(sources) == 1 else flat).reshape(index.shape).astype(joined.dtype)
    return flat[index.ravel()].reshape(index.shape).astype(joined.dtype)


def _copied(variable: Variable) -> list[Variable]:
    """Return the floating-point tensors of which a variable is a fixed selection."""
    node = variable.owner
    if node is None or not role_of(node.op) & Role.COPIES:
        return []
    floats = [v for v in node.inputs if is_float(v)]
    return floats if all(isinstance(v, Constant) or v in floats for v in node.inputs) else []
