"""The peaks that the searchers have found, each with Laplace's approximation.

A summit x with frame F, where F Fᵀ = (−∇² log π)⁻¹, has a mass of about π(x) |F| (2π)^(d/2)
(Tierney and Kadane, 1986). At r standard deviations from it, log π should have dropped by r² / 2.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, permutations

import numpy as np

from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, log_sum_exp
from pymc_rdim.search.peaks.climb import Climbers, climb
from pymc_rdim.search.peaks.symmetries import Labels
from pymc_rdim.search.start import SearchReport, Start

NEGLIGIBLE = 12.0  # A mode this many nats of mass below the best is dropped.
MAX_MODES = 64  # Each is a component that every trial must evaluate.
LAPLACE_DF = 10  # At least: tails a little heavier than the normal's.
FIRST_WIDTH = 0.1  # Of the prior's scale: the guess at a posterior's, before any is measured.
# Within a known mode, log π has dropped by at least half of what it predicts, less this many nats.
SLACK = 0.5
SMALL_DROP = 5  # Nats added to a predicted drop, or any error near a summit would be a surprise.
# A peak is compact if, two standard deviations along each of its longest axes, log π has dropped by
# under twice the quadratic's two nats on one side at least. On a curved ridge it drops on both.
COMPACT_AXES, COMPACT_DROP = 4, 4


@dataclass(frozen=True, eq=False)
class Peak:
    """Where a climb ended, with the Laplace approximation there.

    It is ``regular`` if the surface there is a quadratic maximum, not a wall, ridge or spike, and
    ``compact`` if the quadratic still roughly holds two standard deviations away.
    """

    logp: float
    laplace: StudentT
    regular: bool
    compact: bool = False

    @property
    def log_mass(self) -> float:
        """Laplace's estimate of the log of the mass."""
        return self.logp + self.laplace.log_volume + len(self.laplace.mean) / 2 * np.log(2 * np.pi)


def heavy_among(peaks: Sequence[Peak]) -> list[Peak]:
    """Return those that may carry mass, of peaks that are in order of it."""
    # An improper posterior's top may be so high that subtracting leaves it as it is.
    return [peak for peak in peaks if peak.log_mass >= peaks[0].log_mass - NEGLIGIBLE][:MAX_MODES]


