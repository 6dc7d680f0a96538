"""Every difference between the supported PyMC versions."""

from typing import Any

from pymc.step_methods.compound import BlockedStep
from pymc.util import get_random_generator

from pymc_rdim.numerics import Rng


class VersionedStep(BlockedStep):
    """Turns each version's per-chain hook into `begin_chain`."""

    def begin_chain(self, rng: Rng, draws: int | None) -> None:
        """Forget the last chain. ``draws`` is the number that will be kept, where PyMC tells."""
        raise NotImplementedError

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        """Start a chain, from PyMC 6.3."""
        self.begin_chain(get_random_generator(rng, copy=False), draws)

    def set_rng(self, rng: Any) -> None:
        """Start a chain, up to PyMC 6.2."""
        self.begin_chain(get_random_generator(rng, copy=False), None)
