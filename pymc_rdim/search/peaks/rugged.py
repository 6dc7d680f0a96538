"""The search of a rugged landscape, which grows until independent searches find the same mass.

A search holds a known peak, and redraws one rugged coordinate with those that lose their meaning
without it, as a period's phase does. The highest points race uphill, and the winners are climbed.
"""

import logging
from dataclasses import dataclass, field, replace

import numpy as np

from pymc_rdim.budgets import Allowance
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.densities.student.fit import fit_student
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng, normalise
from pymc_rdim.search.peaks.climb import climb
from pymc_rdim.search.peaks.survey import NEGLIGIBLE, Peak, Survey
from pymc_rdim.search.start import SearchReport, Status
from pymc_rdim.search.walkers.settling import settle
from pymc_rdim.stages import announce

_log = logging.getLogger(__name__)

FIRST_SCAN = Allowance(0.4, 6000, 30_000)  # For one coordinate. The user's effort multiplies this,
ALL_SCANS = Allowance(20.0, 250_000, 3_000_000)  # and this.
SEARCH_GROWTH = 1.3
POINTS_PER_CLIMB = 1200
POINTS_PER_WIGGLE = 2.0  # These many miss a peak of that width with probability 1/e.
UNSEEN_MASS = 0.025  # Searches agree once they can have missed no more than this.
SLOPES = 200  # Places along a coordinate at which its slope is measured,
NUDGE = 1e-4  # over this share of the prior's scale.
PAIRS = 50  # Points that show whether another coordinate still matters.
HEATS, STEPS = 4, 6  # Each heat of a race tries this many steps, and drops the lower half.


