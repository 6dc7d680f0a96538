"""The gradient as one function that Numba compiles, where enough of them are foreseen to repay it.

A compiled row has no overhead for each node, and makes one pass over its elements. But NumPy's
special functions and matrix products work on many elements at once, and Numba's do not.
"""

import logging
import threading
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace

from pymc_rdim.backend.gradient import with_gradient
from pymc_rdim.backend.program import NANOSECOND, Program
from pymc_rdim.deadline import stop_if_late
from pymc_rdim.numerics import Array
from pymc_rdim.stages import announce

if TYPE_CHECKING:
    from pymc_rdim.model.evaluation.gradient import Gradient
    from pymc_rdim.model.target import Target

_log = logging.getLogger(__name__)

FUSED_SAVING = 0.4  # The share of a batched row's cost that one pass saves.
USUAL_ROWS = 48  # That share a batch's overhead.
SECONDS_PER_NODE, BASE_SECONDS = 0.02, 3.0  # To compile, with an empty cache.
PROBES, PROBE_SPREAD, TOLERANCE = 4, 0.1, 1e-4


class CompiledGradient:
    """The same results as a target's gradient, whose ``batched`` program shows what they cost."""

    # A compiled function keeps its working values, so threads must take turns.
    _lock = threading.Lock()

    def __init__(self, target: "Target", gradient: "Gradient", batched: Program) -> None:
        self._target, self._gradient, self._batched = target, gradient, batched

    def is_worth(self, count: float) -> bool:
        """Say whether to use it for this many gradients. If so, it has been compiled."""
        batched = self._batched
        saving = FUSED_SAVING * batched.cost - batched.wide_cost + batched.call_cost / USUAL_ROWS
        compiling = BASE_SECONDS + SECONDS_PER_NODE * batched.nodes
        return count * NANOSECOND * saving > compiling and self._function is not None

    @cached_property
    def _function(self) -> Any:
        """From a flat vector to log π and the gradient; None unless it gives the right ones."""
        announce("compiling the gradient")
        target, space = self._target, self._target.space
        flat, inputs = pt.dvector(), [target.symbols[v] for v in target.variables]
        parts = {
            v: pt.specify_shape(flat[where].reshape(shape), shape).astype(v.dtype)
            for v, where, shape in zip(inputs, space.slices, space.shapes, strict=True)
        }
        graphs = with_gradient([list(target.terms.values())], inputs)
        joined = pt.concatenate([graph.ravel() for graph in graphs]).astype("float64")
        noise = np.random.default_rng(0).normal(0, PROBE_SPREAD, (PROBES, space.size))
        x = space.flatten(target.point) + noise
        known = np.column_stack(self._gradient(x))
        try:
            output = graph_replace(joined, parts, strict=False)
            function = pytensor.function([flat], output, mode="NUMBA", trust_input=True)
            found = np.array([function(row) for row in x])
        except Exception:  # Not every Op can be compiled, and the batched gradient still serves.
            _log.debug("not compiled", exc_info=True)
            return None
        is_known = np.isfinite(known).all(axis=1)
        errors = np.abs(found - known).max(axis=1) / np.abs(known).max(axis=1)
        return function if is_known.any() and (errors[is_known] < TOLERANCE).all() else None

    def __call__(self, x: Array) -> tuple[Array, Array]:
        """Return the log density and the gradient at each row."""
        stop_if_late()
        self._target.spend(len(x))
        found = np.empty((len(x), 1 + x.shape[1]))
        with self._lock:
            for row, point in zip(found, np.ascontiguousarray(x), strict=True):
                try:
                    row[:] = self._function(point)
                except (ValueError, ArithmeticError):  # As at a matrix that has no factor.
                    row[:] = np.nan
        return found[:, 0], found[:, 1:]
