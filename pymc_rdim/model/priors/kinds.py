"""What kind of prior a model's variable has: the one place where priors are classified."""

from collections.abc import Sequence

import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_rdim.backend.graph import is_float, lower_dims
from pymc_rdim.model.priors import laws

FLAT = ("FlatRV", "HalfFlatRV")
_MULTIMODAL = ("MixtureRV", "InterpolatedRV", "HurdleRV")
# Each has its scale as its last parameter.
_LOCATION_SCALE = ("NormalRV", "MvNormalRV", "StudentTRV", "LaplaceRV", "CauchyRV", "LogNormalRV")


def _draw(rv: Variable) -> Variable:
    """Return the draw behind a model variable, looking through ``pymc.dims``."""
    if not hasattr(rv.type, "dims") or laws.has_own_logp(rv):
        return rv
    (lowered,) = lower_dims([rv])
    while not hasattr(lowered.owner.op, "ndim_supp"):
        lowered = lowered.owner.inputs[0]
    return lowered


def is_flat(rv: Variable) -> bool:
    """Say whether a prior is one of PyMC's improper ones."""
    return laws.kind(_draw(rv)) in FLAT


def is_handwritten(rv: Variable) -> bool:
    """Say whether a prior is a logp of the user's, which may have any shape and any integral."""
    return laws.has_own_logp(rv)


def is_foreign(rv: Variable) -> bool:
    """Say whether a prior's logp was written outside PyMC, and so may not check its support."""
    return is_handwritten(rv) or not type(rv.owner.op).__module__.startswith(("pymc.", "pytensor."))


def may_be_multimodal(rv: Variable) -> bool:
    """Say whether a prior is of a kind that can have several modes."""
    draw = _draw(rv)
    return laws.kind(draw) in _MULTIMODAL or laws.is_custom(draw.owner.op)


def is_bart(rv: Variable) -> bool:
    """Say whether a variable is a sum of trees from pymc-bart, whose logp is always zero."""
    return any(base.__name__ == "BARTRV" for base in type(rv.owner.op).__mro__)


def is_imputed(model: pm.Model, rv: Variable) -> bool:
    """Say whether a free variable is the missing entries of some data."""
    name = rv.name.removesuffix("_unobserved")
    return name != rv.name and any(v.name == f"{name}_observed" for v in model.observed_RVs)


def is_centred(model: pm.Model, rv: Variable) -> bool:
    """Say whether a prior has a location, and a scale that is itself sampled."""
    is_location_scale = laws.kind(rv) in _LOCATION_SCALE
    return is_location_scale and not set(model.free_RVs).isdisjoint(ancestors(rv.owner.inputs[-1:]))


def is_hierarchical(model: pm.Model, variables: Sequence[Variable]) -> bool:
    """Say whether an array among these value variables has another of them as a hyperparameter."""
    rvs = {model.values_to_rvs[variable] for variable in variables}
    return any(rv.ndim and not rvs.isdisjoint(laws.parents(model, rv)) for rv in rvs)


def counts_with_an_integer(model: pm.Model, rv: Variable) -> bool:
    """Say whether an integer's prior depends on another, which may then be its bound or total."""
    free = [parent for parent in laws.parents(model, rv) if parent in model.free_RVs]
    return not is_float(rv) and not all(map(is_float, free))
