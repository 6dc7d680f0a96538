"""Scanning a few lone parameters across their priors, in a model with many other coordinates.

There no distance shows that one coordinate has a value of its own, and scouts that move them all
soon hop out of a light mode.
"""

import numpy as np

from pymc_rdim.budgets import SMALL_SIZE
from pymc_rdim.check.territory import LIGHT_MODE_NATS, Territory
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng

LINES, LONGEST_VARIABLE = 6, 3
POINTS, REACH = 48, 3.5  # On a line, and its half length in the prior's scales.
FINER_POINTS = 8  # Between the neighbours of each summit.


def line_summits(territory: Territory, rng: Rng) -> Walkers:
    """Return the high summits that a valley parts from the draws, on lines through one of them."""
    posterior, space = territory.posterior, territory.posterior.space
    x, logp = territory.draws.x[territory.draws.logp.argmax()], territory.draws.logp.max()
    is_lone = space.spread([where.size <= LONGEST_VARIABLE for where in space.coordinates])
    is_lone &= ~space.is_integer & (posterior.size > SMALL_SIZE) & (not posterior.is_noisy)
    found = [territory.draws.take(slice(0))]
    for column in rng.permutation(np.flatnonzero(is_lone))[:LINES]:
        summits = _summits(posterior, x, column, rng)
        high = summits.take(summits.logp > logp - LIGHT_MODE_NATS)
        found.append(high.take(np.array([territory.valley(y) is not None for y in high.x], bool)))
    return Walkers.joined(found)


def _summits(posterior: Posterior, x: Array, column: int, rng: Rng) -> Walkers:
    prior = posterior.rough_prior
    spacing = 2 * prior.scale[column] * (1 if prior.boxed[column] else REACH) / POINTS
    grid = prior.centre[column] + spacing * (np.arange(POINTS) + rng.random() - POINTS / 2)

    def at(values: Array) -> Walkers:
        line = np.tile(x, (values.size, 1))
        line[:, column] = values.ravel()
        return Walkers.at(posterior, posterior.space.rounded(posterior.wrapped(line)))

    logp = at(grid).logp
    tops = grid[1:-1][(logp[1:-1] > logp[:-2]) & (logp[1:-1] > logp[2:])]
    tops = tops[np.abs(tops - x[column]) > spacing]
    finer = at(tops[:, None] + spacing * np.linspace(-1, 1, FINER_POINTS + 2)[1:-1])
    best = finer.logp.reshape(len(tops), FINER_POINTS).argmax(axis=1)
    return finer.take(FINER_POINTS * np.arange(len(tops)) + best)
