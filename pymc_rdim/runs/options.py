"""The user's options that shape a fit, checked."""

import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_rdim.calls.evaluator import digest
from pymc_rdim.fit.envelope import Envelope
from pymc_rdim.numerics import Array

MOST_SEEDS = 2**62  # A generator is turned into one seed below this, which a file can hold.


@dataclass(frozen=True, eq=False)
class FitOptions:
    """Everything but the model and the seed that decides which envelope a run gets.

    Attributes
    ----------
    envelope : Envelope, distribution or dict, optional
    log_c : float, optional
    effort : float
    hints : sequence of arrays
        Starts for the search, with NaN where nothing was given.
    draws : array, optional
        Another run's draws, whose shape gives the fit a head start.
    """

    envelope: Any = None
    log_c: float | None = None
    effort: float = 1.0
    hints: Sequence[Array] = ()
    draws: Array | None = None

    @property
    def is_given(self) -> bool:
        """Whether the user chose c, or wrote h as distributions."""
        return self.log_c is not None or not isinstance(self.envelope, Envelope | None)

    def key(self) -> str:
        """Return the name under which a checkpoint keeps the fit. It is part of the file format.

        An option at its default adds nothing, so a new option leaves the stored names as they are.
        """
        label, arrays = repr(self.log_c), list(self.hints)
        if self.effort != 1:
            label += f", effort {self.effort!r}"
        if self.draws is not None:
            label += ", draws"
            arrays.append(self.draws)
        if self.envelope is not None:
            label += ", envelope"
            arrays += [np.array(self.envelope.log_c), self.envelope.landmarks]
        return digest(label, arrays).hex()

    def former_key(self) -> str | None:
        """Return the name of this fit in a checkpoint whose fits do not record their start.

        Those were named by c and the whole hints. Another effort asks for a new fit in any file.
        """
        whole = [x for x in self.hints if np.isfinite(x).all()]
        is_named = self.effort == 1 and self.envelope is None
        return digest(repr(self.log_c), whole).hex() if is_named else None


def checked_options(envelope: Any = None, log_c: Any = None, effort: Any = 1.0) -> FitOptions:
    """Check what needs no model, and read the envelope from its file if it is a path."""
    if not isinstance(effort, numbers.Real) or not 0 < float(effort) < np.inf:
        raise ValueError(f"effort must be a positive number, such as 1 or 10, not {effort!r}.")
    if isinstance(envelope, str | os.PathLike):
        envelope = Envelope.load(envelope)
    return FitOptions(envelope, None if log_c is None else _checked_log_c(log_c), float(effort))


def _checked_log_c(log_c: Any) -> float:
    value = np.asarray(log_c)
    if value.size != 1 or not isinstance(value.item(), numbers.Real) or not np.isfinite(value):
        raise ValueError(
            f"log_c must be one finite number, not {log_c!r}. Leave it out to have it chosen."
        )
    return float(value.item())


def checked_seconds(max_seconds: Any) -> float:
    """Return the limit on time, which is infinite if there is none."""
    if max_seconds is None:
        return np.inf
    if not isinstance(max_seconds, numbers.Real) or not float(max_seconds) > 0:
        raise ValueError(f"max_seconds must be a positive number or None, not {max_seconds!r}.")
    return float(max_seconds)
