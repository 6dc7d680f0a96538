"""The search of a rugged landscape, which grows until independent searches find the same mass.

A search runs along each rugged coordinate from a known peak, and climbs from the best points. If k
of n searches reached a basin, all would miss one like it with probability about
m = (1 − k / (n + 1))ⁿ. So the mass that they missed is about Σ mass · m / (1 − m), over the basins
that they found (Horvitz and Thompson, 1952).
"""

import logging
from dataclasses import dataclass, field, replace

import numpy as np

from pymc_rdim.budgets import Allowance
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.densities.student.fit import fit_student
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.numerics import Array, Rng, normalise
from pymc_rdim.search.peaks.climb import climb
from pymc_rdim.search.peaks.survey import LAPLACE_DF, NEGLIGIBLE, SLACK, Peak, Survey
from pymc_rdim.search.peaks.transect import Transect
from pymc_rdim.search.start import SearchReport, Status
from pymc_rdim.search.walkers.settling import settle
from pymc_rdim.stages import announce

_log = logging.getLogger(__name__)

FIRST_SCAN = Allowance(0.4, 6000, 30_000)  # For one coordinate. The user's effort multiplies this,
ALL_SCANS = Allowance(20.0, 250_000, 3_000_000)  # and this.
# Faster growth reaches narrow peaks sooner, but leaves fewer searches to agree.
SEARCH_GROWTH = 1.3
POINTS_PER_CLIMB, MAX_CLIMBS = 1200, 24  # Shares a search's cost between its points and its climbs.
CLIMB_STEPS = 40  # A winner starts near its summit.
POINTS_PER_WIGGLE = 2.0  # These many miss a peak of that width with probability 1/e.
UNSEEN_MASS = 0.025  # Searches agree once they can have missed no more than this.
UNFINISHED_MASS = 3 * UNSEEN_MASS  # Only past this does a search that ran out of budget say so.
# A basin ends at the nearer: in standard deviations, or wiggles.
BASIN_WIDTHS, BASIN_WIGGLES = 3, 3
LOST_WIDTH = 3  # Prior scales. On a flat step, a frame grows without limit.
BASE_WALKERS, SWEEPS = 12, 24  # With two more for each coordinate: enough for a rough covariance.
LEAST_SHARE = 1e-300  # Keeps a logarithm finite.


