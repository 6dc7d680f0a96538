"""What a variable's distribution is made of, read from the graph that draws it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.simulator import SimulatorRV
from pymc.logprob.abstract import MeasurableOp
from pymc.util import UNSET
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, graph_inputs, toposort, walk
from pytensor.scan.op import Scan
from pytensor.tensor.random.op import RNGConsumerOp

from pymc_rdim.backend.graph import is_float, lower_dims, prepare
from pymc_rdim.compat import op_name

_PACKAGES = ("pymc", "pytensor", "pymc_extras")
ROUNDING = {"RoundHalfToEven", "RoundHalfAwayFromZero", "Floor", "Ceil", "Trunc", "Sign"}
# Operations whose every element is an element of an operand.
REARRANGING = frozenset(
    """AdvancedSubtensor AdvancedSubtensor1 Alloc DimShuffle ExtractDiag Identity Join MakeVector
    Repeat Reshape Second SpecifyShape Subtensor TensorFromXTensor Transpose ViewOp
    XTensorFromTensor""".split()  # noqa: SIM905
)


def parents(model: pm.Model, rv: Variable) -> list[Variable]:
    """Return the model's variables that a variable's parameters are computed from."""
    named = model.rvs_to_values
    return [v for v in ancestors(rv.owner.inputs, blockers=named) if v in named]


def law_of(model: pm.Model, rv: Variable) -> Variable:
    """Return a variable's draw given its parents, so that all that is random in it is its own.

    Each free parent is replaced by an input of the same name.
    """
    free = set(model.free_RVs)
    given = {v: v.type(v.name) if v in free else model.rvs_to_values[v] for v in parents(model, rv)}
    (law,) = _substituted([rv], given)
    # Lowering would replace a logp of the user's with the one that PyMC derives.
    if hasattr(law.type, "dims") and not any(map(has_own_logp, nested(law))):
        (law,) = lower_dims([law])
    return law


def _substituted(outputs: Sequence[Variable], given: Mapping[Variable, Variable]) -> list[Variable]:
    new = dict(given)
    for node in toposort(outputs, blockers=given):
        inputs = [new.get(v, v) for v in node.inputs]
        copy = Apply(node.op, inputs, [v.type() for v in node.outputs])
        for old, output in zip(node.outputs, copy.outputs, strict=True):
            new.setdefault(old, output)
    return [new.get(v, v) for v in outputs]


def kind(law: Variable) -> str:
    """Return the class name of the Op that makes a value, or "" for a third party's."""
    op = law.owner.op
    op = getattr(op, "scalar_op", getattr(op, "core_op", op))
    is_known = type(op).__module__.split(".")[0] in _PACKAGES and not is_custom(op)
    return op_name(op) if is_known else ""


def names(text: str, suffix: str = "") -> frozenset[str]:
    """Return a set of kinds. They go by name, as their modules differ between versions."""
    return frozenset(name + suffix for name in text.split())


def is_custom(op: Any) -> bool:
    """Say whether an Op draws a ``CustomDist``."""
    bases = {base.__name__ for base in type(op).__bases__}
    return bool(bases & {"CustomDistRV", "CustomSymbolicDistRV", "DimSymbolicRandomVariable"})


def is_derived(law: Variable) -> bool:
    """Say whether PyMC derives the density from the graph inside, as for ``CustomDist(dist=)``."""
    return getattr(law.owner.op, "inline_logprob", False)


def has_own_logp(law: Variable) -> bool:
    """Say whether this is a ``CustomDist`` whose ``logp`` the user wrote."""
    return is_custom(law.owner.op) and not is_derived(law)


def is_third_party(law: Variable) -> bool:
    """Say whether this is another package's distribution, with a logp of that package's."""
    op = getattr(law.owner.op, "core_op", law.owner.op)
    # PyMC makes a class for each CustomDist and Simulator, whose module is not its own.
    is_made = is_custom(law.owner.op) or isinstance(op, SimulatorRV)
    is_pymcs = is_made or type(op).__module__.startswith(("pymc.", "pytensor."))
    return is_draw(law) and not (is_pymcs or is_derived(law))


