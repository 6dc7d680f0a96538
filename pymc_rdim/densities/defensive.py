"""A mixture under construction, with heavy tails that keep the whole space covered.

    h = (1 − α) · core + α · (wide copies of each mode) + patches

so that π/h stays bounded where the core is too thin (Hesterberg, 1995).
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_rdim.densities.mixture import Mixture
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.densities.triangular.density import Triangular
from pymc_rdim.exact.proposals import Density

DEFENSIVE_SHARE = 0.03  # α. It costs about this share of the trials.
WIDENING = 1.5
DEGREES = 1.0, 3.0  # A wide copy has half its mode's degrees of freedom, within these.
LEAST_SHAPED_SHARE = 0.1  # A map with this much of the core gets a wide copy too, in its own shape.
PATCH_SHARE, KEPT_PATCHES = 0.02, 3  # Older ones have been stacked into the core, or were no use.
TAIL_DF, TAIL_NATS = 3.0, 3.0  # `widened` adds about this many nats to a typical draw's depth.


@dataclass(frozen=True, eq=False)
class DefensiveMixture:
    """The parts of an envelope.

    Attributes
    ----------
    core : Mixture
        The densities that were fitted.
    modes : Mixture
        One Student-t for each mode.
    patches : tuple of Mixture
        Densities around places that the core was seen to neglect, however little mass they held.
    """

    core: Mixture
    modes: Mixture
    patches: tuple[Mixture, ...] = ()

    @cached_property
    def density(self) -> Mixture:
        """The whole mixture."""
        tails: list[tuple[float, Density]] = [
            (
                DEFENSIVE_SHARE * weight,
                mode.widened(WIDENING, float(np.clip(mode.df / 2, *DEGREES))),
            )
            for weight, mode in self.students
        ]
        maps = [(w, part) for w, part in self.core.parts() if isinstance(part, Triangular)]
        weight, heaviest = max(maps, key=lambda pair: pair[0], default=(0.0, None))
        if heaviest is not None and weight > LEAST_SHAPED_SHARE:
            tails.append((2 * DEFENSIVE_SHARE, heaviest.widened(WIDENING)))
        patches = [(PATCH_SHARE, patch) for patch in self.patches]
        return Mixture.of([(1 - DEFENSIVE_SHARE, self.core), *tails, *patches])

    @property
    def students(self) -> list[tuple[float, StudentT]]:
        """Each mode's weight and Student-t."""
        return [(w, mode) for w, mode in self.modes.parts() if isinstance(mode, StudentT)]

    @property
    def main_mode(self) -> StudentT:
        """The heaviest mode's Student-t."""
        return self.students[int(np.argmax(self.modes.weights))][1]

    def widened(self) -> Mixture:
        """Return a density that goes well into the tails of every mode."""
        width = 1 + TAIL_NATS / len(self.main_mode.mean)
        return Mixture.of((w, mode.widened(width, TAIL_DF)) for w, mode in self.students)

    def patched(self, patch: Mixture) -> "DefensiveMixture":
        """Return it with one more patch."""
        return replace(self, patches=(*self.patches, patch)[-KEPT_PATCHES:])

    def joined_by(self, density: Density | None, odds: float = 1.0) -> "DefensiveMixture":
        """Return it with another density in its core, at these odds against the rest."""
        if density is None:
            return self
        return replace(self, core=Mixture.of([(odds, density), (1.0, self.core)]))