@dataclass
class Census:
    """The searches so far, and which of them reached each basin.

    A basin is told by its rugged coordinates alone, and its best peak stands for it.
    """

    survey: Survey
    found_by: dict[Peak, set[int]] = field(default_factory=dict)
    transects: dict[tuple[Peak, int], Transect] = field(default_factory=dict)
    searches: int = 0

    def basin_of(self, x: Array) -> Peak | None:
        """Return the known basin that holds a point."""
        rugged, x = self.survey.rugged, self.survey.ordered(x[None])[0]
        for peak in self.found_by:
            offset = self.survey.posterior.space.wrapped(x - peak.laplace.mean)[rugged]
            widths = BASIN_WIDTHS * np.linalg.norm(peak.laplace.factor[rugged], axis=1)
            # A wide, low basin must not hide the narrow ones within its range.
            if (np.abs(offset) < widths).all() and (np.abs(offset) < self._lobe(peak)).all():
                return peak
        return None

    def _lobe(self, peak: Peak) -> Array:
        """Return the length of a few wiggles at a peak, along each rugged coordinate."""
        latest = {column: transect for (_, column), transect in self.transects.items()}
        widths = np.full(self.survey.posterior.size, np.inf)
        for column, transect in latest.items():
            ends = transect.place(peak.laplace.mean[None]) + BASIN_WIGGLES * np.array([-1, 1])
            widths[column] = np.ptp(np.interp(ends, transect.wiggles, transect.grid)) / 2
        return widths[self.survey.rugged]

    def record(self, peaks: list[Peak], finders: set[int]) -> None:
        """Add peaks, each to its basin."""
        for peak in peaks:
            old = self.basin_of(peak.laplace.mean) or peak
            seen = self.found_by.pop(old, set()) | finders
            self.found_by[max(old, peak, key=lambda p: p.logp + p.log_mass)] = seen
        self.found_by = dict(sorted(self.found_by.items(), key=lambda item: -item[0].log_mass))

    @property
    def shares(self) -> Array:
        """Each basin's share of the known mass."""
        return normalise(np.array([peak.log_mass for peak in self.found_by]))

    @property
    def unseen_mass(self) -> float:
        """Horvitz and Thompson's estimate of the mass that every search missed, over the rest."""
        times = np.array([max(len(seen), 1) for seen in self.found_by.values()])
        missed = (1 - times / (self.searches + 1)) ** self.searches
        return float(self.shares @ (missed / (1 - missed)))

    def transect(self, base: Peak, column: int, rng: Rng) -> Transect:
        """Return the line along a coordinate through a peak, measuring it only once."""
        key = base, column
        if key not in self.transects:
            self.transects[key] = Transect.measured(self.survey.posterior, base, column, rng)
        return self.transects[key]

    def search(self, columns: list[int], count: int, rng: Rng) -> float:
        """Search each coordinate with so many points; return the most wiggles that any has."""
        self.searches += 1
        climbs, most_wiggles = min(count // POINTS_PER_CLIMB + 1, MAX_CLIMBS), 1.0
        for column in rng.permutation(columns):
            transect = self.transect(self._base(rng), column, rng)
            self._follow(transect, transect.winners(count, rng), climbs, rng)
            most_wiggles = max(most_wiggles, transect.wiggles[-1])
        return most_wiggles

    def _base(self, rng: Rng) -> Peak:
        """Return the heaviest basin or, in every other search, any: each has its own neighbours."""
        basins = list(self.found_by)
        if self.searches % 2 == 1:
            return basins[0]
        root_shares = normalise(np.log(self.shares + LEAST_SHARE) / 2)
        return basins[rng.choice(len(basins), p=root_shares)]

    def _follow(self, transect: Transect, winners: Walkers, most: int, rng: Rng) -> None:
        """Note the known basins among the winners, and climb from the best of the others."""
        rows: list[int] = []
        for row, (x, logp) in enumerate(zip(*winners, strict=True)):
            basin = self.basin_of(x)
            if basin is not None and logp <= basin.logp + SLACK:
                self.found_by[basin].add(self.searches)
            elif len(rows) == most:
                break
            else:
                rows.append(row)
        if rows:
            floor = next(iter(self.found_by)).log_mass - NEGLIGIBLE
            peaks = _summits(self.survey, winners.take(np.array(rows)), transect, floor, rng)
            self.record(peaks, {self.searches})


def scan_rugged(survey: Survey, rng: Rng) -> None:
    """Repeat the search, larger each time, until little mass can have escaped them all."""
    if not survey.rugged.any():
        return
    effort, columns = survey.start.effort, np.flatnonzero(survey.rugged).tolist()
    spent = 0

    def counted(x: Array) -> Array:
        nonlocal spent
        spent += len(x)
        return survey.posterior.evaluate(x)

    posterior = replace(survey.posterior, evaluate=counted)
    announce("searching a rugged landscape")
    census = Census(replace(survey, posterior=posterior))
    census.transect(survey.peaks[0], columns[0], rng)
    census.record(_reshaped(census.survey, survey.heavy, rng), set())
    count = int(effort * FIRST_SCAN.at(posterior.cost))
    budget = effort * ALL_SCANS.at(posterior.cost)
    scanned, doubt = 0, np.inf
    while doubt > UNSEEN_MASS and spent < budget:
        wiggles = census.search(columns, count, rng)
        scanned += count
        # Searches that are too coarse can agree by all missing the narrowest peaks.
        doubt = census.unseen_mass + np.exp(-scanned / wiggles / POINTS_PER_WIGGLE)
        _log.debug("search: %d calls, %.0f wiggles, doubt %.3f", spent, wiggles, doubt)
        count = int(count * SEARCH_GROWTH)
    basins = list(census.found_by)
    loose = [census.transect(basins[0], column, rng).loose & ~survey.rugged for column in columns]
    survey.peaks, survey.loose = basins, [mask for mask in loose if mask.any()]
    status = Status.COMPLETE if doubt < UNFINISHED_MASS else Status.UNFINISHED
    survey.report = SearchReport(status, unseen_mass=float(doubt))


def _summits(
    survey: Survey, starts: Walkers, transect: Transect, floor: float, rng: Rng
) -> list[Peak]:
    """Climb from each start, unless it is bound for a log mass below the floor."""

    def none_known(x: Array, logp: Array) -> Array:
        return np.zeros(len(x), bool)

    posterior, frames = survey.posterior, transect.first_frames(starts.x)
    ends = climb(posterior, *starts, frames, none_known, floor, CLIMB_STEPS)
    is_narrow = np.linalg.norm(ends.frame, axis=2) < LOST_WIDTH * posterior.rough_prior.scale
    is_trusted = ends.regular | is_narrow.all(axis=1)
    frames[is_trusted] = ends.frame[is_trusted]
    peaks = [
        Peak(float(logp), StudentT.from_frame(x, frame, LAPLACE_DF), bool(regular))
        for x, logp, frame, regular in zip(ends.x, ends.logp, frames, ends.regular, strict=True)
    ]
    return _reshaped(survey, peaks, rng, transect.base.logp)


def _reshaped(survey: Survey, peaks: list[Peak], rng: Rng, top: float = -np.inf) -> list[Peak]:
    """Let walkers measure the high peaks that have no curvature, and put all labels in order."""
    posterior, top = survey.posterior, max(top, *(peak.logp for peak in peaks))
    # A climb stalls at the first step of a staircase, so where it is cheap every one goes on.
    depth = NEGLIGIBLE / 2 if posterior.is_costly else np.inf
    rough = [peak for peak in peaks if not peak.regular and peak.logp > top - depth]
    kept = [peak for peak in peaks if peak not in rough]
    if rough:
        count = BASE_WALKERS + 2 * posterior.size
        starts = [np.tile(peak.laplace.mean, (count, 1)) for peak in rough]
        frames = [peak.laplace.factor for peak in rough]
        for x, logp in settle(posterior, starts, frames, SWEEPS, rng):
            shape = replace(fit_student(x, steps=1), mean=x[logp.argmax()])
            kept.append(Peak(float(logp.max()), shape, regular=False))
    return [survey.relabelled(peak) for peak in kept]
