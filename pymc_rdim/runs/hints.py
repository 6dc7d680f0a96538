"""What the user passed as ``initvals``, as flat vectors."""

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pytensor
from pytensor.graph.traversal import ancestors

from pymc_rdim.backend.graph import calls_user_code
from pymc_rdim.budgets import JOINT_SIZE
from pymc_rdim.calls.spot_checks import far_apart
from pymc_rdim.densities.student.fit import fit_student
from pymc_rdim.errors import ModelError
from pymc_rdim.exact.proposals import Density
from pymc_rdim.model.initial import initial_point
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array
from pymc_rdim.results.statistics import draw_dims

_log = logging.getLogger("pymc.rdim")

MOST_DRAWS = 1000
MOST_STARTS = 6  # The search climbs from every one.
DRAWS_PER_COORDINATE = 4  # Fewer say too little of the covariance to be a head start.


def hints_from(target: Target, initvals: Any) -> tuple[list[Array], Array | None]:
    """Return starts for the search, and the draws that ``initvals`` holds, if it is a run.

    Values for only some variables give two starts: one completed from the initial point, and one
    with NaN where nothing was given.
    """
    if hasattr(initvals, "posterior"):
        return _from_draws(target, initvals.posterior)
    listed = [initvals] if isinstance(initvals, Mapping) else [] if initvals is None else initvals
    if not np.iterable(listed) or not all(isinstance(v, Mapping | None) for v in listed):
        raise TypeError(
            "initvals must be a dict of values by name, a list of those, or a run with a posterior "
            f"group, not {type(initvals).__name__}."
        )
    return [x for values in listed for x in _from_values(target, values or {})], None


def usable_hints(target: Target, initvals: Any) -> list[Array]:
    """Return the distinct points among ``pm.sample``'s initvals, which it is for PyMC to refuse."""
    hints: dict[bytes, Array] = {}
    for values in [initvals] if isinstance(initvals, Mapping | None) else initvals:
        with suppress(ModelError):
            hints |= {x.tobytes(): x for x in _from_values(target, values)} if values else {}
    return list(hints.values())


def _from_values(target: Target, values: Mapping[Any, Any]) -> list[Array]:
    model, space = target.model, target.space
    free = {v.name: rv for rv in model.free_RVs for v in (rv, model.rvs_to_values[rv])}
    names = [getattr(key, "name", key) for key in values]
    _refuse_unless_free(names, free, model)
    given = {free[name] for name in names}
    with np.errstate(all="ignore"):
        target.spend_on_priors(1)
        point = initial_point(model, values)
        x = space.flatten(point)
        for name in space.names:
            rv = free[name]
            if rv in given and not (np.isfinite(point[name]).all() and _allows(target, rv, x)):
                raise ModelError(
                    f"initvals gives {rv.name!r} a value that is NaN, or not inside its prior's "
                    "support. Give a possible value, or leave it out."
                )
    is_given = space.spread([free[name] in given for name in space.names])
    return [x] if is_given.all() or not is_given.any() else [x, np.where(is_given, x, np.nan)]


def _refuse_unless_free(names: list[str], free: Mapping[str, Any], model: Any) -> None:
    for name in names:
        if name not in free:
            is_observed = any(name == rv.name for rv in model.observed_RVs)
            raise ModelError(
                f"initvals names {name!r}, which is {'observed' if is_observed else 'not free'}. "
                f"Choose from {[rv.name for rv in model.free_RVs]}."
            )


def _allows(target: Target, rv: Any, x: Array) -> bool:
    """Say whether a variable's prior is positive at a point, if that is cheap to tell."""
    term = target.terms[rv]
    if target.model.rvs_to_transforms[rv] or calls_user_code([term]):
        return True
    program, values = target.program([term.sum()]), target.space.split(x[None])
    # NaN is the fault of another variable.
    return bool(target.evaluate(program, values, tolerated=(IndexError,))[0] != -np.inf)


def _from_draws(target: Target, posterior: Any) -> tuple[list[Array], Array | None]:
    x = flat_draws(target, posterior, MOST_DRAWS)
    is_given = ~np.isnan(x).all(axis=0)
    x = np.where(is_given, x, target.space.flatten(target.point))
    x = x[np.isfinite(x).all(axis=1)]
    if not is_given.any() or not len(x):
        _log.warning(
            "The draws hold no possible values of %s, so the fit starts without them. Are they "
            "from another model?",
            target.space.owners(np.ones(target.space.size, bool)),
        )
        return [], None
    # Each start is the draw farthest from those before it, so that separate modes get one each.
    z = (x - x.mean(axis=0)) / (x.std(axis=0) + np.finfo(float).tiny)
    rows = far_apart(z, MOST_STARTS, first=int(np.argmin((z**2).sum(axis=1))))
    return list(x[list(dict.fromkeys(rows))]), x


def head_start_from(draws: Array) -> Density | None:
    """Return a density for the fit to begin with, if the draws are enough to show a shape."""
    count, size = draws.shape
    if size > min(JOINT_SIZE, count / DRAWS_PER_COORDINATE):
        return None
    with np.errstate(all="ignore"):
        return fit_student(draws) if np.ptp(draws, axis=0).all() else None


def flat_draws(target: Target, posterior: Any, most: int) -> Array:
    """Return evenly spaced draws on the sampled scale, with NaN for the variables they lack."""
    natural = {
        rv: _evenly_spaced(posterior[rv.name], most)
        for rv in target.model.free_RVs
        if rv.name in posterior.data_vars
    }
    x = np.full((max(map(len, natural.values()), default=0), target.space.size), np.nan)
    for variable, where in zip(target.variables, target.space.slices, strict=True):
        # Another model may lack a variable, or have one with the same name and another shape.
        with suppress(KeyError, TypeError, ValueError):
            x[:, where] = _transformed(target, variable, natural).reshape(x[:, where].shape)
    return x


def _evenly_spaced(array: Any, most: int) -> Array:
    leading = draw_dims(array)
    values = array.transpose(*leading, ...).to_numpy()
    values = values.reshape(-1, *values.shape[len(leading) :])
    return values[:: max(1, math.ceil(len(values) / most))]


def _transformed(target: Target, variable: Any, natural: dict[Any, Array]) -> Array:
    """Return the draws of a value variable, given those of the free variables."""
    model = target.model
    rv, transform = model.values_to_rvs[variable], target.transform(variable)
    if transform is None:
        return natural[rv]
    graph = transform.forward(rv, *rv.owner.inputs)
    # A bound may be another variable.
    inputs = [v for v in ancestors([graph], model.free_RVs) if v in model.free_RVs]
    with np.errstate(all="ignore"), pytensor.config.change_flags(cxx=""):
        columns = [natural[v].astype(v.dtype) for v in inputs]
        forward = pytensor.function(inputs, graph, "FAST_COMPILE")
        return np.array([forward(*row) for row in zip(*columns, strict=True)])
