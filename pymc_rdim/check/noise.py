"""Where a noisy likelihood's estimates are too wild for any chain to enter.

An unbiased estimate whose log has the standard deviation s is usually s²/2 nats too low (Pitt and
others, 2012). So a region beside the draws can look empty, and still hold mass.
"""

import numpy as np

from pymc_rdim.check.territory import Territory
from pymc_rdim.numerics import Array, Rng

POINTS, REPEATS, STRETCH = 24, 6, 2.5  # The points are draws, pushed this many times as far out.
# Past this standard deviation, and this multiple of the usual one, a chain never enters.
WILD, WILDER = 5.0, 4.0
VARIANCE_DOUBT = 2.0  # So few repeats often understate a variance by this factor.


def wild_noise(territory: Territory, rng: Rng) -> Array:
    """Return points beside the draws where π may be high, though its estimates are not."""
    posterior, centre = territory.posterior, np.median(territory.draws.x, axis=0)
    draws = rng.choice(territory.draws.x, POINTS)
    x = posterior.wrapped(np.vstack([draws[: POINTS // 4], centre + STRETCH * (draws - centre)]))
    logp = posterior.estimates(x, REPEATS)
    spread = np.nan_to_num(logp.std(axis=1, ddof=1))
    is_wild = spread > max(WILD, WILDER * np.median(spread[: POINTS // 4]))
    hope = logp.mean(axis=1) + VARIANCE_DOUBT * spread**2 / 2
    return x[is_wild & (hope > territory.floor)]
