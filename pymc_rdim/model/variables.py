"""Which of a model's variables a step samples."""

from typing import Any

import pymc as pm
from pytensor.graph.basic import Variable

from pymc_rdim.errors import ModelError


def value_variables(model: pm.Model, variables: Any) -> list[Variable]:
    """Return the value variables for what the user passed as ``vars``, in the model's order."""
    if variables is None:
        variables = model.value_vars
    chosen = []
    for variable in variables if isinstance(variables, list | tuple) else [variables]:
        value = model.rvs_to_values.get(variable, variable)
        if not isinstance(value, Variable) or value not in model.value_vars:
            raise ModelError(
                f"{variable!r} is not a free variable of the model. Pass the variables themselves, "
                f"from among {[rv.name for rv in model.free_RVs]}."
            )
        chosen.append(value)
    if not chosen:
        raise ModelError("There is nothing to sample: give the model a free variable.")
    return [value for value in model.value_vars if value in chosen]
