"""Batched programs for which PyMC's compiled function takes over, if the back end is at fault."""

import logging
import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from pytensor.graph.basic import Variable

from pymc_rdim.backend.graph import calls_user_code, lower_dims, substituted
from pymc_rdim.calls.tasks import CallFailed
from pymc_rdim.calls.workers import WorkersFailed
from pymc_rdim.errors import BudgetError, LikelihoodError, ModelError
from pymc_rdim.model.evaluation.failures import INVALID, UNIMPLEMENTED, Errors, Evaluable
from pymc_rdim.numerics import Array

if TYPE_CHECKING:
    from pymc_rdim.model.target import Target

_log = logging.getLogger("pymc.rdim")

Graphs = Callable[[], Sequence[Variable]]
_NOT_OURS = BudgetError, LikelihoodError, ModelError, WorkersFailed

# Values agree within the larger of a relative tolerance and so many rounding errors. Near zero,
# they may differ by a share of that tolerance on the largest entry, and by a floor.
TOLERANCE, ROUNDINGS = 1e-5, 1e3
SHARE_OF_LARGEST, FLOOR = 1e-3, 1e-12


def report_fault(reason: str) -> str:
    """Return the message for a fallback, and log it unless this is one of PyMC's workers."""
    message = (
        f"{reason} PyMC's own function is used instead, which is correct but slower. This is a "
        "fault of pymc_rdim and not of the model: please report it."
    )
    if not multiprocessing.current_process().daemon:
        _log.warning(message)
    return message


class WithFallback:
    """A batched program, until it cannot be built, or raises where the plain one does not.

    Parameters
    ----------
    target : Target
    what : str
        What it computes, for the warning.
    batched, plain : callable
        They make the graphs for the back end, and those for PyMC to compile. If the plain ones
        are needed at once and cannot be made, the exception is passed on.
    extra : sequence of Variable
        Inputs after the target's variables.
    """

    # Exceptions for which PyMC is not asked. Its compiled code writes past an array's end
    # unchecked.
    _MODELS_OWN: Errors = (*INVALID, IndexError)

    def __init__(
        self,
        target: "Target",
        what: str,
        batched: Graphs,
        plain: Graphs,
        extra: Sequence[Variable] = (),
    ) -> None:
        self._target, self._what, self._plain, self._extra = target, what, plain, extra
        self._has_fallen_back = False
        if target.fault:
            self._fall_back(target.fault)
            return
        try:
            self.program = target.program(batched(), extra)
        except Exception as error:
            self._fall_back(f"The batched {what} could not be built ({error!r}).")

    @cached_property
    def _in_pymc(self) -> Evaluable:
        return self._target.program(self._plain(), self._extra, in_pymc=True)

    def _fall_back(self, reason: str) -> None:
        self.program, self._has_fallen_back = self._in_pymc, True
        if not self._target.fault:
            report_fault(reason)

    def __call__(self, values: Sequence[Array], context: Sequence[Array] = ()) -> list[Array]:
        """Evaluate any number of rows."""
        try:
            return self.program(values, context)
        except Exception as error:
            if self._has_fallen_back or not self._may_be_ours(error):
                raise
            reason = f"The batched {self._what} raised {error!r}."
        results = self._in_pymc(values, context)
        self._fall_back(reason)
        return results

    def _may_be_ours(self, error: Exception) -> bool:
        if isinstance(error, CallFailed):
            return isinstance(error.error, UNIMPLEMENTED)
        return not isinstance(error, (*_NOT_OURS, *self._MODELS_OWN))


class Checked(WithFallback):
    """Named graphs of the model's value variables, whose values can be compared with PyMC's."""

    _MODELS_OWN = ()

    def __init__(
        self,
        target: "Target",
        what: str,
        graphs: Mapping[str, Variable],
        extra: Sequence[Variable] = (),
    ) -> None:
        self._names, written = list(graphs), lower_dims(list(graphs.values()))
        self._written, self.is_opaque = written, calls_user_code(written)
        super().__init__(
            target,
            what,
            lambda: target.prepare(written),
            lambda: substituted(written, target.symbols),
            extra,
        )

    def passes(
        self, values: Sequence[Array], results: Sequence[Array], rows: Sequence[int]
    ) -> bool:
        """Compare some rows of the results for these values, and fall back if one differs."""
        target = self._target
        for i in [] if self._has_fallen_back else rows:
            row = [value[i : i + 1] for value in values]
            if name := self._difference(row, [result[i] for result in results]):
                where = target.space.describe(target.joined(row)[0])
                self._fall_back(f"The batched value of {name} differs from PyMC's at {where}.")
                return False
        return True

    def _difference(self, row: list[Array], ours: list[Array]) -> str | None:
        """Name a graph whose value at one row is not PyMC's."""
        target = self._target
        if self.is_opaque:
            if not target.prior_allows(target.joined(row))[0]:
                return None
            target.spend(1)
        literal = target.crosscheck.literal(row, self._extra)
        with suppress(Exception):  # Whatever cannot run as written is left to PyMC.
            if all(
                self._agree(value, literal(graph))
                and (np.isfinite(value).all() or graph not in literal.doubtful)
                for value, graph in zip(ours, self._written, strict=True)
            ):
                return None
        # Twice, because code of the user's that disagrees with itself shows nothing.
        theirs = self._in_pymc([value.repeat(2, axis=0) for value in row], target.context)
        for name, value, (first, again) in zip(self._names, ours, theirs, strict=True):
            if self._agree(first, again) and not self._agree(value, first):
                return name
        return None

    def _agree(self, a: Array, b: Array) -> bool:
        a, b = np.asarray(a) * 1.0, np.asarray(b) * 1.0
        tolerance = max(TOLERANCE, ROUNDINGS * self._target.space.resolution)
        largest = np.abs(b[np.isfinite(b)]).max(initial=0)
        rounding = FLOOR + SHARE_OF_LARGEST * tolerance * largest
        return a.shape == b.shape and np.allclose(a, b, tolerance, rounding, equal_nan=True)