@dataclass
class Survey:
    """The distinct peaks found so far, heaviest first.

    Attributes
    ----------
    probes : Walkers
        The starts, then the first dispersed points.
    labels : Labels, optional
        If set, each peak has its labels in order, and stands for all its copies.
    phases : array of int
        The coordinates of intervals whose ends meet.
    rugged : array of bool
        The coordinates along which the density has many maxima.
    loose : list of array
        For rugged coordinates, masks of the others that mean nothing without them.
    """

    posterior: Posterior
    start: Start
    probes: Walkers
    peaks: list[Peak] = field(default_factory=list)
    report: SearchReport = field(default_factory=SearchReport)
    labels: Labels | None = None
    phases: Array = field(default_factory=lambda: np.zeros(0, int))
    rugged: Array = field(default_factory=lambda: np.zeros(0, bool))
    loose: list[Array] = field(default_factory=list)

    @property
    def heavy(self) -> list[Peak]:
        """The peaks that may carry mass."""
        return heavy_among(self.peaks)

    @property
    def is_symmetric(self) -> bool:
        """Whether there are labels or phases."""
        return self.labels is not None or bool(self.phases.size)

    @property
    def copies(self) -> list[Peak]:
        """The heavy peaks in every labelling, or in as many as there is room for."""
        count = 1 if self.labels is None else len(self.labels.keys)
        orders = map(np.array, permutations(range(count)))
        copies = (self.relabelled(peak, order) for order in orders for peak in self.heavy)
        return list(islice(copies, MAX_MODES))

    @property
    def is_regular(self) -> bool:
        """Whether quadratic maxima account for everything that was seen to be high."""
        top = self.peaks[0]
        rivals = self.heavy + [peak for peak in self.peaks if peak.logp > top.logp]
        return all(peak.regular for peak in rivals)

    def ordered(self, x: Array) -> Array:
        """Put each row's labels in order."""
        return x if self.labels is None else self.labels.ordered(x)

    def relabelled(self, peak: Peak, order: Array | None = None) -> Peak:
        """Return a copy of a peak: by default, the one whose labels are in order."""
        if self.labels is None:
            return peak
        old = peak.laplace
        order = np.argsort(old.mean[self.labels.keys]) if order is None else order
        rows = self.labels.permuted(np.vstack([old.mean, old.factor.T]), order)
        return replace(peak, laplace=StudentT.from_frame(rows[0], rows[1:].T, old.df))

    def squared_radius(self, peak: Peak, x: Array) -> Array:
        """Return how far each row is from a peak, in its nearest labelling and turn."""
        x = self.posterior.space.wrapped(self.ordered(x), peak.laplace.mean)
        return peak.laplace.squared_radius(x)

    def _is_repeated(self, x: Array, logp: float) -> bool:
        """Say whether a summit is a known one, and not a narrower peak that stands on it."""
        as_high = (peak for peak in self.peaks if logp < peak.logp + 1)
        return any(self.squared_radius(peak, x[None])[0] < 1 for peak in as_high)

    def label(self, labels: Labels) -> None:
        """From now on, count the copies of a peak as one."""
        peaks, self.peaks, self.labels = self.peaks, [], labels
        for peak in peaks:
            if not self._is_repeated(peak.laplace.mean, peak.logp):
                self.peaks.append(self.relabelled(peak))

    def is_known(self, x: Array, logp: Array) -> Array:
        """Say which points lie within a known mode, no higher than it predicts."""
        size, known = self.posterior.size, np.zeros(len(x), bool)
        bulk = size + 2 * np.sqrt(2 * size)  # Two standard deviations above the mean of χ².
        for peak in self.peaks:
            if peak.regular:
                squared_radius = self.squared_radius(peak, x)
                drop = squared_radius / 2
                known |= (squared_radius < bulk) & (logp < peak.logp - drop / 2 + SLACK)
        return known

    def surprise(self, x: Array, logp: Array) -> Array:
        """Return each point's excess over the known modes' quadratics, as a share of their drop."""
        parts = [peak.logp - self.squared_radius(peak, x) / 2 for peak in self.peaks[:MAX_MODES]]
        predicted = log_sum_exp(np.array(parts), axis=0)
        drop = max(peak.logp for peak in self.peaks) - predicted
        return np.nan_to_num((logp - predicted) / (np.abs(drop) + SMALL_DROP), nan=-1.0)

    def add(self, climbers: Climbers, finished: Array) -> list[Peak]:
        """Record where climbs ended; return the peaks that are new."""
        new, df = [], max(LAPLACE_DF, 2 * self.posterior.size)
        is_usable = finished & ~climbers.merged & np.isfinite(climbers.frame).all(axis=(1, 2))
        # Of several that ended together, the regular and then the highest is kept.
        order = np.lexsort((-climbers.logp, ~climbers.regular))
        for i in order[is_usable[order]]:
            x, logp, is_regular = climbers.x[i], climbers.logp[i], bool(climbers.regular[i])
            laplace = StudentT.from_frame(x, climbers.frame[i], df)
            is_on_slope = not is_regular and self.is_known(x[None], logp[None])[0]
            if is_on_slope or self._is_repeated(x, logp) or not np.isfinite(laplace.log_volume):
                continue
            is_compact = is_regular and self._is_compact(laplace, logp)
            new.append(self.relabelled(Peak(float(logp), laplace, is_regular, is_compact)))
            self.peaks.append(new[-1])
        self.peaks.sort(key=lambda peak: -peak.log_mass)
        return new

    def _is_compact(self, laplace: StudentT, logp: float) -> bool:
        axes, lengths, _ = np.linalg.svd(laplace.factor)
        offsets = 2 * (axes * lengths).T[:COMPACT_AXES]
        either_side = laplace.mean + np.concatenate([offsets, -offsets])
        drops = logp - self.posterior.log_density(either_side).reshape(2, -1)
        return bool((drops.min(axis=0) < COMPACT_DROP).all())

    def follow(self, x: Array, logp: Array) -> list[Peak]:
        """Climb from more points; return the new peaks."""
        top = self.peaks[0]
        frame = top.laplace.factor if top.regular else first_frame(self.posterior)
        floor = top.log_mass - 2 * NEGLIGIBLE if top.regular else -np.inf
        climbers = climb(self.posterior, self.ordered(x), logp, frame, self.is_known, floor)
        return self.add(climbers, np.ones(len(x), bool))


def first_frame(posterior: Posterior) -> Array:
    """Return the frame that a climb starts with, where nothing is known."""
    return np.diag(FIRST_WIDTH * posterior.rough_prior.scale)
