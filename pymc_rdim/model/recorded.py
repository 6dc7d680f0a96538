"""The variables that a trace records, computed for whole batches of flat vectors."""

from collections.abc import Sequence

import numpy as np
from pymc.pytensorf import find_rng_nodes

from pymc_rdim.errors import ModelError
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array


class Recorded:
    """Free variables in their own space, and deterministics.

    Attributes
    ----------
    wanted : dict
        The graphs of the variables to record, by name.
    free : list of str
        The free variables, which are computed whether wanted or not.
    """

    def __init__(self, target: Target, var_names: Sequence[str] | None = None) -> None:
        graphs = {variable.name: variable for variable in target.model.unobserved_value_vars}
        if unknown := [name for name in var_names or [] if name not in graphs]:
            raise ModelError(f"var_names has {unknown}; choose from {list(graphs)}.")
        self.wanted = {
            n: graph for n, graph in graphs.items() if var_names is None or n in var_names
        }
        self.free = [target.model.values_to_rvs[variable].name for variable in target.variables]
        for name, graph in self.wanted.items():
            if find_rng_nodes([graph]):
                raise ModelError(
                    f"The deterministic {name!r} is random. Leave it out with var_names=."
                )
        computed = {name: graphs[name] for name in (*self.wanted, *self.free)}
        self._target, self._names = target, list(computed)
        self._program = target.program(target.prepare(list(computed.values())))

    def __call__(self, x: Array) -> dict[str, Array]:
        """Return each variable's value for rows of flat vectors."""
        values = self._program(self._target.space.split(x), self._target.context)
        return {name: np.asarray(value) for name, value in zip(self._names, values, strict=True)}
