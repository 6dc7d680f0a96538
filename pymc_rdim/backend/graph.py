"""The few graph rewrites that a log density needs before it is vectorised.

PyTensor's full pipeline takes longer than sampling a small model does, so only its stabilising
rewrites are run, and only on terms that can overflow.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pymc.pytensorf import find_rng_nodes
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import FromFunctionOp, ViewOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.link.jax.ops import JAXOp
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc, AllocEmpty, MakeVector, ScalarFromTensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import All, Prod
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.tensor.type import TensorType

from pymc_rdim.backend.arrays.operations import elementwise, performer
from pymc_rdim.compat import SLogDet, is_lazy, types_follow_values

_SATURATING = ("Exp", "Expm1", "Sigmoid", "Erf", "Erfc", "Softplus", "Iv", "Ive", "Kve", "Prod")


def core_op(node: Apply) -> Any:
    """Return the node's Op, looking through ``Blockwise``."""
    return getattr(node.op, "core_op", node.op)


def is_opaque(op: Any) -> bool:
    """Say whether an Op runs code of the user's, whose calls are taken to be costly."""
    module = type(op).__module__
    is_ours = module.startswith(("pytensor.", "pymc.")) and ".ode." not in module
    is_ours |= module == "pymc_rdim.backend.batch_ops"
    return isinstance(op, FromFunctionOp | JAXOp) or not (is_ours or isinstance(op, HasInnerGraph))


def is_float(variable: Variable) -> bool:
    """Say whether a variable holds floating-point numbers."""
    return getattr(variable.type, "dtype", "").startswith("float")


def is_dense(variable: Variable) -> bool:
    """Say whether a variable is a plain tensor. PyTensor's sparse types are tensor types too."""
    return isinstance(variable.type, TensorType) and not hasattr(variable.type, "format")


def all_nodes(outputs: Iterable[Variable]) -> Iterator[Apply]:
    """Yield every node behind the outputs, those of inner graphs included."""
    for node in toposort(list(outputs)):
        yield node
        if isinstance(op := core_op(node), HasInnerGraph):
            yield from all_nodes(op.inner_outputs)


def calls_user_code(outputs: Iterable[Variable]) -> bool:
    """Say whether any Op behind the outputs is opaque."""
    return any(is_opaque(core_op(node)) for node in all_nodes(outputs))


def shared_inputs(outputs: Sequence[Variable]) -> list[SharedVariable]:
    """Return the shared tensors behind the outputs: the data that ``pm.set_data`` can change."""
    found = (v for v in graph_inputs(outputs) if isinstance(v, SharedVariable))
    return [v for v in found if hasattr(v.type, "dtype")]


def scalar_op(variable: Variable) -> Any:
    """Return the scalar Op that made an elementwise result, or None."""
    return getattr(variable.owner.op, "scalar_op", None) if is_made_by(variable, Elemwise) else None


def is_made_by(variable: Variable, op_type: Any) -> bool:
    """Say whether the variable is the output of an Op of this type."""
    return variable.owner is not None and isinstance(variable.owner.op, op_type)


def is_lookup(variable: Variable) -> bool:
    """Say whether the variable is ``x[indices]``, with integers that index the first axis."""
    op, inputs = (variable.owner.op, variable.owner.inputs) if variable.owner else (None, [])
    is_indexing = type(op).__name__.startswith("AdvancedSubtensor") and len(inputs) == 2
    return is_indexing and len(getattr(op, "idx_list", [0])) == 1 and "int" in inputs[1].dtype


def static_size(variable: Variable) -> int | None:
    """Return the number of elements, if the type fixes it."""
    shape = variable.type.shape
    return None if None in shape else int(np.prod(shape))


def equals(value: Variable, number: Any) -> bool:
    """Say whether the variable is a constant with this number throughout."""
    return isinstance(value, Constant) and bool(np.all(value.data == number))


def constant(like: Variable, value: Any) -> Constant:
    """Wrap a value, uncopied, in a constant that can stand for ``like``."""
    if is_dense(like) or hasattr(like.type, "dims"):
        value = np.asarray(value, dtype=like.type.dtype)
        return TensorType(like.type.dtype, value.shape).make_constant(value)
    return like.type.make_constant(value)


