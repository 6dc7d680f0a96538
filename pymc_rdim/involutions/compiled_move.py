"""A move and the log density at its proposal, compiled together."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_rdim.backend.graph import Simplifier
from pymc_rdim.backend.rearranging.sums import added, total
from pymc_rdim.errors import LikelihoodError
from pymc_rdim.exact.target.space import Space
from pymc_rdim.involutions.involution import MoveGraph
from pymc_rdim.model.evaluation.failures import describe_failure
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array

# Where each part of a `CompiledMove`'s result lies.
NEW_STATE, LOG_DENSITY, LOG_CORRECTION, REVERSES = slice(-3), -3, -2, -1


def _unpacked(
    flat: Variable, space: Space, symbols: Sequence[Variable]
) -> dict[Variable, Variable]:
    parts = zip(symbols, space.slices, space.shapes, strict=True)
    return {
        symbol: (flat[where].reshape(shape) if shape else flat[where.start]).astype(symbol.dtype)
        for symbol, where, shape in parts
    }


class CompiledMove:
    """Maps flat x and z to one array: x', log π(x'), the log correction, and whether T reverses.

    Attributes
    ----------
    others : list of Variable
        The value variables outside the step whose values the call also takes.
    """

    def __init__(self, target: Target, move: MoveGraph) -> None:
        self._target, size = target, target.space.size
        state = [target.symbols[variable] for variable in target.variables]
        # Only the target may call the user's code, and only it knows what to make of a prior that
        # raises, or of a graph that failed.
        has_integers = target.space.is_integer.any()
        self._defers = bool(target.is_opaque or target.fault or (target.foreign and has_integers))
        stages = [] if self._defers else [total(t, tiled=False) for t in target.staged_terms()]
        # Anything that an integer indexes must not run where the prior is zero.
        first, later = (
            (stages[:-1][:1], stages[:-1][1:] + stages[-1:]) if has_integers else (stages, [])
        )
        moved = Simplifier(dict(zip(state, move.new_state, strict=True)))(first)
        summary = [added(moved), move.log_correction, move.reverses]
        packed = pt.concatenate(
            [value.ravel().astype("float64") for value in (*move.new_state, *summary)]
        )
        used = set(ancestors([packed, *later, *(target.terms.values() if self._defers else ())]))
        outside = (v for v in target.model.value_vars if v not in target.variables)
        self.others = [v for v in outside if target.symbols[v] in used]
        x, z = (
            pt.tensor(dtype="float64", shape=(size,)),
            pt.tensor(dtype="float64", shape=(move.z_space.size,)),
        )
        flat = Simplifier(_unpacked(x, target.space, state) | _unpacked(z, move.z_space, move.z))
        self._propose = self._compiled([x, z], flat([packed])[0])
        self._later = [self._compiled([x], graph) for graph in flat(later)]

    def _compiled(self, inputs: list[Variable], output: Variable) -> Any:
        options = (self._target.compile_kwargs or {}) | {
            "on_unused_input": "ignore",
            "trust_input": True,
        }
        return pytensor.function(
            [*inputs, *(self._target.symbols[v] for v in self.others)], output, **options
        )

    def __call__(self, x: Array, z: Array, others: Sequence[Array]) -> Array:
        """Propose, with one evaluation of the likelihood at most."""
        new = x
        try:
            result = self._propose(x, z, *others)
            for stage in self._later:
                new = result[NEW_STATE]
                if _is_possible(result) and result[LOG_DENSITY] > -np.inf:
                    result = np.array(result)
                    result[LOG_DENSITY] += stage(new, *others)
        except np.linalg.LinAlgError:
            return np.r_[x, np.nan, 0.0, 1.0]
        except Exception as error:
            values = self._target.space.split(new[None])
            raise LikelihoodError(describe_failure(self._target, error, values)) from error
        if self._defers and _is_possible(result):
            result = np.array(result)
            with np.errstate(all="ignore"):
                result[LOG_DENSITY] = self._target.log_density(result[None, NEW_STATE])[0]
        return result


def _is_possible(result: Array) -> bool:
    """Say whether a move could be accepted, whatever the density at its end."""
    return bool(result[REVERSES] and result[LOG_CORRECTION] > -np.inf)
