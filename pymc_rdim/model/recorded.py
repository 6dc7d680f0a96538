"""The variables that a trace records, computed for whole batches of flat vectors."""

from collections.abc import Sequence

import numpy as np
from pymc.pytensorf import find_rng_nodes

from pymc_rdim.backend.graph import lower_dims
from pymc_rdim.errors import ModelError
from pymc_rdim.model.evaluation.fallbacks import Checked
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array


class Recorded:
    """Free variables in their own space, and deterministics, checked against PyMC's values.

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
        seeded = target.keys.inserted(lower_dims(list(computed.values())))
        named = dict(zip(map(repr, computed), seeded, strict=True))
        self._program = Checked(target, "recorded variables", named, target.extra)
        self._has_checked = self._has_checked_nan = False

    def __call__(self, x: Array) -> dict[str, Array]:
        """Return each variable's value for rows of flat vectors."""
        values, context = self._target.split(x), self._target.context
        results = [np.asarray(v) for v in self._program(values, context)]
        if not self._program.passes(values, results, self._rows_to_check(results)):
            results = self._program(values, context)
        return dict(zip(self._names, results, strict=True))

    def _rows_to_check(self, results: list[Array]) -> list[int]:
        """Return the first batch's first and most extreme rows, and the run's first with a NaN."""
        count, rows = len(results[0]), []
        with np.errstate(all="ignore"):
            sums = sum(v.reshape(count, -1).real.sum(axis=1, dtype=float) for v in results)
        if not self._has_checked:
            extremes = [int(np.argmin(sums)), int(np.argmax(sums))]
            rows = [0] if self._program.is_opaque else [0, *extremes]
        if not (self._has_checked_nan or np.isfinite(sums).all()):
            rows.append(int(np.argmin(np.isfinite(sums))))
            self._has_checked_nan = True
        self._has_checked = True
        return sorted(set(rows))
