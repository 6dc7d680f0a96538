"""A model's own graphs at many points at once, by PyTensor alone and with nothing compiled."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.distributions.transforms import circular
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pytensor.compile.mode import Mode
from pytensor.graph import FunctionGraph, clone_replace, vectorize_graph
from pytensor.graph.rewriting.basic import in2out


def evaluate(outputs, batches):
    """Return each output's values, given an array with a leading axis for each variable."""
    cut = {variable: variable.type() for variable in batches}
    graph = FunctionGraph(outputs=clone_replace(outputs, cut), copy_inputs=False)
    # Otherwise a row with invalid parameters fails the whole batch.
    in2out(local_check_parameter_to_ninf_switch).rewrite(graph)
    inputs = {
        one: pt.tensor(dtype=one.dtype, shape=(None, *one.type.shape)) for one in cut.values()
    }
    function = pytensor.function(
        list(inputs.values()),
        vectorize_graph(graph.outputs, inputs),
        mode=Mode(linker="py", optimizer=None),
        on_unused_input="ignore",
        allow_input_downcast=True,
    )
    with np.errstate(all="ignore"):
        return function(*batches.values())


def unconstrained(model, draws):
    """Return draws of the free variables as draws of their value variables."""
    outputs = []
    for rv in model.free_RVs:
        transform = model.rvs_to_transforms[rv]
        outputs.append(rv if transform is None else transform.forward(rv, *rv.owner.inputs))
    values = evaluate(outputs, {rv: draws[rv.name] for rv in model.free_RVs})
    return {model.rvs_to_values[rv]: v for rv, v in zip(model.free_RVs, values, strict=True)}


def log_density(model, values):
    """Return the model's logp at draws of its value variables, with an angle held to one turn."""
    (logp,) = evaluate([model.logp()], values)
    is_valid = ~np.isnan(logp)
    for rv, transform in model.rvs_to_transforms.items():
        if transform is circular:
            is_valid &= np.abs(values[model.rvs_to_values[rv]]) <= np.pi
    return np.where(is_valid, logp, -np.inf)
