"""The integral of one variable's term: its distribution's constant, times its support mass."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from pymc_rdim.backend.graph import is_float
from pymc_rdim.model.priors import laws
from pymc_rdim.model.priors.laws import fixed_value, kind, steps_of
from pymc_rdim.normalising.constants import CONSTRAINED, Gap, log_constant
from pymc_rdim.normalising.support_mass import is_default, log_in_dtype, log_support_mass
from pymc_rdim.numerics import Array


def known_constant(model: pm.Model, rv: Variable, point: Mapping[str, Array]) -> float | Gap:
    """Return the log integral of a variable's term where its parameters are valid."""
    law, value = laws.law_of(model, rv), model.rvs_to_values[rv]
    steps, is_free = steps_of(model.rvs_to_transforms.get(rv)), rv in model.free_RVs
    shape = point[value.name].shape if is_free else np.shape(fixed_value(value))
    is_wrapper = kind(law) in ("MinibatchRandomVariable", "PartialObservedRV")
    bare = law.owner.inputs[0] if is_wrapper else laws.unwrapped(law)
    if _is_rescaled(law, shape):
        return Gap.UNKNOWN
    # PyMC gives a multivariate density whole to the observed part.
    if kind(law) == "PartialObservedRV" and bare.owner.op.ndim_supp:
        if is_free:
            return 0.0
        shape = np.shape(fixed_value(law.owner.inputs[1]))
    constant = log_constant(bare)
    if isinstance(constant, Gap):
        return Gap.UNKNOWN if constant is Gap.IMPROPER and not is_free else constant
    if constant:
        constant *= prod(shape[: bare.ndim - bare.owner.op.ndim_supp])
    if is_free:
        allowed = _log_allowed(law, bare, shape, steps)
        return allowed if isinstance(allowed, Gap) else constant + allowed
    is_cut = kind(law) == "PartialObservedRV" and _is_constrained(law)
    return Gap.UNKNOWN if steps or is_cut else constant


def _is_rescaled(law: Variable, shape: tuple[int, ...]) -> bool:
    """Say whether a ``total_size`` differs from the size of the data."""
    totals = map(
        fixed_value, law.owner.inputs[1:] if kind(law) == "MinibatchRandomVariable" else []
    )
    return any(total not in (None, n) for total, n in zip(totals, shape or [1], strict=False))


def _is_constrained(law: Variable) -> bool:
    return any(kind(part) in CONSTRAINED for part in laws.nested(law))


def _log_allowed(
    law: Variable, bare: Variable, shape: tuple[int, ...], steps: Sequence[Any]
) -> float | Gap:
    """Return a prior's log support mass, under its transforms or in its dtype."""
    if _is_constrained(law):
        is_on_surface = len(steps) == 1 and is_default(steps[0], bare)
        return 0.0 if is_on_surface else Gap.UNKNOWN
    is_real = is_float(law)
    allowed = log_support_mass(law, shape, steps) if is_real or steps else log_in_dtype(bare, shape)
    return Gap.RESTRICTED if allowed is None else allowed