def is_draw(value: Variable) -> bool:
    """Say whether a value comes straight from a distribution."""
    return value.owner is not None and isinstance(value.owner.op, MeasurableOp | RNGConsumerOp)


def operands(value: Variable) -> list[Variable]:
    """Return the inputs whose values, and not only their shapes, make a value."""
    if value.owner is None or kind(value) in ("Shape", "Shape_i"):
        return []
    inputs = value.owner.inputs[1:] if kind(value) == "Second" else value.owner.inputs
    if isinstance(op := value.owner.op, Scan):
        inner = op.get_oinp_iinp_iout_oout_mappings()["inner_out_from_outer_out"][value.index]
        inputs = [*inputs, *(op.inner_outputs[i] for i in inner)]
    return [v for v in inputs if hasattr(v.type, "dtype")]


def is_random(value: Variable) -> bool:
    """Say whether any draw goes into a value."""
    return any(map(is_draw, walk([value], operands)))


def inside(law: Variable) -> Variable:
    """Return the graph that a symbolic distribution wraps, on the same inputs."""
    node = law.owner
    given = dict(zip(node.op.inner_inputs, node.inputs, strict=True))
    return _substituted([node.op.inner_outputs[law.index]], given)[0]


def parts(law: Variable) -> list[Variable]:
    """Return the random values that a law is directly made from, such as a mixture's components."""
    node = law.owner
    if kind(law) == "TruncatedRV":
        return [node.op.base_rv_op.make_node(*node.inputs[:-2]).default_output()]
    is_open = is_derived(law) or (has_own_logp(law) and hasattr(node.op, "inner_outputs"))
    return list(filter(is_random, [inside(law)] if is_open else operands(law)))


def nested(law: Variable) -> Iterator[Variable]:
    """Yield a law and its parts, to any depth."""
    return walk([law], parts)


def unwrapped(law: Variable) -> Variable:
    """Look through what only relabels a draw: a ``CustomDist`` around it, or a transposition."""
    is_label = kind(law) in ("DimShuffle", "Transpose", "SpecifyShape")
    if (is_label or (is_derived(law) and not kind(law))) and (found := parts(law)):
        return unwrapped(found[0])
    return law


def default_transform(law: Variable) -> Any:
    """Return the transform that PyMC gives a draw, which maps the real line onto its support."""
    model = pm.Model(model=None)
    model.create_value_var(law, default_transform=UNSET, transform=UNSET)
    return model.rvs_to_transforms[law]


def steps_of(transform: Any) -> list[Any]:
    """Return the transforms in a chain, from the variable's side to the sampler's."""
    if hasattr(transform, "transform_list"):
        return [step for link in transform.transform_list for step in steps_of(link)]
    return [] if transform is None else [transform]


def fixed_value(value: Variable) -> Any:
    """Evaluate part of a law to an array, or return None if it depends on a free variable."""
    if isinstance(value, Constant):
        return value.data
    if not all(isinstance(v, Constant | SharedVariable) for v in graph_inputs([value])):
        return None
    (value,) = prepare([value], {})
    return value.data if isinstance(value, Constant) else None


def has_point_mass(law: Variable) -> bool:
    """Say whether some single value has positive probability."""
    if not is_float(law) or not is_random(law):
        return True
    name, inputs = kind(law), law.owner.inputs
    if name in ROUNDING or name in ("DiracDeltaRV", "HurdleRV"):
        return True
    if name in ("Clip", "Maximum", "Minimum", "ScalarMaximum", "ScalarMinimum"):
        return any(has_point_mass(v) and not _is_infinite(v) for v in inputs)
    if name in ("Switch", "IfElse", "Join", "Concat", "MakeVector"):
        # The condition or the axis is not among the values.
        all_are_values = name in ("MakeVector", "Concat") or hasattr(law.owner.op, "axis")
        return any(map(has_point_mass, inputs if all_are_values else inputs[1:]))
    found = parts(law)
    if continuous := [v for v in found if is_float(v)]:
        return any(map(has_point_mass, continuous))
    return bool(found)


def _is_infinite(bound: Variable) -> bool:
    value = fixed_value(bound)
    return value is not None and bool(np.isinf(value).all())
