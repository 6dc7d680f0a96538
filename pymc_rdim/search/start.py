"""What a search is given, and what it hands to the loop."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

import numpy as np

from pymc_rdim.densities.defensive import DefensiveMixture
from pymc_rdim.densities.pool import Pool
from pymc_rdim.exact.proposals import Density
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array

if TYPE_CHECKING:
    from pymc_rdim.search.peaks.survey import Survey


class Status(Enum):
    """How a search for modes ended."""

    NOT_RUN = auto()
    UNFINISHED = auto()  # It was still finding modes.
    COMPLETE = auto()


@dataclass(frozen=True)
class SearchReport:
    """The separate modes that a search found, and the share of mass that it may have missed.

    ``elusive_mass`` is the share that more audits would have found, where each one found some.
    """

    status: Status = Status.NOT_RUN
    modes: int = 1
    unseen_mass: float = 0.0
    elusive_mass: float = 0.0


@dataclass(frozen=True, eq=False)
class Findings:
    """Where the mass is: a first mixture, and trials from it.

    Attributes
    ----------
    posterior : Posterior
        With its angles centred on the main mode.
    is_gaussian : bool
        Whether Laplace's method described every mode.
    symmetric : Survey, optional
        The peaks, if they have copies. The mixture is then only a sketch, and has no trials.
    """

    posterior: Posterior
    mixture: DefensiveMixture
    pool: Pool
    report: SearchReport
    is_gaussian: bool = False
    symmetric: "Survey | None" = None


@dataclass(frozen=True, eq=False)
class Start:
    """Where a search begins, and how hard it looks.

    Attributes
    ----------
    points : array
        The initial point, then any hints.
    partial_hints : tuple of array
        Hints with NaN at the coordinates that are left to the search.
    head_start : Density, optional
        An envelope for a posterior that may be like this one.
    effort : float
        The user's multiplier of the probes, the scans and their total.
    is_local : bool
        Whether to keep to the mode that the first point lies in.
    log_known : float
        For such a fit, the log mass of the modes that are known already.
    findings : Findings, optional
        If the mass has been found already, there is no search.
    may_temper : callable
        Whether tempering is worth its cost. It is asked only if the climbs do not describe π.
    """

    points: Array
    partial_hints: tuple[Array, ...] = ()
    head_start: Density | None = None
    effort: float = 1.0
    is_local: bool = False
    log_known: float = -np.inf
    findings: Findings | None = None
    may_temper: Callable[[], bool] = lambda: True

    @classmethod
    def of(cls, posterior: Posterior) -> "Start":
        """Return the start that knows only the model's initial point."""
        return cls(posterior.initial_point[None])

    def restricted(self, coordinates: Array, first: Array) -> "Start":
        """Return the start of a search of some coordinates, from a new initial point of theirs."""
        hints = (hint[coordinates] for hint in self.partial_hints)
        return Start(
            np.vstack([first, self.points[1:, coordinates]]),
            tuple(hint for hint in hints if np.isnan(hint).any() and not np.isnan(hint).all()),
            self.head_start and self.head_start.as_head_start(coordinates),
            self.effort,
            self.is_local,
        )
