"""The check that no family of envelope can touch, as it shares none of their assumptions.

Chains that share an envelope agree with each other about a wrong answer. This gives what
independent chains from dispersed starts would: a sign of mass where the draws never go.
"""

from dataclasses import dataclass

import numpy as np

from pymc_rdim.budgets import Allowance
from pymc_rdim.check.drift import drift
from pymc_rdim.check.lines import line_summits
from pymc_rdim.check.noise import wild_noise
from pymc_rdim.check.scouts import Scouts
from pymc_rdim.check.sites import site_starts
from pymc_rdim.check.starts import scout_starts
from pymc_rdim.check.territory import Territory
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng

DRAWS = Allowance(0.5, 128, 256)  # Half map the territory, and half are tested for drift.
SCOUTS = Allowance(0.001, 16, 48)
# Starts that are tried, to choose the scouts' from.
TRIES, TRIED_FLOATS = Allowance(0.01, 1000, 3000), 2**21
DRIFTERS = 4  # Of walkers that drift, the farthest go on as scouts.


@dataclass(frozen=True, eq=False)
class Opinion:
    """What the check found.

    Attributes
    ----------
    scouts : int
        How many set out.
    leads, heights
        The scouts that settled where the draws never go, and their log π with
        credit for the width of the place.
    arrived : Walkers
        Those that came among the draws. A few draws there do not show that there are enough.
    drifting : array of bool
        The coordinates in which the draws do not follow π.
    wild : array
        Points where a noisy likelihood may hide mass.
    """

    territory: Territory
    scouts: int
    leads: Walkers
    heights: Array
    arrived: Walkers
    drifting: Array
    wild: Array


def second_opinion(
    posterior: Posterior, draws: Walkers, hints: Array, effort: float, rng: Rng
) -> Opinion:
    """Test a chain's draws, and send out scouts: from the hints, and from starts of their own.

    A hint's NaN coordinates are taken from a draw.
    """
    mapped, tested = draws.take(slice(0, None, 2)), draws.take(slice(1, None, 2))
    territory = Territory(posterior, mapped, tested)
    moved, drifting = drift(territory, tested, rng)
    if drifting.any():
        hints = np.vstack([hints, moved.x[np.argsort(-territory.distance(moved.x))[:DRIFTERS]]])
    count = SCOUTS.at(posterior.cost)
    tries = max(1, min(TRIES.at(posterior.cost), TRIED_FLOATS // posterior.size) // count)
    count = int(np.ceil(effort * count))
    hints = np.where(np.isnan(hints), rng.choice(draws.x, len(hints)), hints)
    hinted = Walkers.at(posterior, posterior.space.rounded(posterior.wrapped(hints)))
    at_sites = list(site_starts(territory, rng))
    starts, changed = zip(
        (hinted, np.zeros(hints.shape, bool)),
        scout_starts(territory, count, tries, rng),
        *at_sites,
        strict=True,
    )
    walkers = Walkers.joined(starts)
    scouts = Scouts(territory, walkers, np.vstack(changed), len(hints))
    scouts.run(rng)
    # A second mode was a summit when it was found, even if its scout has hopped away since.
    summits = Walkers.joined([walkers.take(slice(0)), *(found for found, _ in at_sites)])
    summits = summits.take((summits.logp > territory.floor) & ~territory.holds(summits))
    summits = Walkers.joined([summits, line_summits(territory, rng)])
    leads, heights = Walkers.joined([scouts.walkers, summits]), np.r_[scouts.heights, summits.logp]
    wild = wild_noise(territory, rng) if posterior.is_noisy else hints[:0]
    return Opinion(territory, len(walkers.x), leads, heights, scouts.arrived, drifting, wild)
