"""The proposers of densities. One that fails proposes nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pymc_rdim.densities.mixture import Density, Mixture
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.numerics import Array


@dataclass(frozen=True, eq=False)
class Knowledge:
    """What a family may learn from.

    Attributes
    ----------
    modes : Mixture
        One Student-t for each mode.
    x, weights : array
        A weighted sample of π.
    most_parts : int
        How many densities a family may propose.
    """

    problem: Problem
    modes: Mixture
    x: Array
    weights: Array
    most_parts: int


Family = Callable[[Knowledge], Sequence[Density]]
