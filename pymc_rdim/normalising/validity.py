"""Where a distribution's parameters are invalid, found by evaluating its density.

PyMC gives −inf both for an invalid parameter and for a value outside the support. Here a failed
check gives NaN instead. That tells the two apart, shows through a mixture's sum, and joins the
parameters that are NaN themselves. A handwritten logp need have no checks, so −inf counts there.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Apply, Variable

from pymc_rdim.backend.graph import Simplifier, rebuilt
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
        (inlined,) = Simplifier(keep_symbolic=True)([target.written[rv]])
        (term,) = rebuilt([inlined], _nan_if_failed)
        self._program = target.program(target.prepare([term.sum()]))
        self({})
        self.cost = 1e-9 * self._program.cost

    def __call__(self, columns: Mapping[str, Array]) -> Array:
        """Judge rows of some variables' values, with the rest at their initial values."""
        target, count = self._target, max(map(len, columns.values()), default=1)
        values = [
            columns.get(name, np.broadcast_to(target.point[name], (count, *shape)))
            for name, shape in zip(target.space.names, target.space.shapes, strict=True)
        ]
        # These points may be far beyond any that the user had in mind: one that raises is invalid.
        logp = target.evaluate(self._program, values, (), (Exception,))
        return np.isfinite(logp) if self._is_handwritten else logp < np.inf


def _nan_if_failed(node: Apply, new: Callable[[Variable], Variable]) -> Sequence[Variable] | None:
    if not isinstance(node.op, CheckParameterValue):
        return None
    value, *conditions = map(new, node.inputs)
    if not value.dtype.startswith("float"):
        return None
    passes = pt.all([pt.as_tensor(condition) for condition in conditions])
    return [pt.switch(passes, value, np.array(np.nan, value.dtype))]
