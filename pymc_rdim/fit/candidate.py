"""An envelope under construction, and the finished fit."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_rdim.densities.mixture import Density, Mixture
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.densities.triangular.density import Triangular
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.exact.settings import POINT, LocalMove, Path
from pymc_rdim.fit.forecast import Plan
from pymc_rdim.fit.pool import Pool
from pymc_rdim.reductions.groups.density import Grouped

DEFENSIVE_SHARE = 0.03
COVER_SHARE, KEPT_COVERS = 0.02, 3


@dataclass(frozen=True, eq=False)
class Draft:
    """The parts of an envelope.

    Attributes
    ----------
    core : Mixture
        The densities that were fitted.
    modes : Mixture
        One Student-t for each mode.
    covers : tuple of Mixture
        Densities around places that the core was seen to neglect, however little mass they held.
    """

    core: Mixture
    modes: Mixture
    covers: tuple[Mixture, ...] = ()

    @cached_property
    def density(self) -> Mixture:
        """The envelope, with heavy-tailed copies that cover the whole space (Hesterberg, 1995)."""
        tails: list[tuple[float, Density]] = [
            (DEFENSIVE_SHARE * weight, mode.widened(1.5, min(3.0, max(1.0, mode.df / 2))))
            for weight, mode in self.students
        ]
        shaped = [(w, t) for w, t in self.core.parts() if isinstance(t, Triangular) and w > 0.1]
        if shaped:
            tails.append((2 * DEFENSIVE_SHARE, max(shaped, key=lambda p: p[0])[1].widened(1.5)))
        covers = [(COVER_SHARE, cover) for cover in self.covers]
        return Mixture.of([(1 - DEFENSIVE_SHARE, self.core), *tails, *covers])

    @property
    def students(self) -> list[tuple[float, StudentT]]:
        """Each mode's weight and Student-t."""
        return [(w, mode) for w, mode in self.modes.parts() if isinstance(mode, StudentT)]

    @property
    def main_mode(self) -> StudentT:
        """The heaviest mode's Student-t."""
        return self.students[int(np.argmax(self.modes.weights))][1]

    def covering(self, cover: Mixture) -> "Draft":
        """Return a draft with one more cover."""
        return replace(self, covers=(*self.covers, cover)[-KEPT_COVERS:])

    def joined_by(self, density: Density) -> "Draft":
        """Return a draft with a density that was fitted elsewhere as half of its core."""
        return replace(self, core=Mixture.of([(1.0, density), (1.0, self.core)]))


@dataclass(frozen=True, eq=False)
class Exploration:
    """Where the mass is: a draft, and trials from it.

    Attributes
    ----------
    problem : Problem
        With its angles centred on the main mode.
    is_gaussian : bool
        Whether Laplace's method described every mode.
    is_complete : bool
        False if the search stopped while it was still finding modes.
    search_mcse : float
        How far independent searches disagreed on the log evidence.
    """

    problem: Problem
    draft: Draft
    pool: Pool
    is_gaussian: bool
    modes: int = 1
    is_complete: bool = True
    search_mcse: float = 0.0


@dataclass(frozen=True, eq=False)
class Fit:
    """A candidate for the envelope.

    Attributes
    ----------
    draws : Walkers
        Rough draws from π.
    normaliser_mcse : float
        What the evidence's error owes to the search, and to estimating the density's constant.
    """

    problem: Problem
    density: Density
    plan: Plan
    draws: Walkers
    modes: int = 1
    search_complete: bool = True
    normaliser_mcse: float = 0.0
    path: Path = POINT
    move: LocalMove | None = None

    @property
    def is_poor(self) -> bool:
        """Whether the rejection step alone would give unsound draws."""
        effort, plan = self.problem.effort, self.plan
        return (
            plan.autocorrelation_time > effort.poor_time or plan.unreached_mass > effort.poor_mass
        )

    @property
    def is_good(self) -> bool:
        """Whether no other kind of fit is likely to repay its cost."""
        effort, plan = self.problem.effort, self.plan
        if self.path.local_steps:
            return not self.is_poor and plan.autocorrelation_time < 2.3
        is_sound = plan.unreached_mass < effort.poor_mass / 2 and plan.autocorrelation_time < 2
        # Over many coordinates, uneven weights are the sign of a far heavier tail.
        is_grouped = isinstance(self.density, Grouped)
        is_even = plan.mismatch < (
            effort.uncorrected_mismatch if is_grouped else effort.good_mismatch
        )
        is_cheap = plan.seconds < effort.good_seconds and self.problem.size <= effort.small_size
        return is_sound and (is_even or is_cheap)

    @property
    def rank(self) -> tuple[bool, bool, float, float]:
        """Orders fits by soundness, by what they miss beyond a trace, and then by speed."""
        trace = 3 * self.problem.effort.tolerated_mass
        return (
            self.is_poor,
            not self.is_good,
            max(self.plan.unreached_mass - trace, 0),
            self.plan.seconds,
        )
