"""Where a distribution's parameters are invalid, found by evaluating its term.

PyMC gives −inf both for an invalid parameter and for a value outside the support, and a mixture
hides one component's −inf. So its checks are evaluated themselves. What they do not cover, such as
a mean that is NaN or a truncation that leaves nothing, shows as a logp of NaN or +inf.
"""

from collections.abc import Mapping

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort

from pymc_rdim.backend.graph import Simplifier
from pymc_rdim.backend.program import NANOSECOND
from pymc_rdim.model.priors.laws import has_own_logp, law_of, nested
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array


class Validity:
    """Says where one variable's parameters are valid.

    Attributes
    ----------
    cost : float
        A rough count of seconds for one point.
    """

    def __init__(self, target: Target, rv: Variable) -> None:
        self._target = target
        self._is_handwritten = any(map(has_own_logp, nested(law_of(target.model, rv))))
        (term,) = Simplifier(keep_symbolic=True)([target.written[rv]])
        checks = [node for node in toposort([term]) if isinstance(node.op, CheckParameterValue)]
        logp = term.sum()
        for condition in (condition for check in checks for condition in check.inputs[1:]):
            logp = pt.switch(pt.as_tensor(condition), logp, np.nan)
        self._program = target.program(target.prepare([logp]))
        self({})  # A program knows its cost once it has run.
        self.cost = NANOSECOND * getattr(self._program, "cost", np.inf)

    def __call__(self, columns: Mapping[str, Array]) -> Array:
        """Judge rows of some variables' values, with the rest at their initial values."""
        target, count = self._target, max(map(len, columns.values()), default=1)
        values = [
            columns.get(name, np.broadcast_to(target.point[name], (count, *shape)))
            for name, shape in zip(target.space.names, target.space.shapes, strict=True)
        ]
        # These points may be far beyond any that the user had in mind: one that raises is invalid.
        logp = target.evaluate(self._program, values, (), (Exception,))
        # A handwritten logp need have no checks, so its −inf may mean either.
        return np.isfinite(logp) if self._is_handwritten else logp < np.inf
