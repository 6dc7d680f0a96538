"""What a reduction is: a smaller or cheaper posterior, and a way back from its envelope.

The fit finds an envelope for ``inner``, `lift`s it to trials for the whole, audits those on the
true π, and has them priced. So a reduction that is wrong about the model can make a run slow, or
miss mass, but not change the distribution that the chain leaves invariant.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pymc_rdim.exact.proposals import POINT, Density, Path, Proposal
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.learning.audit import Audit, AuditPlan
from pymc_rdim.learning.candidate import Candidate
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.search.start import Start


@dataclass(frozen=True, eq=False)
class Lift:
    """Trials for the whole posterior, and how to audit them.

    Attributes
    ----------
    inner : Candidate, optional
        What they were lifted from, unless the reduction left nothing to fit.
    log_evidence : float
        A rough one.
    """

    posterior: Posterior
    inner: Candidate | None
    density: Density
    audit_plan: AuditPlan
    log_evidence: float
    path: Path = POINT

    @property
    def proposal(self) -> Proposal:
        """The trials."""
        return self.density.proposal(self.posterior, self.path)


class Outlook(NamedTuple):
    """About how long an effective draw would take, and a way to make so many rough ones."""

    seconds: float
    draw: Callable[[int], Array]


@dataclass(frozen=True, eq=False)
class Reduction(ABC):
    """A posterior, and the ``inner`` one that is fitted from ``start``, unless nothing is left."""

    posterior: Posterior
    inner: Posterior | None
    start: Start

    def outlook(self, rng: Rng) -> Outlook | None:
        """Foresee, before any inner fit, that its trials are so dear that local moves may win."""
        return None

    @abstractmethod
    def lift(self, inner: Candidate | None, rng: Rng) -> Lift | None:
        """Return trials for the whole, or None if the reduction turns out not to hold."""

    @abstractmethod
    def price(self, lift: Lift, found: Audit, rng: Rng) -> Candidate | None:
        """Choose c for the trials, or return None if they are not worth it as they stand."""

    def improve(self, lift: Lift, found: Audit, rng: Rng) -> "Reduction | None":
        """Return a reduction that mends what the audit found, if there is one."""
        return None


class Preview(NamedTuple):
    """Rough draws of a mode, from a climb in these coordinates with the rest integrated out."""

    points: Array
    hyperparameters: Array


class Option(NamedTuple):
    """A reduction that a model allows.

    Attributes
    ----------
    difficulty : float
        About the size of its inner fit.
    prepare : callable
        Sets it up.
    preview : callable
        Shows the mode that its fit would describe, if that takes far less work.
    """

    difficulty: float
    prepare: Callable[[], Reduction | None]
    preview: Callable[[], Preview | None] = lambda: None


Finder = Callable[[Posterior, Start, Rng], list[Option]]
