"""The laws for which PyMC derives a density that is not theirs, though each part is sound."""

import numpy as np
from pytensor.graph.basic import Variable, equal_computations
from pytensor.graph.traversal import walk
from pytensor.tensor.elemwise import Elemwise

from pymc_rdim.backend.graph import is_float
from pymc_rdim.model.priors import laws
from pymc_rdim.model.priors.laws import fixed_value, kind, names

# These pass a part's logp on as it is, with no Jacobian and no distribution function.
_KEEP_POINT_MASSES = laws.REARRANGING | names(
    """AutoRegressiveRV CheckAndRaise CheckParameterValue CumOp EulerMaruyamaRV IfElse IncSubtensor
    MixtureRV Neg PartialObservedRV RandomWalkRV Scan HurdleRV"""
)
_FOLDS = names("Abs Sqr")
_KEEP_WHOLE = laws.REARRANGING | names("Abs Add Cast CumOp Maximum Minimum Mul Neg Sub Sum")


def is_misderived(law: Variable) -> bool:
    """Say whether the last step in making a law may spoil its density."""
    faults = (_transforms_a_point_mass, _adds_mass_to_density, _folds_a_vector, _splits_an_integer)
    return any(fault(law) for fault in faults)


def _transforms_a_point_mass(law: Variable) -> bool:
    """PyMC takes every real value for continuous, and so gives a point mass a Jacobian."""
    is_choice = kind(law) == "Switch" and not laws.is_random(law.owner.inputs[0])
    if kind(law) in _KEEP_POINT_MASSES or laws.is_derived(law) or is_choice:
        return False
    return any(is_float(part) and laws.has_point_mass(part) for part in laws.parts(law))


def _adds_mass_to_density(law: Variable) -> bool:
    """Say whether a mixture may add one component's point mass to another's density."""
    if kind(law) != "MixtureRV" or not is_float(law):
        return False
    parts = laws.parts(law)
    if all(kind(part) == "CensoredRV" for part in parts):
        bounds = [part.owner.inputs[1:] for part in parts]
        return not all(equal_computations(bounds[0], other) for other in bounds[1:])
    return len(parts) > 1 and any(map(laws.has_point_mass, parts))


def _folds_a_vector(law: Variable) -> bool:
    """PyMC adds the densities at x and −x, which for n dependent values are 2 of 2ⁿ orthants."""
    return kind(law) in _FOLDS and not all(map(_is_elementwise, laws.nested(law)))


def _is_elementwise(law: Variable) -> bool:
    op = law.owner.op
    is_univariate = getattr(op, "ndim_supp", None) == 0
    return is_univariate or isinstance(op, Elemwise) or kind(law) in laws.REARRANGING


def _splits_an_integer(law: Variable) -> bool:
    """Say whether a count has a bound that may be a fraction."""
    if kind(law) not in ("TruncatedRV", "Clip") or is_float(count := laws.parts(law)[0]):
        return False
    # PyMC knows a count, whose lower bound it must include, only by a signed dtype.
    return not count.dtype.startswith("int") or not all(map(_is_whole, law.owner.inputs[-2:]))


def _is_whole(value: Variable) -> bool:
    def passes_on(v: Variable) -> bool:
        return is_float(v) and v.owner is not None and kind(v) in _KEEP_WHOLE

    def is_whole_itself(v: Variable) -> bool:
        if not is_float(v) or (v.owner is not None and kind(v) in laws.ROUNDING):
            return True
        return (fixed := fixed_value(v)) is not None and bool(np.all(fixed == np.floor(fixed)))

    sources = walk([value], lambda v: laws.operands(v) if passes_on(v) else [])
    return is_whole_itself(value) or all(passes_on(v) or is_whole_itself(v) for v in sources)
