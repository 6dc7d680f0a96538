"""What a family of densities is: a function from a weighted sample of π to the ones it proposes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pymc_rdim.densities.mixture import Mixture
from pymc_rdim.exact.proposals import Density
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array


@dataclass(frozen=True, eq=False)
class WeightedSample:
    """What a family may learn from.

    Attributes
    ----------
    modes : Mixture
        One Student-t for each mode.
    x, weights : array
        A weighted sample of π.
    most_parts : int
        How many densities a family may propose.
    turn : int
        How many rounds came before this one.
    shortfall : tuple of array, optional
        Points and weights that lean to where the present envelope falls short.
    """

    posterior: Posterior
    modes: Mixture
    x: Array
    weights: Array
    most_parts: int
    turn: int = 0
    shortfall: tuple[Array, Array] | None = None


Family = Callable[[WeightedSample], Sequence[Density]]
