"""Scouting every group or site at once, as each of many may have a second mode of its own.

Sites that share no term of the log density are searched side by side, each by its own terms and
with its own step size (Rechenberg's rule, 1973). Half of the searches first follow the data alone,
since a mode at an outlying datum may draw nothing from the prior.
"""

from collections.abc import Iterator

import numpy as np

from pymc_rdim.check.starts import KINDS
from pymc_rdim.check.territory import LIGHT_MODE_NATS, Territory
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.target.terms import collector, owners
from pymc_rdim.numerics import Array, Rng

LEAST_SITES, MOST_EFFECTS = 4, 4  # Fewer sites are left to the other scouts.
STRIDES = 1, 3  # In a field, only sites that are some way apart share no term.
STEPS_PER_EFFECT, BASE_STEPS = 14, 18
DATA_SHARE = 0.5  # Of its steps, for a search that follows the data first.
FIRST_STEP = 0.3  # Of the prior's scale.
GROWTH, SHRINKAGE = 1.7, 0.5  # Of a step size, after a gain and after a loss.
TURN = 1.1  # A gain keeps its heading. A loss turns it at random, with this pull to go back.
REACH, TIMID_REACH = 10.0, 4.0  # In the prior's scales. The user's code is not sent so far.
SCOUTS = 4  # For each set of sites.


def site_starts(territory: Territory, rng: Rng) -> Iterator[tuple[Walkers, Array]]:
    """Yield draws with one site moved to another high place, and the coordinates moved."""
    posterior, (x, other) = territory.posterior, territory.draws.x[[0, -1]]
    if posterior.structure is None:
        return
    for members in posterior.space.vectors(LEAST_SITES):
        for stride in STRIDES if len(members) <= MOST_EFFECTS else ():
            sites = members.T[rng.integers(stride) :: stride]
            moved = (x + other + territory.frame.mean) / 3
            if (owner := owners(posterior, x[None], moved[None], sites)) is not None:
                yield _rivals(territory, x, sites, owner, rng)
                break


def _rivals(
    territory: Territory, x: Array, sites: Array, owner: Array, rng: Rng
) -> tuple[Walkers, Array]:
    """Climb from the draw and from dispersed starts, and keep the best summits that differ."""
    posterior = territory.posterior
    starts = np.vstack([x, *(kind(posterior, np.array([x, x]), rng) for kind, _ in KINDS[:3])])
    search = _SiteSearch(posterior, x, sites, owner)
    ends = search.run(starts[:, sites], rng)
    scores = search.scores(ends)[0]
    gains = scores - scores[0]
    is_away = (np.abs(ends - ends[0]) > territory.frame.scale[sites]).any(axis=2)
    gains = np.where(is_away & (gains > -LIGHT_MODE_NATS), gains, -np.inf)
    best = np.argsort(-gains.max(axis=0))[:SCOUTS]
    best = best[gains.max(axis=0)[best] > -np.inf]
    rivals, rows = np.tile(x, (len(best), 1)), np.arange(len(best))[:, None]
    rivals[rows, sites[best]] = ends[gains.argmax(axis=0)[best], best]
    return Walkers.at(posterior, posterior.space.rounded(rivals)), rivals != x


class _SiteSearch:
    """Climbs of sites, held with shape (start, site, effect), while the rest stays as in x."""

    def __init__(self, posterior: Posterior, x: Array, sites: Array, owner: Array) -> None:
        assert posterior.structure is not None
        self._structure, self._x, self._sites = posterior.structure, x, sites
        self._by_site = collector(owner, len(sites))[:-1]
        prior = posterior.rough_prior
        reach = prior.scale * (TIMID_REACH if posterior.runs_user_code else REACH)
        self._limits = (prior.centre - reach)[sites], (prior.centre + reach)[sites]
        self._scale = prior.scale[sites]

    def whole(self, values: Array) -> Array:
        """Return whole rows."""
        x = np.tile(self._x, (len(values), 1))
        x[:, self._sites] = values
        return x

    def scores(self, values: Array) -> Array:
        """Return the sums of each site's terms: all of them, and then those of the data alone."""
        terms = np.fmax(self._structure.terms(self.whole(values)), -np.inf)
        every = (self._by_site @ terms.T).T
        of_data = (self._by_site @ np.where(self._structure.is_data, terms, 0).T).T
        return np.array([every, np.where(every > -np.inf, of_data, -np.inf)])

    def run(self, values: Array, rng: Rng) -> Array:
        """Return where the climbs end."""
        steps = BASE_STEPS + STEPS_PER_EFFECT * values.shape[2]
        scores, sizes = self.scores(values), np.full(values.shape[:2], FIRST_STEP)
        is_odd = np.arange(len(values))[:, None] % 2 == 1
        headings = _unit(rng.standard_normal(values.shape))
        for step in range(steps):
            new = (values + sizes[..., None] * self._scale * headings).clip(*self._limits)
            new_scores = self.scores(new)
            by_all, by_data = new_scores > scores
            gains = np.where(is_odd & (step < DATA_SHARE * steps), by_data, by_all)
            values = np.where(gains[..., None], new, values)
            scores = np.where(gains, new_scores, scores)
            sizes = np.minimum(sizes * np.where(gains, GROWTH, SHRINKAGE), 1 / FIRST_STEP)
            turned = _unit(_unit(rng.standard_normal(values.shape)) - TURN * headings)
            headings = np.where(gains[..., None], headings, turned)
        return values


def _unit(vectors: Array) -> Array:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
