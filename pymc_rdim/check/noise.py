"""Where a noisy likelihood's estimates are too wild for any chain to enter.

An unbiased estimate whose log has the standard deviation s is usually s²/2 nats too low (Pitt and
others, 2012). So a region beside the draws can look empty, and still hold mass.
"""

import numpy as np

from pymc_rdim.check.territory import HEAVY_NATS, Territory
from pymc_rdim.numerics import Array, Rng

POINTS, STRETCH = 24, 2.5  # The points are draws, pushed this many times as far out.
# Past this standard deviation, and this multiple of the usual one, a chain never enters.
WILD, WILDER, USUAL_POINTS = 5.0, 4.0, 5
# A few repeats pick the suspects, and more judge them. So many may understate a variance by this.
FEW_REPEATS, FEW_DOUBT, MANY_REPEATS, MANY_DOUBT, SUSPECTS = 6, 2.0, 30, 1.2, 6


def wild_noise(territory: Territory, rng: Rng) -> Array:
    """Return points beside the draws where π may be high, though its estimates are not."""
    posterior, centre = territory.posterior, np.median(territory.draws.x, axis=0)
    draws = rng.choice(territory.draws.x, POINTS)
    usual = np.median(_spread(posterior.estimates(draws[:USUAL_POINTS], FEW_REPEATS)))
    x = posterior.wrapped(centre + STRETCH * (draws - centre))
    for repeats, doubt in ((FEW_REPEATS, FEW_DOUBT), (MANY_REPEATS, MANY_DOUBT)):
        logp = posterior.estimates(x, repeats)
        spread = _spread(logp)
        is_high = logp.mean(axis=1) + doubt * spread**2 / 2 > territory.floor + HEAVY_NATS
        x = x[is_high & (spread > max(WILD, WILDER * usual))][:SUSPECTS]
        if not len(x):
            break
    return x


def _spread(logp: Array) -> Array:
    return np.nan_to_num(logp.std(axis=1, ddof=1))
