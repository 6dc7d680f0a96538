"""The fits behind recent runs that local moves carried, so that their evidence can be asked for.

A result must stay fit to save, so it cannot hold its model. But it records its log c, and no two
fits share one.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_rdim.exact.moves import LocalMove
from pymc_rdim.fit.bridge import Bridge, bridge
from pymc_rdim.runs.fitted import Fitted, numerics
from pymc_rdim.runs.progress import progress

REMEMBERED = 16  # Each keeps its model's data in memory.


@dataclass(frozen=True)
class CarriedRun:
    """A fit, and the user's settings for it."""

    fitted: Fitted
    effort: float
    progressbar: bool

    @cached_property
    def bridged(self) -> Bridge | None:
        """Its log evidence, from annealed paths."""
        fitted, rng = self.fitted, np.random.default_rng(0)
        fitted.target.budget = np.inf
        with numerics(fitted.target), progress(fitted.target, "Evidence", self.progressbar):
            return bridge(fitted.posterior, fitted.envelope, self.effort, rng)


_recent: dict[float, CarriedRun] = {}


def remember(fitted: Fitted, effort: float, progressbar: bool) -> None:
    """Keep a fit of a whole model, if annealing its move could give the evidence."""
    envelope = fitted.envelope
    if envelope.is_carried and isinstance(envelope.move, LocalMove) and fitted.target.is_whole:
        _recent[envelope.log_c] = CarriedRun(fitted, effort, progressbar)
    for log_c in list(_recent)[:-REMEMBERED]:
        del _recent[log_c]


def recall(log_c: float) -> CarriedRun | None:
    """Return the run that had this constant, if it was made lately in this process."""
    return _recent.get(log_c)
