"""The integral of the prior as ``model.logp()`` has it, which the evidence must be divided by."""

from dataclasses import dataclass
from math import lgamma
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.transforms import Ordered, _default_transform
from pymc.logprob.transforms import LogTransform
from pymc.pytensorf import find_rng_nodes
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors

from pymc_rdim.backend.graph import prepare
from pymc_rdim.errors import ImproperPosteriorError, ModelError
from pymc_rdim.fitting.envelope import MAX_JOINT_SIZE
from pymc_rdim.fitting.fit import fit_joint
from pymc_rdim.model.problem import as_problem
from pymc_rdim.model.reference import distribution_of, family, is_flat, is_handwritten
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import log_sum_exp

# PyMC leaves out, or in some versions mistakes, these distributions' constants.
UNNORMALISED = ("LKJCorr", "_LKJCholeskyCov", "CAR", "ICAR", "Wishart")
WANTED_ERROR = 0.002


@dataclass(frozen=True)
class PriorMass:
    """The log of the integral and its Monte Carlo error; NaN if it is infinite or out of reach."""

    log_mass: float = 0.0
    mcse: float = 0.0
    improper: tuple[str, ...] = ()


def prior_mass(target: Target) -> PriorMass:
    """Find the integral: in closed form where one is known, otherwise by importance sampling."""
    model = target.model
    improper = [variable for variable in target.variables if is_flat(target, variable)]
    if improper:
        return PriorMass(np.nan, np.nan, tuple(model.values_to_rvs[v].name for v in improper))
    known, unknown = {}, []
    for variable in target.variables:
        rv, transform = model.values_to_rvs[variable], target.transform(variable)
        dist = distribution_of(rv)
        steps = [t for t in getattr(transform, "transform_list", [transform]) if t is not None]
        added = [t for t in steps if not _is_default(t, rv)]
        if not added and (log_mass := _of_lkj_cholesky(dist)) is not None:
            known[rv] = log_mass
        elif family(target, variable).startswith(UNNORMALISED) or is_handwritten(target, variable):
            unknown.append(rv)
        elif len(added) == 1 and _orders_exchangeable(added[0], dist):
            *batch, length = target.point[variable.name].shape
            known[rv] = -np.prod(batch) * lgamma(length + 1)
        elif added:
            unknown.append(rv)
    involved = [rv for rv in model.free_RVs if rv in set(ancestors(unknown))]
    exact = float(sum(value for rv, value in known.items() if rv not in involved))
    if not involved:
        return PriorMass(exact)
    try:
        log_mass, mcse = _estimate(model, involved, target.point)
    except ImproperPosteriorError:
        return PriorMass(np.nan, np.nan, tuple(rv.name for rv in unknown))
    except ModelError:
        return PriorMass(np.nan, np.nan)
    return PriorMass(exact + log_mass, mcse)


def _is_default(transform: Any, rv: Variable) -> bool:
    if hasattr(rv.type, "dims"):
        # pymc.dims names its transforms as the defaults are named.
        inner = distribution_of(rv)
        return transform.name == getattr(_default_transform(inner.owner.op, inner), "name", None)
    default = _default_transform(rv.owner.op, rv)
    # Two interval transforms are the same if the same code finds their bounds.
    codes = [getattr(getattr(t, "args_fn", None), "__code__", None) for t in (transform, default)]
    return type(transform) is type(default) and codes[0] == codes[1]


def _of_lkj_cholesky(dist: Variable) -> float | None:
    """Compare PyMC's density at the identity with that of Lewandowski and others (2009)."""
    if not type(dist.owner.op).__name__.startswith("_LKJCholeskyCov"):
        return None
    *parameters, scales = dist.owner.op.dist_params(dist.owner)
    transform = _default_transform(scales.owner.op, scales)
    if not isinstance(transform, LogTransform) or isinstance(scales.owner.op, pm.HalfFlat.rv_type):
        return None
    if find_rng_nodes(parameters):
        return None
    n, eta = (value.data.item() for value in prepare(parameters, {}))
    unit = pm.LKJCholeskyCov.dist(
        n=n, eta=eta, sd_dist=pm.Exponential.dist(1.0), compute_corr=False
    )
    (at_identity,) = prepare([pm.logp(unit, np.eye(n)[np.tril_indices(n)])], {})
    log_volume = sum(
        k / 2 * np.log(np.pi) + lgamma(eta + (n - 1 - k) / 2) - lgamma(eta + (n - 1) / 2)
        for k in range(1, n)
    )
    return float(at_identity.data + n + log_volume)


def _orders_exchangeable(transform: Any, dist: Variable) -> bool:
    op = dist.owner.op
    if not isinstance(transform, Ordered) or transform.positive or getattr(op, "ndim_supp", 1):
        return False
    return hasattr(op, "dist_params") and all(
        map(_is_shared_by_last_axis, op.dist_params(dist.owner))
    )


def _is_shared_by_last_axis(parameter: Variable) -> bool:
    if parameter.type.shape[-1:] in ((), (1,)):
        return True
    if any(v.owner and hasattr(v.owner.op, "ndim_supp") for v in ancestors([parameter])):
        return False
    (value,) = prepare([parameter], {})
    return isinstance(value, Constant) and bool((value.data == value.data[..., :1]).all())


def _estimate(model: pm.Model, rvs: list[Variable], point: dict[str, Any]) -> tuple[float, float]:
    prior = Target(model, [model.rvs_to_values[rv] for rv in rvs], point, factors=rvs)
    if prior.space.size > MAX_JOINT_SIZE / 2 or prior.is_opaque:
        return np.nan, np.nan
    rng = np.random.default_rng(0)
    refinement, _ = fit_joint(as_problem(prior), rng)
    problem, density, ratios = refinement.problem, refinement.density, np.empty(0)
    for _ in range(8):
        x = problem.space.rounded(density.sample(rng, 20_000))
        ratios = np.r_[ratios, np.fmax(problem.log_density(x) - density.log_density(x), -np.inf)]
        log_mass = float(log_sum_exp(ratios) - np.log(len(ratios)))
        mcse = float(np.exp(ratios - log_mass).std() / np.sqrt(len(ratios)))
        if mcse < WANTED_ERROR:
            break
    return log_mass, mcse
