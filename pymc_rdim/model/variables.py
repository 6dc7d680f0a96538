"""Which of a model's variables a step samples."""

from typing import Any

import pymc as pm
from pytensor.graph.basic import Variable

from pymc_rdim.backend.graph import is_float
from pymc_rdim.errors import ModelError
from pymc_rdim.model.priors.kinds import is_bart
from pymc_rdim.model.priors.laws import has_point_mass, law_of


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
        _refuse_bart(model, model.values_to_rvs[value])
        _refuse_point_mass(model, model.values_to_rvs[value])
        chosen.append(value)
    if not chosen:
        raise ModelError("There is nothing to sample: give the model a free variable.")
    return [value for value in model.value_vars if value in chosen]


def _refuse_bart(model: pm.Model, rv: Variable) -> None:
    if not is_bart(rv):
        return
    others = ", ".join(other.name for other in model.free_RVs if not is_bart(other))
    remedy = f"give this step only the other variables, as in vars=[{others}]"
    raise ModelError(
        f"{rv.name!r} is a BART variable. Its logp is zero, as only pymc-bart's PGBART step knows "
        "the prior of its trees, so any other step would sample it under a flat prior. Leave it "
        f"to PGBART: use pm.sample, and {remedy if others else 'pass no step'}."
    )


def _refuse_point_mass(model: pm.Model, rv: Variable) -> None:
    if is_float(rv) and has_point_mass(law_of(model, rv)):
        raise ModelError(
            f"{rv.name!r} is continuous but has a point mass, as a Censored, Hurdle or DiracDelta "
            "distribution does. No proposal lands on that point, so the draws would leave it out. "
            "Sample a latent variable and clip it in a Deterministic, or multiply it by a "
            "Bernoulli. If these are missing observations, leave them out of the data."
        )
