"""What the user passed as ``initvals``, as flat vectors."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor
from pytensor.graph.traversal import ancestors

from pymc_rdim.backend.graph import calls_user_code
from pymc_rdim.densities.mixture import Density
from pymc_rdim.densities.student.fit import fit_student
from pymc_rdim.errors import ModelError
from pymc_rdim.fit.budgets import Effort
from pymc_rdim.model.initial import initial_point
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array

_log = logging.getLogger("pymc.rdim")

MOST_DRAWS = 1000
MOST_STARTS = 6  # The search climbs from every one.


def hints_from(target: Target, initvals: Any) -> tuple[list[Array], Density | None]:
    """Return starts for the search, and a density to begin with if ``initvals`` holds draws.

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


def _from_values(target: Target, values: Mapping[Any, Any]) -> list[Array]:
    model, space, given = target.model, target.space, set()
    free = {v.name: rv for rv in model.free_RVs for v in (rv, model.rvs_to_values[rv])}
    for name in (getattr(key, "name", key) for key in values):
        if name not in free:
            is_observed = any(name == rv.name for rv in model.observed_RVs)
            raise ModelError(
                f"initvals names {name!r}, which is {'observed' if is_observed else 'not free'}. "
                f"Choose from {[rv.name for rv in model.free_RVs]}."
            )
        given.add(free[name])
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


def _allows(target: Target, rv: Any, x: Array) -> bool:
    """Say whether a variable's prior is positive at a point, if that is cheap to tell."""
    term = target.terms[rv]
    if target.model.rvs_to_transforms[rv] or calls_user_code([term]):
        return True
    program, values = target.program([term.sum()]), target.space.split(x[None])
    # NaN is the fault of another variable.
    return bool(target.evaluate(program, values, tolerated=(IndexError,))[0] != -np.inf)


def _from_draws(target: Target, posterior: Any) -> tuple[list[Array], Density | None]:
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
    z = (x - x.mean(axis=0)) / (x.std(axis=0) + 1e-300)
    rows, distance = [int(np.argmin((z**2).sum(axis=1)))], np.full(len(x), np.inf)
    for _ in range(MOST_STARTS - 1):
        distance = np.minimum(distance, ((z - z[rows[-1]]) ** 2).sum(axis=1))
        rows.append(int(np.argmax(distance)))
    size = target.space.size
    has_shape = size <= min(Effort.joint_size, len(x) / 4) and np.ptp(x, axis=0).all()
    with np.errstate(all="ignore"):
        return list(x[list(dict.fromkeys(rows))]), fit_student(x) if has_shape else None


def flat_draws(target: Target, posterior: Any, most: int) -> Array:
    """Return evenly spaced draws on the sampled scale, with NaN for the variables they lack."""
    model, space, natural = target.model, target.space, {}
    for rv in model.free_RVs:
        if rv.name in posterior.data_vars:
            array = posterior[rv.name]
            leading = [dim for dim in ("chain", "draw", "sample") if dim in array.dims]
            values = array.transpose(*leading, ...).to_numpy()
            values = values.reshape(-1, *values.shape[len(leading) :])
            natural[rv] = values[:: max(1, -(-len(values) // most))]
    x = np.full((max(map(len, natural.values()), default=0), space.size), np.nan)
    for variable, where in zip(target.variables, space.slices, strict=True):
        rv, transform = model.values_to_rvs[variable], target.transform(variable)
        graph = rv if transform is None else transform.forward(rv, *rv.owner.inputs)
        # A bound may be another variable.
        inputs = [v for v in ancestors([graph], model.free_RVs) if v in model.free_RVs]
        if not len(x) or not all(v in natural for v in inputs):
            continue
        try:
            with np.errstate(all="ignore"), pytensor.config.change_flags(cxx=""):
                values = natural[rv]
                if transform is not None:
                    forward = pytensor.function(inputs, graph, "FAST_COMPILE")
                    columns = (natural[v].astype(v.dtype) for v in inputs)
                    values = np.array([forward(*row) for row in zip(*columns, strict=True)])
            x[:, where] = values.reshape(x[:, where].shape)
        except (TypeError, ValueError):
            continue  # Another model's variable, with the same name and another shape.
    return x