@dataclass(frozen=True, eq=False)
class Scan:
    """How to scan one coordinate from a peak.

    Attributes
    ----------
    loose : array of bool
        The other coordinates that are drawn afresh.
    grid, wiggles : array
        Places along the coordinate, and how many rises and falls lie below each.
    """

    posterior: Posterior
    base: Peak
    column: int
    loose: Array
    grid: Array
    wiggles: Array

    @classmethod
    def measured(cls, posterior: Posterior, base: Peak, column: int, rng: Rng) -> "Scan":
        """Measure where the coordinate must be scanned finely, and what to redraw with it."""
        size, scale = posterior.size, posterior.rough_prior.scale[column]
        line = np.tile(base.laplace.mean, (SLOPES, 1))
        grid = line[:, column] = np.sort(_fresh(posterior, rng, 20 * SLOPES)[:, column])[10::20]
        is_own = np.eye(size, dtype=bool)
        some = line[:: SLOPES // PAIRS]
        redrawn = np.where(is_own[:, None], _fresh(posterior, rng, PAIRS), some).reshape(-1, size)
        logp = posterior.log_density(
            np.vstack([line, line + NUDGE * scale * is_own[column], redrawn])
        )
        logp = np.maximum(logp, logp[np.isfinite(logp)].min(initial=base.logp))
        level, nudged, others = np.split(logp, [SLOPES, 2 * SLOPES])
        height = np.quantile(np.abs(np.diff(level)), 0.85) + 0.1
        slopes = np.minimum(np.abs(nudged - level) / height, 2) / (NUDGE * scale) + 1 / scale
        wiggles = np.cumsum(_running_mean(slopes * np.gradient(grid)))
        # A coordinate is loose if redrawing it helps as often as it harms, and by no great amount.
        before, after = level[:: SLOPES // PAIRS], others.reshape(size, PAIRS)
        low, middle, high = np.quantile(after - before, [0.15, 0.5, 0.85], axis=1)
        is_bounded = high - low < 3 * np.ptp(np.quantile(before, [0.15, 0.85])) + 6
        loose = is_bounded & (middle > -1 - 0.2 * (high - low))
        return cls(posterior, base, column, loose & ~is_own[column], grid, wiggles)

    def place(self, x: Array) -> Array:
        """Return how many wiggles lie below each row."""
        return np.interp(x[:, self.column], self.grid, self.wiggles)

    def winners(self, count: int, rng: Rng) -> Walkers:
        """Scan and race; return distinct points, highest first."""
        posterior, column = self.posterior, self.column
        fresh = _fresh(posterior, rng, count)
        x = np.where(self.loose & (rng.random(fresh.shape) < 0.8), fresh, self.base.laplace.mean)
        # Some follow the prior, where the mass is; the rest go where the peaks are narrow.
        even = (np.arange(count) + rng.random(count)) / count * np.ptp(self.wiggles)
        even = np.interp(even + self.wiggles[0], self.wiggles, self.grid)
        x[:, column] = np.where(rng.random(count) < 0.35, fresh[:, column], even)
        racers = self._distinct(Walkers(x, posterior.log_density(x)), count // 60)
        for heat in range(HEATS if len(racers.x) else 0):
            x, logp = racers
            tries = STEPS * (1 + heat)
            noise = rng.standard_normal((tries, *x.shape)) * 10 ** (
                -2 * rng.random((tries, *x.shape)) ** 2
            )
            widths = np.tile(0.5 * posterior.rough_prior.scale * self.loose, (len(x), 1))
            lengths = np.gradient(self.grid) / np.gradient(self.wiggles)
            widths[:, column] = 1.5 * np.interp(x[:, column], self.grid, lengths)
            new = np.concatenate([x[None], x + widths * noise * (rng.random(noise.shape) < 0.7)])
            logps = np.r_[logp, posterior.log_density(new[1:].reshape(-1, posterior.size))]
            best = logps.reshape(-1, len(x)).argmax(axis=0) * len(x) + np.arange(len(x))
            moved = Walkers(new.reshape(-1, posterior.size), logps).take(best)
            racers = self._distinct(moved, max(len(x) // 2, count // 400))
        return racers

    def _distinct(self, walkers: Walkers, most: int) -> Walkers:
        """Keep the highest point of each of the highest wiggles."""
        order = np.argsort(-walkers.logp)[: np.isfinite(walkers.logp).sum()]
        _, first = np.unique(self.place(walkers.x[order]) // 1.5, return_index=True)
        return walkers.take(order[np.sort(first)[:most]])


@dataclass
class Census:
    """The searches so far, and which of them reached each basin.

    A basin is told by its rugged coordinates alone, and its best peak stands for it.
    """

    survey: Survey
    found_by: dict[Peak, set[int]] = field(default_factory=dict)
    scans: dict[tuple[Peak, int], Scan] = field(default_factory=dict)
    searches: int = 0

    def basin_of(self, x: Array) -> Peak | None:
        """Return the known basin that holds a point."""
        rugged, x = self.survey.rugged, self.survey.ordered(x[None])[0]
        for peak in self.found_by:
            offset = self.survey.posterior.space.wrapped(x - peak.laplace.mean)[rugged]
            reach = 3 * np.linalg.norm(peak.laplace.factor[rugged], axis=1)
            # A wide, low basin must not hide the narrow ones within its range.
            if (np.abs(offset) < reach).all() and (np.abs(offset) < self._lobe(peak)).all():
                return peak
        return None

    def _lobe(self, peak: Peak) -> Array:
        latest = {column: scan for (_, column), scan in self.scans.items()}
        widths = np.full(self.survey.posterior.size, np.inf)
        for column, scan in latest.items():
            ends = scan.place(peak.laplace.mean[None]) + np.array([-3, 3])
            widths[column] = np.ptp(np.interp(ends, scan.wiggles, scan.grid)) / 2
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

    def scan(self, base: Peak, column: int, rng: Rng) -> Scan:
        """Return the scan of a coordinate from a peak, measuring it only once."""
        if (base, column) not in self.scans:
            self.scans[base, column] = Scan.measured(self.survey.posterior, base, column, rng)
        return self.scans[base, column]

    def follow(self, scan: Scan, winners: Walkers, most: int, rng: Rng) -> None:
        """Note the known basins among the winners, and climb from the best of the others."""
        rows: list[int] = []
        for row, (x, logp) in enumerate(zip(*winners, strict=True)):
            basin = self.basin_of(x)
            if basin is not None and logp <= basin.logp + 0.5:
                self.found_by[basin].add(self.searches)
            elif len(rows) == most:
                break
            else:
                rows.append(row)
        if rows:
            floor = next(iter(self.found_by)).log_mass - NEGLIGIBLE
            peaks = _summits(self.survey, winners.take(np.array(rows)), scan, floor, rng)
            self.record(peaks, {self.searches})


def scan_rugged(survey: Survey, rng: Rng) -> None:
    """Repeat the search, larger each time, until little mass can have escaped them all."""
    if not survey.rugged.any():
        return
    effort, columns = survey.start.effort, np.flatnonzero(survey.rugged).tolist()
    spent = [0]

    def counted(x: Array) -> Array:
        spent[0] += len(x)
        return survey.posterior.evaluate(x)

    posterior = replace(survey.posterior, evaluate=counted)
    announce("searching a rugged landscape")
    census = Census(replace(survey, posterior=posterior))
    census.scan(survey.peaks[0], columns[0], rng)
    census.record(_reshaped(census.survey, survey.heavy, rng), set())
    count = int(effort * FIRST_SCAN.at(posterior.cost))
    budget = effort * ALL_SCANS.at(posterior.cost)
    scanned, doubt = 0, np.inf
    while doubt > UNSEEN_MASS and spent[0] < budget:
        census.searches += 1
        finest = 0.0
        for column in rng.permutation(columns):
            basins = list(census.found_by)
            # Every other search may start from a lesser basin, which has other neighbours.
            chances = normalise(np.log(census.shares + 1e-300) / 2)
            base = basins[0 if census.searches % 2 else rng.choice(len(basins), p=chances)]
            scan = census.scan(base, column, rng)
            winners = scan.winners(count, rng)
            census.follow(scan, winners, min(count // POINTS_PER_CLIMB + 1, 24), rng)
            finest = max(finest, scan.wiggles[-1])
        scanned += count
        # Searches that are too coarse can agree by all missing the narrowest peaks.
        doubt = census.unseen_mass + np.exp(-scanned / finest / POINTS_PER_WIGGLE)
        _log.debug("search: %d calls, %.0f wiggles, doubt %.3f", spent[0], finest, doubt)
        count = int(count * SEARCH_GROWTH)
    basins = list(census.found_by)
    loose = [
        scan.loose & ~survey.rugged
        for scan in (census.scan(basins[0], column, rng) for column in columns)
    ]
    survey.peaks, survey.loose = basins, [mask for mask in loose if mask.any()]
    status = Status.COMPLETE if doubt < 3 * UNSEEN_MASS else Status.UNFINISHED
    survey.report = SearchReport(status, unseen_mass=float(doubt))


def _summits(survey: Survey, starts: Walkers, scan: Scan, floor: float, rng: Rng) -> list[Peak]:
    """Climb from each start, with first differences that stay within one wiggle."""
    posterior = survey.posterior
    widths = np.minimum(np.diag(scan.base.laplace.factor), 0.3 * posterior.rough_prior.scale)
    widths = np.tile(
        np.where(scan.loose, 0.1 * posterior.rough_prior.scale, widths), (len(starts.x), 1)
    )
    lengths = np.gradient(scan.grid) / np.gradient(scan.wiggles)
    widths[:, scan.column] = 0.3 * np.interp(starts.x[:, scan.column], scan.grid, lengths)
    frames = widths[:, None] * np.eye(posterior.size)
    ends = climb(posterior, *starts, frames, lambda x, _: np.zeros(len(x), bool), floor, 40)
    # On a flat step, a frame grows without limit.
    is_lost = ~(np.linalg.norm(ends.frame, axis=2) < 3 * posterior.rough_prior.scale).all(axis=1)
    frames[ends.regular | ~is_lost] = ends.frame[ends.regular | ~is_lost]
    peaks = [
        Peak(float(logp), StudentT.from_frame(x, frame, 10), bool(regular))
        for x, logp, frame, regular in zip(ends.x, ends.logp, frames, ends.regular, strict=True)
    ]
    return _reshaped(survey, peaks, rng, scan.base.logp)


def _reshaped(survey: Survey, peaks: list[Peak], rng: Rng, top: float = -np.inf) -> list[Peak]:
    """Let walkers measure the high peaks that have no curvature, and put all labels in order."""
    posterior, top = survey.posterior, max(top, *(peak.logp for peak in peaks))
    # A climb stalls at the first step of a staircase, so where it is cheap every one goes on.
    depth = NEGLIGIBLE / 2 if posterior.is_costly else np.inf
    rough = [peak for peak in peaks if not peak.regular and peak.logp > top - depth]
    kept = [peak for peak in peaks if peak not in rough]
    if rough:
        starts = [np.tile(peak.laplace.mean, (12 + 2 * posterior.size, 1)) for peak in rough]
        for x, logp in settle(posterior, starts, [p.laplace.factor for p in rough], 24, rng):
            shape = replace(fit_student(x, steps=1), mean=x[logp.argmax()])
            kept.append(Peak(float(logp.max()), shape, regular=False))
    return [survey.relabelled(peak) for peak in kept]


def _fresh(posterior: Posterior, rng: Rng, count: int) -> Array:
    """Draw from the rough_prior, less the width that it adds to the prior for safety."""
    rough_prior = posterior.rough_prior
    return replace(
        rough_prior, scale=rough_prior.scale * np.where(rough_prior.boxed, 1, 0.75)
    ).sample(rng, count)


def _running_mean(values: Array, width: int = 15) -> Array:
    return np.convolve(np.pad(values, width // 2, "reflect"), np.ones(width) / width, "valid")