def rebuilt(
    outputs: Sequence[Variable],
    rule: Callable[
        [Apply, Callable[[Variable], Variable]], Sequence[Variable] | None
    ] = lambda node, new: None,
    swaps: Mapping[Variable, Variable] | None = None,
) -> list[Variable]:
    """Make the swaps, replace the nodes for which ``rule`` gives outputs, and change nothing else.

    The rule gets a node, and a function from each earlier variable to its replacement.
    """
    changed = dict(swaps or {})

    def new(variable: Variable) -> Variable:
        return changed.get(variable, variable)

    for node in toposort(outputs, blockers=list(changed)):
        results = rule(node, new)
        if results is None and any(new(v) is not v for v in node.inputs):
            results = node.clone_with_new_inputs(list(map(new, node.inputs)), strict=False).outputs
        for old, result in zip(node.outputs, results or node.outputs, strict=True):
            changed.setdefault(old, result)
    return list(map(new, outputs))


class Simplifier:
    """Rebuilds graphs with constants folded, duplicates merged and inner graphs inlined.

    Parameters
    ----------
    replacements : mapping
        Variables to swap on the way.
    rule : callable, optional
        Given an Op and its rebuilt inputs, returns a replacement for its output, or None.
    keep_symbolic : bool
        Leave PyTensor's own named graphs whole, for its stabilising rewrites to recognise.
    """

    def __init__(
        self,
        replacements: Mapping[Variable, Variable] | None = None,
        rule: Callable[[Any, list[Variable]], Variable | None] = lambda op, inputs: None,
        keep_symbolic: bool = False,
    ) -> None:
        self._keep_symbolic = keep_symbolic
        self._new = dict(replacements or {})
        self._rule = rule
        self._merged: dict[Any, Sequence[Variable]] = {}

    def __call__(self, outputs: Sequence[Variable]) -> list[Variable]:
        """Return the simplified outputs."""
        for node in toposort(outputs, blockers=self._new):
            inputs = [self._new.get(v, v) for v in node.inputs]
            key = (node.op, *map(_identity, inputs))
            if key not in self._merged:
                self._merged[key] = self._rebuild(node, inputs)
            for old, new in zip(node.outputs, self._merged[key], strict=True):
                self._new.setdefault(old, new)
        return [self._new.get(v, v) for v in outputs]

    def continued(self, rule: Callable[[Any, list[Variable]], Variable | None]) -> "Simplifier":
        """Switch to another rule, for the nodes that have not yet been seen."""
        self._rule = rule
        return self

    def _rebuild(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        op = node.op
        if isinstance(op, OpFromGraph) and not (self._keep_symbolic and _is_symbolic(op)):
            inner = Simplifier(dict(zip(op.inner_inputs, inputs, strict=True)), self._rule)
            return inner(op.inner_outputs)
        replacement = self._rule(op, inputs)
        if replacement is None:
            replacement = _shortcut(op, inputs)
        if replacement is not None:
            return [replacement] if replacement in inputs else self([replacement])
        return _folded(node, inputs) or self._remade(node, inputs)

    def _remade(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        op = node.op
        # Remaking a node passes static shapes on, but these Ops insist on their input types.
        if isinstance(op, Scan) or is_opaque(op):
            inputs = [_retyped(old, new) for old, new in zip(node.inputs, inputs, strict=True)]
        pairs = list(zip(node.inputs, inputs, strict=True))
        if all(old is new for old, new in pairs) and type(node) is Apply:
            return node.outputs
        if types_follow_values(op) or any(a.type != b.type for a, b in pairs):
            outputs = op.make_node(*inputs).outputs
        else:
            outputs = Apply(op, inputs, [v.type() for v in node.outputs]).outputs
        self._new.update(zip(outputs, outputs, strict=True))
        return outputs


def _is_symbolic(op: Any) -> bool:
    return type(op).__name__ in ("Softmax", "LogSoftmax", "LogSumExp", "LogAddExp")


def _retyped(old: Variable, new: Variable) -> Variable:
    if isinstance(new, Constant) and is_dense(old):
        return new if old.type.in_same_class(new.type) else old.type.make_constant(new.data)
    return new


def _identity(variable: Variable) -> Any:
    data = getattr(variable, "data", None)
    if isinstance(data, np.ndarray | np.generic) and data.size == 1:
        return variable.type, data.tobytes()
    return variable


def _folded(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
    """Return a node's outputs as constants, if its inputs are constant."""
    if is_lazy(node.op) or _is_symbolic(node.op):
        return None
    if all(isinstance(v, Constant) for v in inputs):
        # A branch that is never taken need not be defined; any other raises when it is run.
        with suppress(IndexError, AssertionError, np.linalg.LinAlgError):
            values = _computed(node, [v.data for v in inputs])
            return [constant(v, value) for v, value in zip(node.outputs, values, strict=True)]
    return None


def _computed(node: Apply, values: list[Any]) -> Sequence[Any]:
    if isinstance(node.op, AllocEmpty):
        return [np.zeros([int(length) for length in values], node.op.dtype)]
    with np.errstate(all="ignore"):
        if isinstance(node.op, Elemwise):
            return elementwise(node)(*values)
        return performer(node)(*values)


def _shortcut(op: Any, inputs: list[Variable]) -> Variable | None:
    """Drop work whose result is known from types and constants alone."""
    scalar = op.scalar_op if isinstance(op, Elemwise) else None
    if isinstance(op, Shape | Shape_i | SpecifyShape):
        return _of_known_shape(op, inputs[0])
    if isinstance(op, Alloc) or isinstance(scalar, ps.Second):
        return _filled(op(*inputs), inputs[0 if isinstance(op, Alloc) else 1])
    if type(getattr(op, "core_op", op)).__name__ == "Dot":
        return _product_in_one_dtype(op, inputs)
    if isinstance(scalar, ps.Log) and isinstance(scalar_op(inputs[0]), ps.Exp):
        exponent = inputs[0].owner.inputs[0]
        return exponent if exponent.dtype == inputs[0].dtype else None
    if isinstance(scalar, ps.Log | ps.Sign) and is_float(inputs[0]):
        return _of_determinant(scalar, inputs[0])
    if isinstance(scalar, ps.Switch):
        return _only_branch(op, *inputs)
    return _unchanged(op, inputs)


def _unchanged(op: Any, inputs: list[Variable]) -> Variable | None:
    """Skip an Op that does nothing to these inputs."""
    # PyTensor's note that a matrix is, say, triangular. Older versions have no such class.
    if isinstance(op, ViewOp) or type(op).__name__ == "SpecifyAssumptions":
        return inputs[0]
    if isinstance(op, CheckAndRaise) and all(map(_always, inputs[1:])):
        return inputs[0]
    if isinstance(op, CAReduce) and not inputs[0].ndim:  # PyTensor allows scalar.sum(axis=-1).
        return inputs[0].astype(op(*inputs).dtype)
    if isinstance(op, DimShuffle) and is_made_by(inputs[0], DimShuffle):
        inner = inputs[0].owner
        order = [axis if axis == "x" else inner.op.new_order[axis] for axis in op.new_order]
        return inner.inputs[0] if order == list(range(inner.inputs[0].ndim)) else None
    return None


def _of_known_shape(op: Any, value: Variable) -> Variable | None:
    shape = value.type.shape
    if isinstance(op, Shape_i):
        return None if shape[op.i] is None else pt.constant(np.int64(shape[op.i]))
    if None in shape:
        return None
    return value if isinstance(op, SpecifyShape) else pt.constant(np.array(shape, dtype="int64"))


def _filled(result: Variable, value: Variable) -> Variable | None:
    """Return a constant for a tensor that is filled with one, or the value if it already fits."""
    if static_size(result) is not None and isinstance(value, Constant):
        return constant(result, np.broadcast_to(value.data, result.type.shape).copy())
    return value if static_size(value) and value.type == result.type else None


def _product_in_one_dtype(op: Any, inputs: list[Variable]) -> Variable | None:
    """Cast Dot's operands, which it leaves as they are: later arithmetic on a uint8 would wrap."""
    if not all(map(is_dense, inputs)):
        return None
    dtype = np.result_type(*(v.dtype for v in inputs)).name
    is_mixed = "float" in dtype and inputs[0].dtype != inputs[1].dtype
    return op(*(v.astype(dtype) for v in inputs)) if is_mixed else None


def _only_branch(
    op: Any, condition: Variable, if_true: Variable, if_false: Variable
) -> Variable | None:
    if not isinstance(condition, Constant) or (condition.data.any() and not condition.data.all()):
        return None
    chosen = if_true if condition.data.all() else if_false
    return chosen if chosen.type == op(condition, if_true, if_false).type else None


def _of_determinant(op: Any, value: Variable) -> Variable | None:
    """Take the sign or the log of a determinant without forming it, as it soon underflows."""
    is_absolute = isinstance(op, ps.Log) and isinstance(scalar_op(value), ps.Abs)
    node = (value.owner.inputs[0] if is_absolute else value).owner
    if node is None or type(core_op(node)).__name__ != "Det" or "complex" in node.inputs[0].dtype:
        return None
    sign, log = (v.astype(value.dtype) for v in Blockwise(SLogDet())(node.inputs[0]))
    if isinstance(op, ps.Sign):
        return sign
    return log if is_absolute else pt.switch(sign < 0, np.array(np.nan, log.dtype), log)


def _always(condition: Variable) -> bool:
    """Say whether a condition is constant, or bounds an exponential or a sigmoid trivially."""
    if isinstance(condition, Constant):
        return bool(np.all(condition.data))
    comparison = scalar_op(condition)
    if not isinstance(comparison, ps.GE | ps.LE):
        return False
    value, bound = condition.owner.inputs
    if not isinstance(bound, Constant):
        return False
    if isinstance(comparison, ps.GE):
        return isinstance(scalar_op(value), ps.Exp | ps.Sigmoid) and bool(np.all(bound.data <= 0))
    return isinstance(scalar_op(value), ps.Sigmoid) and bool(np.all(bound.data >= 1))


def _conjuncts(condition: Variable) -> list[Variable]:
    """Split a condition into tensors that must each be true everywhere."""
    if is_made_by(condition, ScalarFromTensor | All | MakeVector | DimShuffle):
        return [part for v in condition.owner.inputs for part in _conjuncts(v)]
    return [] if _always(condition) else [pt.as_tensor(condition)]


def _guarded(value: Variable, conditions: Sequence[Variable], summed: bool) -> Variable:
    """Replace a parameter check by −inf, which unlike the check holds for each row of a batch."""
    for part in (part for condition in conditions for part in _conjuncts(condition)):
        # In a value that is only summed, one failing element is as good as all.
        aligned = summed and static_size(value) is not None and part.type.shape == value.type.shape
        test = part if aligned else part.squeeze() if static_size(part) == 1 else part.all()
        value = pt.switch(test, value, np.array(-np.inf, value.dtype))
    return value


def _can_overflow(term: Variable, harmless: Sequence[Variable]) -> bool:
    return any(
        "Softmax" in type(node.op).__name__
        or (
            type(node.op if isinstance(node.op, Prod) else scalar_op(node.outputs[0])).__name__
            in _SATURATING
            and node.inputs[0] not in harmless
        )
        for node in toposort([term])
    )


def prepare(
    outputs: Sequence[Variable],
    replacements: Mapping[Variable, Variable],
    *,
    check_bounds: bool = True,
    summed: bool = False,
    harmless: Sequence[Sequence[Variable]] = (),
) -> list[Variable]:
    """Make graphs ready to vectorise, with shared data frozen at its present value.

    Parameters
    ----------
    outputs : sequence of Variable
    replacements : mapping
        From the inputs to tensors with static shapes.
    check_bounds : bool
        Whether failed parameter checks give −inf, or are dropped.
    summed : bool
        Whether the outputs are terms of a log density.
    harmless : sequence of sequences of Variable
        For each output, new inputs whose exponential or sigmoid needs no stabilising, because it
        is the user's own variable.
    """
    outputs = lower_dims(outputs)
    data = {v: constant(v, v.get_value(borrow=True)) for v in shared_inputs(outputs)}

    def drop(op: Any, inputs: list[Variable]) -> Variable | None:
        # After lowering, the only casts left are on inputs, which are now plain tensors.
        if type(op).__name__ == "TensorFromXTensor":
            return (
                constant(inputs[0], inputs[0].data)
                if isinstance(inputs[0], Constant)
                else inputs[0]
            )
        return inputs[0] if not check_bounds and is_soft_check(op) else None

    outputs = Simplifier(data | dict(replacements), drop, keep_symbolic=True)(outputs)
    risky = [i for i, v in enumerate(outputs) if _can_overflow(v, harmless[i] if harmless else ())]
    if risky:
        # Without a compiler, folding constants cannot start a C build.
        with pytensor.config.change_flags(cxx=""):
            canonical = _rewritten([outputs[i] for i in risky], "canonicalize")
            stable = _rewritten(
                Simplifier(rule=_negation, keep_symbolic=True)(canonical), "stabilize"
            )
        for i, variable in zip(risky, stable, strict=True):
            outputs[i] = variable
    if summed:
        outputs = [
            _guarded(v.owner.inputs[0], v.owner.inputs[1:], summed=True)
            if v.owner and is_soft_check(v.owner.op)
            else v
            for v in outputs
        ]
    return Simplifier(rule=_batchable)(outputs)


def lower_dims(outputs: Sequence[Variable]) -> list[Variable]:
    """Restate ``pymc.dims`` graphs with plain tensors."""
    outputs = [v.values if hasattr(v.type, "dims") else v for v in outputs]
    has_dims = any("xtensor" in type(node.op).__module__ for node in toposort(outputs))
    return _rewritten(rebuilt(outputs, _without_view), "lower_xtensor") if has_dims else outputs


def _without_view(node: Apply, new: Callable[[Variable], Variable]) -> list[Variable] | None:
    """Drop the view that names a ``Deterministic``, which lowering would leave with its dims."""
    return [new(node.inputs[0])] if isinstance(node.op, ViewOp) else None


def substituted(
    outputs: Sequence[Variable], symbols: Mapping[Variable, Variable]
) -> list[Variable]:
    """Swap the inputs for plain tensors, and rewrite nothing."""
    outputs = lower_dims(outputs)
    casts = (n for n in toposort(outputs) if type(n.op).__name__ == "TensorFromXTensor")
    swaps = {n.outputs[0]: symbols[n.inputs[0]] for n in casts if n.inputs[0] in symbols}
    swaps |= {old: new for old, new in symbols.items() if is_dense(old)}
    return rebuilt(outputs, swaps=swaps)


def without_shape_draws(graph: Variable) -> Variable:
    """Drop any random variable that a graph uses only for its shape."""
    if not find_rng_nodes([graph]):
        return graph
    with pytensor.config.change_flags(cxx=""):
        return _rewritten([graph], "ShapeOpt", "canonicalize")[0]


def _rewritten(outputs: list[Variable], *passes: str) -> list[Variable]:
    graph = FunctionGraph(outputs=outputs, clone=True, copy_inputs=False, copy_orphans=False)
    return list(rewrite_graph(graph, include=passes, exclude=("scan",)).outputs)


def _negation(op: Any, inputs: list[Variable]) -> Variable | None:
    """Write −1·x as −x, the only form that some stabilising patterns match."""
    if isinstance(getattr(op, "scalar_op", None), ps.Mul) and len(inputs) == 2:
        factor, value = inputs
        if isinstance(factor, Constant) and factor.data.size == 1 and factor.data.item() == -1:
            return -value if value.type == op(*inputs).type else None
    return None


def is_soft_check(op: Any) -> bool:
    """Say whether an Op is a parameter check that PyMC turns into −inf."""
    return isinstance(op, CheckParameterValue) and op.can_be_replaced_by_ninf


def _batchable(op: Any, inputs: list[Variable]) -> Variable | None:
    return _guarded(inputs[0], inputs[1:], summed=False) if is_soft_check(op) else None
