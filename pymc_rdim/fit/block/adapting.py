"""A block's chain while tuning: when its envelope is measured, refitted and frozen."""

from collections.abc import Callable, Sequence
from typing import Any

from pymc_rdim.exact.block import BlockChain
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.fit.block.follower import Follower, unadapted
from pymc_rdim.fit.block.regression import MovingEnvelope
from pymc_rdim.fit.envelope import Envelope
from pymc_rdim.numerics import Array, Rng

REFITS = (24, 100, 400, 1600, 6400)  # Updates after which to refit, ever more rarely.
# Until the first, every update is measured. A measurement costs many updates, so then one in these.
PERIOD, COSTLY_PERIOD = 3, 8


class AdaptingBlock:
    """Updates a block, and until `freeze` learns how its envelope should follow the others.

    Parameters
    ----------
    set_others : callable
        Makes ``posterior`` the density given these values of the other variables.
    adapts : bool
        False if the envelope is the user's.
    log_c : float, optional
        The user's constant, in place of one that follows the others.
    """

    def __init__(
        self,
        posterior: Posterior,
        envelope: Envelope,
        set_others: Callable[[Sequence[Array]], None],
        rng: Rng,
        adapts: bool,
        log_c: float | None,
    ) -> None:
        self._posterior, self._set_others = posterior, set_others
        self._rng, self._log_c = rng, log_c
        start = unadapted(posterior, envelope.bound(posterior), rng, needs_walk=adapts)
        self._follower = Follower(posterior, start, set_others, rng) if adapts else None
        self._updates = 0
        self._adopt(start)

    def _adopt(self, moving: MovingEnvelope) -> None:
        # Trials that were drawn under an older envelope are dropped with it.
        self._moving = moving
        self._chain = BlockChain(self._posterior, moving.envelope, self._rng, self._log_c)

    def freeze(self) -> None:
        """Stop learning."""
        if self._follower is not None:
            self._follower.refit()
            self._adopt(self._follower.moving)
            self._follower = None

    def update(self, x: Array, others: Sequence[Array]) -> tuple[Array, dict[str, Any]]:
        """Make one transition from x; return the new state and the statistics."""
        self._updates += 1
        follower = self._follower
        if follower is not None and self._updates in REFITS:
            follower.refit()
            follower.search(others)
            self._adopt(follower.moving)
        self._set_others(others)
        period = COSTLY_PERIOD if self._posterior.is_costly else PERIOD
        if follower is not None and (self._updates < REFITS[0] or self._updates % period == 0):
            return self._chain.update(x, follower.measure(others))
        return self._chain.update(x, self._moving.warp(others))
