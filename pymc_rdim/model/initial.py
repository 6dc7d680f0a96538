"""The model's initial point, found without compiling."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pymc.initial_point import make_initial_point_fn
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs

from pymc_rdim.backend.graph import constant, prepare
from pymc_rdim.errors import ModelError
from pymc_rdim.numerics import Array


def initial_point_function(model: pm.Model, initvals: Any) -> Callable[[int], dict[str, Array]]:
    """Return a function from a seed to the value variables' initial values."""
    with pytensor.config.change_flags(cxx=""):
        return make_initial_point_fn(model=model, overrides=initvals, return_transformed=True)


def initial_point(model: pm.Model, initvals: Mapping[Any, Any] | None = None) -> dict[str, Array]:
    """Return the value variables' initial values, the same on every call."""
    return initial_point_function(model, initvals)(0)


def values_at_start(tensors: Sequence[Variable]) -> list[Array]:
    """Evaluate expressions at the initial point of the model in context."""
    model = pm.Model.get_context(error_if_none=False)
    graphs, point = list(tensors), {}
    if model is not None and model.free_RVs:
        graphs, point = model.replace_rvs_by_values(graphs), initial_point(model)
    inputs = {v: constant(v, point[v.name]) for v in graph_inputs(graphs) if v.name in point}
    try:
        values = prepare(graphs, inputs)
    except (AttributeError, TypeError):
        values = graphs
    if not all(isinstance(value, Constant) for value in values):
        raise ModelError(
            "black_box cannot find the shape of its result, because its inputs have no values "
            "here. Call it inside the model's context, or pass shape= (shape=() for a scalar)."
        )
    return [np.array(value.data) for value in values]
