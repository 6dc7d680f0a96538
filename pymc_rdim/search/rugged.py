"""The search of a rugged landscape, which grows until independent searches find the same mass.

A search holds a known peak, and redraws one rugged coordinate with those that lose their meaning
without it, as a period's phase does. The highest points race uphill, and the winners are climbed.
"""

import logging
from dataclasses import dataclass, field, replace

import numpy as np

from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.densities.student.fit import fit_student
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.numerics import Array, Rng, normalise
from pymc_rdim.search.climb import climb
from pymc_rdim.search.modes import NEGLIGIBLE, Peak, Survey
from pymc_rdim.search.settling import settle

_log = logging.getLogger(__name__)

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

    problem: Problem
    base: Peak
    column: int
    loose: Array
    grid: Array
    wiggles: Array

    @classmethod
    def measured(cls, problem: Problem, base: Peak, column: int, rng: Rng) -> "Scan":
        """Measure where the coordinate must be scanned finely, and what to redraw with it."""
        size, scale = problem.size, problem.reference.scale[column]
        line = np.tile(base.laplace.mean, (SLOPES, 1))
        grid = line[:, column] = np.sort(_fresh(problem, rng, 20 * SLOPES)[:, column])[10::20]
        is_own = np.eye(size, dtype=bool)
        some = line[:: SLOPES // PAIRS]
        redrawn = np.where(is_own[:, None], _fresh(problem, rng, PAIRS), some).reshape(-1, size)
        logp = problem.log_density(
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
        return cls(problem, base, column, loose & ~is_own[column], grid, wiggles)

    def place(self, x: Array) -> Array:
        """Return how many wiggles lie below each row."""
        return np.interp(x[:, self.column], self.grid, self.wiggles)

    def winners(self, count: int, rng: Rng) -> Walkers:
        """Scan and race; return distinct points, highest first."""
        problem, column = self.problem, self.column
        fresh = _fresh(problem, rng, count)
        x = np.where(self.loose & (rng.random(fresh.shape) < 0.8), fresh, self.base.laplace.mean)
        # Some follow the prior, where the mass is; the rest go where the peaks are narrow.
        even = (np.arange(count) + rng.random(count)) / count * np.ptp(self.wiggles)
        even = np.interp(even + self.wiggles[0], self.wiggles, self.grid)
        x[:, column] = np.where(rng.random(count) < 0.35, fresh[:, column], even)
        racers = self._distinct(Walkers(x, problem.log_density(x)), count // 60)
        for heat in range(HEATS if len(racers.x) else 0):
            x, logp = racers
            tries = STEPS * (1 + heat)
            noise = rng.standard_normal((tries, *x.shape)) * 10 ** (
                -2 * rng.random((tries, *x.shape)) ** 2
            )
            widths = np.tile(0.5 * problem.reference.scale * self.loose, (len(x), 1))
            lengths = np.gradient(self.grid) / np.gradient(self.wiggles)
            widths[:, column] = 1.5 * np.interp(x[:, column], self.grid, lengths)
            new = np.concatenate([x[None], x + widths * noise * (rng.random(noise.shape) < 0.7)])
            logps = np.r_[logp, problem.log_density(new[1:].reshape(-1, problem.size))]
            best = logps.reshape(-1, len(x)).argmax(axis=0) * len(x) + np.arange(len(x))
            moved = Walkers(new.reshape(-1, problem.size), logps).take(best)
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
            offset = self.survey.problem.space.wrapped(x - peak.laplace.mean)[rugged]
            reach = 3 * np.linalg.norm(peak.laplace.factor[rugged], axis=1)
            # A wide, low basin must not hide the narrow ones within its range.
            if (np.abs(offset) < reach).all() and (np.abs(offset) < self._lobe(peak)).all():
                return peak
        return None

    def _lobe(self, peak: Peak) -> Array:
        latest = {column: scan for (_, column), scan in self.scans.items()}
        widths = np.full(self.survey.problem.size, np.inf)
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
            self.scans[base, column] = Scan.measured(self.survey.problem, base, column, rng)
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


def search_rugged(survey: Survey, rng: Rng) -> Survey:
    """Repeat the search, larger each time, until little mass can have escaped them all."""
    effort, columns = survey.problem.effort, np.flatnonzero(survey.rugged).tolist()
    spent = [0]

    def counted(x: Array) -> Array:
        spent[0] += len(x)
        return survey.problem.evaluate(x)

    problem = replace(survey.problem, evaluate=counted)
    problem.announce("searching a rugged landscape")
    census = Census(replace(survey, problem=problem))
    census.scan(survey.peaks[0], columns[0], rng)
    census.record(_reshaped(census.survey, survey.heavy, rng), set())
    count = int(effort.search * effort.rugged_scan.at(problem.cost))
    budget = effort.search * effort.rugged_total.at(problem.cost)
    scanned, doubt = 0, np.inf
    while doubt > effort.unseen_mass and spent[0] < budget:
        census.searches += 1
        finest = 0.0
        for column in rng.permutation(columns):
            basins = list(census.found_by)
            # Every other search may start from a lesser basin, which has other neighbours.
            chances = normalise(np.log(census.shares + 1e-300) / 2)
            base = basins[0 if census.searches % 2 else rng.choice(len(basins), p=chances)]
            scan = census.scan(base, column, rng)
            winners = scan.winners(count, rng)
            census.follow(scan, winners, min(count // effort.points_per_climb + 1, 24), rng)
            finest = max(finest, scan.wiggles[-1])
        scanned += count
        # Searches that are too coarse can agree by all missing the narrowest peaks.
        doubt = census.unseen_mass + np.exp(-scanned / finest / effort.points_per_wiggle)
        _log.debug("search: %d calls, %.0f wiggles, doubt %.3f", spent[0], finest, doubt)
        count = int(count * effort.search_growth)
    basins = list(census.found_by)
    loose = [
        scan.loose & ~survey.rugged
        for scan in (census.scan(basins[0], column, rng) for column in columns)
    ]
    return replace(
        survey,
        peaks=basins,
        is_complete=bool(doubt < 3 * effort.unseen_mass),
        unseen_mass=float(doubt),
        loose=[mask for mask in loose if mask.any()],
    )


def _summits(survey: Survey, starts: Walkers, scan: Scan, floor: float, rng: Rng) -> list[Peak]:
    """Climb from each start, with first differences that stay within one wiggle."""
    problem = survey.problem
    widths = np.minimum(np.diag(scan.base.laplace.factor), 0.3 * problem.reference.scale)
    widths = np.tile(
        np.where(scan.loose, 0.1 * problem.reference.scale, widths), (len(starts.x), 1)
    )
    lengths = np.gradient(scan.grid) / np.gradient(scan.wiggles)
    widths[:, scan.column] = 0.3 * np.interp(starts.x[:, scan.column], scan.grid, lengths)
    frames = widths[:, None] * np.eye(problem.size)
    ends = climb(problem, *starts, frames, lambda x, _: np.zeros(len(x), bool), floor, 40)
    # On a flat step, a frame grows without limit.
    is_lost = ~(np.linalg.norm(ends.frame, axis=2) < 3 * problem.reference.scale).all(axis=1)
    frames[ends.regular | ~is_lost] = ends.frame[ends.regular | ~is_lost]
    peaks = [
        Peak(float(logp), StudentT.from_frame(x, frame, 10), bool(regular))
        for x, logp, frame, regular in zip(ends.x, ends.logp, frames, ends.regular, strict=True)
    ]
    return _reshaped(survey, peaks, rng, scan.base.logp)


def _reshaped(survey: Survey, peaks: list[Peak], rng: Rng, top: float = -np.inf) -> list[Peak]:
    """Let walkers measure the high peaks that have no curvature, and put all labels in order."""
    problem, top = survey.problem, max(top, *(peak.logp for peak in peaks))
    # A climb stalls at the first step of a staircase, so where it is cheap every one goes on.
    depth = NEGLIGIBLE / 2 if problem.is_costly else np.inf
    rough = [peak for peak in peaks if not peak.regular and peak.logp > top - depth]
    kept = [peak for peak in peaks if peak not in rough]
    if rough:
        starts = [np.tile(peak.laplace.mean, (12 + 2 * problem.size, 1)) for peak in rough]
        for x, logp in settle(problem, starts, [p.laplace.factor for p in rough], 24, rng):
            shape = replace(fit_student(x, steps=1), mean=x[logp.argmax()])
            kept.append(Peak(float(logp.max()), shape, regular=False))
    return [survey.relabelled(peak) for peak in kept]


def _fresh(problem: Problem, rng: Rng, count: int) -> Array:
    """Draw from the reference, less the width that it adds to the prior for safety."""
    reference = problem.reference
    return replace(reference, scale=reference.scale * np.where(reference.boxed, 1, 0.75)).sample(
        rng, count
    )


def _running_mean(values: Array, width: int = 15) -> Array:
    return np.convolve(np.pad(values, width // 2, "reflect"), np.ones(width) / width, "valid")
