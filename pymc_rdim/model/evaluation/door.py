"""The way to the user's code: the prior first, then the budget.

`Target.program` puts every graph that calls such code behind a `Door`, so whatever is computed
from the model, and for whatever purpose, its calls are counted. The log density needs none, as its
own stages are the prior and then `Target.spend`. One evaluation pays for the calls that the model
makes at one point.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort

from pymc_rdim.backend.graph import calls_user_code, core_op, is_opaque
from pymc_rdim.backend.literal import Compiled
from pymc_rdim.backend.program import Program
from pymc_rdim.calls.evaluator import NotStored
from pymc_rdim.errors import ModelError
from pymc_rdim.numerics import Array

if TYPE_CHECKING:
    from pymc_rdim.model.target import Target


class RuledOut(ModelError):
    """The prior allows none of the rows, so not even the shapes of the results are known."""


class Door:
    """A program of these inputs and graphs. Its results are NaN where the prior is zero."""

    def __init__(
        self,
        target: "Target",
        program: Program | Compiled,
        inputs: Sequence[Variable],
        graphs: Sequence[Variable],
    ) -> None:
        self._target, self._program = target, program
        read = set(ancestors([node.outputs[0] for node in toposort(graphs) if _makes_calls(node)]))
        self._arguments = [i for i, variable in enumerate(inputs) if variable in read]

    def __call__(self, values: Sequence[Array], context: Sequence[Array] = ()) -> list[Array]:
        """Evaluate rows of values, or raise `BudgetError` before making a call too many."""
        allowed = self._target.prior_allows(self._target.joined(values))
        if allowed.all():
            return self._paid_for(values, context)
        if not allowed.any():
            raise RuledOut("The prior is zero there. Give initvals at which it is positive.")
        results = []
        for found in self._paid_for([value[allowed] for value in values], context):
            results.append(np.full((len(allowed), *found.shape[1:]), np.nan))
            results[-1][allowed] = found
        return results

    def _paid_for(self, values: Sequence[Array], context: Sequence[Array]) -> list[Array]:
        evaluator, rows = self._target.evaluator, len(values[0])
        if isinstance(self._program, Compiled):  # PyMC's function remembers nothing.
            self._target.spend(rows)
        elif not evaluator.is_replaying:
            with suppress(NotStored), evaluator.replaying():
                return self._program(values, context)
            distinct = {tuple(values[i][r].tobytes() for i in self._arguments) for r in range(rows)}
            self._target.spend(len(distinct))
        return self._program(values, context)


def _makes_calls(node: Apply) -> bool:
    op = core_op(node)
    return is_opaque(op) or calls_user_code(getattr(op, "inner_outputs", ()))
