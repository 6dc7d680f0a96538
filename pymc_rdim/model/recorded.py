"""The variables that a trace records, computed for whole batches of flat vectors."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
from pymc.pytensorf import find_rng_nodes

from pymc_rdim.backend.graph import calls_user_code, lower_dims, substituted
from pymc_rdim.backend.literal import Compiled
from pymc_rdim.calls.tasks import CallFailed
from pymc_rdim.calls.workers import WorkersFailed
from pymc_rdim.errors import ModelError
from pymc_rdim.model.target import Evaluable, Target, report_fault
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
        self._graphs = target.keys.inserted(lower_dims(list(computed.values())))
        self._is_opaque = calls_user_code(self._graphs)
        self._has_checked = self._has_checked_nan = False
        self._program: Evaluable
        try:
            self._program = target.program(target.prepare(self._graphs), target.extra)
        except Exception as error:
            self._fall_back(f"The recorded variables could not be batched ({error!r}).")

    @cached_property
    def _in_pymc(self) -> Compiled:
        target = self._target
        inputs, others = (
            [target.symbols[v] for v in vs] for vs in (target.variables, target.others)
        )
        inputs += [*target.extra, *others]
        return Compiled(target.model, inputs, substituted(self._graphs, target.symbols))

    def _fall_back(self, reason: str) -> None:
        self._program = self._in_pymc
        if not self._target.fault:
            report_fault(reason)

    def __call__(self, x: Array) -> dict[str, Array]:
        """Return each variable's value for rows of flat vectors."""
        values, context = self._target.split(x), self._target.context
        if isinstance(self._program, Compiled):
            return dict(zip(self._names, self._program(values, context), strict=True))
        try:
            results = [np.asarray(v) for v in self._program(values, context)]
        except (CallFailed, WorkersFailed):
            raise
        except Exception as error:
            results = self._in_pymc(values, context)
            self._fall_back(f"The batched recorded variables raised {error!r}.")
            return dict(zip(self._names, results, strict=True))
        for i in self._rows_to_check(results):
            if name := self._difference([v[i : i + 1] for v in values], [v[i] for v in results]):
                where = self._target.space.describe(x[i])
                self._fall_back(f"The batched value of {name!r} differs from PyMC's at {where}.")
                return self(x)
        return dict(zip(self._names, results, strict=True))

    def _rows_to_check(self, results: list[Array]) -> list[int]:
        """Return the first batch's first and most extreme rows, and the run's first with a NaN."""
        count, rows = len(results[0]), []
        with np.errstate(all="ignore"):
            sums = sum(v.reshape(count, -1).real.sum(axis=1, dtype=float) for v in results)
        if not self._has_checked:
            rows = [0] if self._is_opaque else [0, int(np.argmin(sums)), int(np.argmax(sums))]
        if not (self._has_checked_nan or np.isfinite(sums).all()):
            rows.append(int(np.argmin(np.isfinite(sums))))
            self._has_checked_nan = True
        self._has_checked = True
        return sorted(set(rows))

    def _difference(self, values: list[Array], ours: list[Array]) -> str | None:
        """Name a variable whose value at one row is not PyMC's."""
        literal = self._target.crosscheck.literal(values)
        with suppress(Exception):  # Whatever cannot run as written is left to PyMC.
            if all(
                self._agree(value, literal(graph))
                and (np.isfinite(value).all() or graph not in literal.doubtful)
                for value, graph in zip(ours, self._graphs, strict=True)
            ):
                return None
        # Twice, because code of the user's that disagrees with itself is no witness.
        theirs = self._in_pymc([v.repeat(2, axis=0) for v in values], self._target.context)
        for name, value, (first, again) in zip(self._names, ours, theirs, strict=True):
            if self._agree(first, again) and not self._agree(value, first):
                return name
        return None

    def _agree(self, a: Array, b: Array) -> bool:
        a, b = np.asarray(a) * 1.0, np.asarray(b) * 1.0
        tolerance = max(1e-5, 1e3 * self._target.space.resolution)
        rounding = 1e-12 + 1e-3 * tolerance * np.abs(b[np.isfinite(b)]).max(initial=0)
        return a.shape == b.shape and np.allclose(a, b, tolerance, rounding, equal_nan=True)
