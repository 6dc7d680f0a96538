"""Noisy black boxes in a graph: where their seeds come from, and which uses stay unbiased.

A call's seed is a hash of the whole flat vector. Trials are distinct, even of integers, which are
held as reals, so each has a fresh estimate; and one point always has the same estimate, so a state
keeps its own, and whatever evaluates a point again to check it sees no change.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import DimShuffle

from pymc_rdim.backend.graph import all_nodes, core_op, equals, is_made_by, rebuilt, scalar_op
from pymc_rdim.backend.linear import Role, role_of, summands
from pymc_rdim.backend.opaque import LEAST_KEY, BlackBox
from pymc_rdim.errors import ModelError
from pymc_rdim.numerics import Array

CALL_BITS = 32  # The low bits of a seed number one Op's calls, and those above number the Ops.


def noisy_boxes(graphs: Sequence[Variable]) -> list[BlackBox]:
    """Return the noisy Ops behind some graphs."""
    return [core_op(node) for node in all_nodes(graphs) if _is_noisy(node)]


def _is_noisy(node: Apply) -> bool:
    return isinstance(op := core_op(node), BlackBox) and op.noisy


class Keys:
    """An extra input of a model's graphs, from which each noisy call takes a seed of its own."""

    def __init__(self) -> None:
        self.symbol = pt.lscalar("noise key")
        self._numbers: dict[BlackBox, int] = {}

    def inserted(self, graphs: Sequence[Variable]) -> list[Variable]:
        """Add the key to the last input of each noisy Op, which numbers that Op's calls."""

        def rule(node: Apply, new: Callable[[Variable], Variable]) -> list[Variable] | None:
            if not _is_noisy(node):
                return None
            number = self._numbers.setdefault(core_op(node), len(self._numbers))
            *arguments, index = map(new, node.inputs)
            key = index + self.symbol + np.int64(number << CALL_BITS)
            return list(node.op.make_node(*arguments, key).outputs)

        return rebuilt(graphs, rule)

    @staticmethod
    def of(x: Array) -> Array:
        """Return the key of each row."""
        hashes = b"".join(hashlib.sha256(row.tobytes()).digest()[:8] for row in x)
        return np.frombuffer(hashes, "<i8") % LEAST_KEY + LEAST_KEY


def refuse_biased(terms: Mapping[Variable, Variable]) -> None:
    """Raise unless every noisy result is added into the log density once, and only added."""
    uses = Counter[BlackBox]()
    for factor, term in terms.items():
        carried: dict[Variable, list[BlackBox]] = {}
        for node in toposort([term]):
            if type(node.op).__name__ in ("Shape", "Shape_i"):
                continue
            boxes = [box for v in node.inputs for box in carried.get(v, [])]
            spoiled = [
                box
                for i, v in enumerate(node.inputs)
                if v in carried and not _adds(node, i)
                for box in carried[v]
            ]
            if hasattr(core_op(node), "inner_outputs"):
                spoiled += noisy_boxes(core_op(node).inner_outputs)
            if spoiled:
                raise _biased(spoiled[0], f"passes through {node.op} in {factor.name!r}")
            if _is_noisy(node):
                boxes.append(core_op(node))
            if boxes:
                carried[node.outputs[0]] = boxes
        uses.update(carried.get(term, []))
        for box in (box for box, count in uses.items() if count > 1):
            raise _biased(box, f"is counted more than once, with {factor.name!r}")


def is_only_added(terms: Sequence[Variable], results: Sequence[Variable]) -> bool:
    """Say whether the terms do nothing with these results but add them."""
    carried = set(results)
    for node in toposort(terms):
        for position in (i for i, v in enumerate(node.inputs) if v in carried):
            if not _adds(node, position):
                return False
            carried.update(node.outputs)
    return True


def _adds(node: Apply, position: int) -> bool:
    """Say whether each element of one input enters the sum of the output once, times one."""
    op = scalar_op(node.outputs[0])
    if op and node.inputs[position].type.broadcastable != node.outputs[0].type.broadcastable:
        return False
    if isinstance(op, ps.Mul):
        others = [v for i, v in enumerate(node.inputs) if i != position]
        return all(equals(v.owner.inputs[0] if is_made_by(v, DimShuffle) else v, 1) for v in others)
    if isinstance(op, ps.Switch):
        return position > 0
    if signed := summands(node.outputs[0]):
        return signed[position][0] > 0
    role = role_of(node.op)
    return role is Role.JOINS or (role in (Role.ARRANGES, Role.CHECKS) and position == 0)


def _biased(box: BlackBox, use: str) -> ModelError:
    return ModelError(
        f"The noisy result of {box} {use}, which would bias the posterior. Only add it into the "
        "log density, once, as in pm.Potential('likelihood', result), and do any other arithmetic "
        "inside the function, so that it returns the log of an unbiased estimate."
    )


def refuse_step(boxes: Sequence[BlackBox], what: str) -> None:
    """Raise if a model with these noisy Ops is to be sampled in a way that keeps no estimate."""
    if boxes:
        raise ModelError(
            f"{boxes[0]} is noisy, so {what} would be biased: the state must keep its estimate. "
            "Give all the variables to one RejectionIndependenceMH, or use pymc_rdim.sample."
        )
