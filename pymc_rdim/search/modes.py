"""The search for modes: dispersed probes, and climbs from those that nothing known explains."""

from dataclasses import dataclass, field, replace

import numpy as np

from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.errors import ModelError
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.numerics import Array, Rng, log_sum_exp
from pymc_rdim.reductions.symmetry.chart import Labels
from pymc_rdim.reductions.symmetry.reduction import find_labels, has_copies
from pymc_rdim.search.climb import Climbers, climb

NEGLIGIBLE = 12.0  # A mode this many nats of mass below the best is dropped.
MAX_MODES = 64
MAX_WAVES = 12
# A coordinate is rugged if lines of these many points show these many bumps, each in turn.
LINES = (32, 2), (192, 14)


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


@dataclass
class Survey:
    """The distinct peaks found so far, heaviest first.

    Attributes
    ----------
    labels : Labels, optional
        If set, each peak has its labels in order, and stands for all its copies.
    rugged : array of bool
        The coordinates along which the density has many maxima.
    loose : list of array
        For rugged coordinates, masks of the others that mean nothing without them.
    unseen_mass : float
        What a rugged search may have missed, as a share of what it found.
    """

    problem: Problem
    peaks: list[Peak] = field(default_factory=list)
    is_complete: bool = True
    labels: Labels | None = None
    rugged: Array = field(default_factory=lambda: np.zeros(0, bool))
    loose: list[Array] = field(default_factory=list)
    unseen_mass: float = 0.0

    @property
    def heavy(self) -> list[Peak]:
        """The peaks that may carry mass."""
        floor = self.peaks[0].log_mass - NEGLIGIBLE
        return [peak for peak in self.peaks if peak.log_mass > floor][:MAX_MODES]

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

    def _squared_radius(self, peak: Peak, x: Array) -> Array:
        x = self.problem.space.wrapped(self.ordered(x), peak.laplace.mean)
        return peak.laplace.squared_radius(x)

    def _is_repeated(self, x: Array, logp: float) -> bool:
        """Say whether a summit is a known one, and not a narrower peak that stands on it."""
        return any(
            self._squared_radius(p, x[None])[0] < 1 and logp < p.logp + 1 for p in self.peaks
        )

    def labelled(self, labels: Labels) -> "Survey":
        """Return a survey in which the copies of a peak count as one."""
        survey = replace(self, peaks=[], labels=labels)
        for peak in self.peaks:
            if not survey._is_repeated(peak.laplace.mean, peak.logp):
                survey.peaks.append(survey.relabelled(peak))
        return survey

    def is_known(self, x: Array, logp: Array) -> Array:
        """Say which points lie within a known mode, no higher than it predicts."""
        size, known = self.problem.size, np.zeros(len(x), bool)
        for peak in self.peaks:
            if peak.regular:
                radius = self._squared_radius(peak, x)
                inside = radius < size + 2 * np.sqrt(2 * size)
                known |= inside & (logp < peak.logp - radius / 4 + 0.5)
        return known

    def surprise(self, x: Array, logp: Array) -> Array:
        """Return each point's excess over the known modes' quadratics, as a share of their drop."""
        parts = [peak.logp - self._squared_radius(peak, x) / 2 for peak in self.peaks[:MAX_MODES]]
        predicted = log_sum_exp(np.array(parts), axis=0)
        drop = max(peak.logp for peak in self.peaks) - predicted
        return np.nan_to_num((logp - predicted) / (np.abs(drop) + 5), nan=-1.0)

    def add(self, climbers: Climbers, finished: Array) -> list[Peak]:
        """Record where climbs ended; return the peaks that are new."""
        new = []
        for i in np.lexsort((-climbers.logp, ~climbers.regular)):
            x, logp = climbers.x[i : i + 1], climbers.logp[i : i + 1]
            if not finished[i] or climbers.merged[i] or not np.isfinite(climbers.frame[i]).all():
                continue
            laplace = StudentT.from_frame(x[0], climbers.frame[i], max(10, 2 * self.problem.size))
            repeated = self._is_repeated(x[0], logp[0])
            merged = not climbers.regular[i] and self.is_known(x, logp)[0]
            if np.isfinite(laplace.log_volume) and not repeated and not merged:
                compact = climbers.regular[i] and self._is_compact(laplace, logp[0])
                peak = Peak(float(logp[0]), laplace, bool(climbers.regular[i]), bool(compact))
                new.append(self.relabelled(peak))
                self.peaks.append(new[-1])
        self.peaks.sort(key=lambda peak: -peak.log_mass)
        return new

    def _is_compact(self, laplace: StudentT, logp: float) -> bool:
        axes, lengths, _ = np.linalg.svd(laplace.factor)
        offsets = 2 * (axes * lengths).T[:4]
        drops = logp - self.problem.log_density(laplace.mean + np.concatenate([offsets, -offsets]))
        return bool((drops.reshape(2, -1).min(axis=0) < 4).all())

    def follow(self, x: Array, logp: Array) -> list[Peak]:
        """Climb from more points; return the new peaks."""
        frame = (
            self.peaks[0].laplace.factor if self.peaks[0].regular else _first_frame(self.problem)
        )
        floor = self.peaks[0].log_mass - 2 * NEGLIGIBLE if self.peaks[0].regular else -np.inf
        climbers = climb(self.problem, self.ordered(x), logp, frame, self.is_known, floor)
        return self.add(climbers, np.ones(len(x), bool))


def scatter(problem: Problem, rng: Rng, count: int) -> Array:
    """Return points spread over the prior at several scales, as a prior is often far too wide."""
    reference = problem.reference
    # The user's code is not sent far beyond the prior, where it may fail or be slow.
    is_bold = not problem.runs_user_code
    scale = rng.choice([1.0, 2.5 if is_bold else 1.0, 1.0, 0.6, 0.35, 0.15], (count, 1))
    decades = np.where(problem.space.is_transformed, 1.7, 3.5 if is_bold else 2.3)
    scale = np.where(problem.unbounded, 10 ** (decades * rng.random((count, 1)) - 1), scale)
    z = scale * rng.standard_normal((count, problem.size))
    z[:, reference.boxed] = rng.uniform(-1, 1, (count, reference.boxed.sum()))
    x = reference.centre + reference.scale * z
    if problem.prior_draws is not None:
        drawn = min(count // 2, len(problem.prior_draws))
        x[:drawn] = rng.permutation(problem.prior_draws)[:drawn]
    return x


def finite_points(problem: Problem, rng: Rng) -> tuple[Array, Array]:
    """Return the starts and dispersed points, with their log densities, some of them finite."""
    size = problem.size
    count = problem.affordable(0.002, min(32 + 8 * size, 256), 1000)
    x = np.concatenate([problem.starts, scatter(problem, rng, count)])
    logp = problem.log_density(x)
    for attempt in range(1, 9):
        if np.isfinite(logp).any():
            return x, logp
        count = problem.affordable(0.2, min(250, 2e6 / size), 2e6 / size)
        near = problem.starts[rng.integers(len(problem.starts), size=count)]
        spread = 10 ** rng.uniform(-attempt, attempt / 3, (count, 1)) * problem.reference.scale
        more = [near + spread * rng.standard_normal(near.shape), scatter(problem, rng, count)]
        x = np.concatenate([problem.starts, *more])
        logp = problem.log_density(x)
    raise ModelError(
        f"The log density is -inf or NaN at the initial point ({problem.space.describe(x[0])}) "
        "and at thousands of points around it. Check the model with model.debug(), or give an "
        "initval where the density is positive."
    )


def finite_start(problem: Problem, rng: Rng) -> Array:
    """Return a point with positive density near the best start, but off any special value."""
    x, logp = problem.starts, problem.log_density(problem.starts)
    if not np.isfinite(logp).any():
        x, logp = finite_points(problem, rng)
    # Zero hides a coefficient's dependence on another, and is often a saddle.
    reach = np.minimum(problem.reference.scale, 1) * ~problem.space.is_integer
    nudges = np.outer([0.1, 0.01, 1e-4, 0], reach * rng.uniform(0.5, 1, problem.size))
    near = x[logp.argmax()] + nudges * rng.choice([-1, 1], problem.size)
    return near[np.isfinite(problem.log_density(near)).argmax()]


def _first_frame(problem: Problem) -> Array:
    return np.diag(0.1 * problem.reference.scale)


def first_peaks(problem: Problem, x: Array, logp: Array) -> Survey:
    """Climb from the starts and the best of the dispersed points."""
    problem.announce("searching for modes")
    climbs = 1 if problem.size > 30 else 2
    chosen = np.union1d(np.arange(len(problem.starts)), np.argsort(-logp)[:climbs])
    chosen = chosen[np.isfinite(logp[chosen])]
    climbers = climb(problem, x[chosen], logp[chosen], _first_frame(problem))
    survey = Survey(problem)
    paused = ~climbers.regular & climbers.regular.any()
    survey.add(climbers, ~paused)
    if paused.any():
        survey.follow(climbers.x[paused], climbers.logp[paused])
    if not survey.peaks:
        best = chosen[np.argmax(logp[chosen])]
        laplace = StudentT(x[best], _first_frame(problem), 10.0)
        survey.peaks.append(Peak(float(logp[best]), laplace, regular=False))
    return survey


def search(problem: Problem, x: Array, logp: Array, rng: Rng) -> Survey:
    """Find the modes, working harder for as long as new ones with mass turn up.

    It stops early, with ``rugged`` set, on a landscape that needs the other kind of search.
    """
    survey, size = first_peaks(problem, x, logp), problem.size
    for hint in problem.partial_hints:
        _follow_hint(survey, hint, rng)
    quiet, effort = 0, problem.effort.search
    for wave in range(MAX_WAVES):
        several = sum(peak.compact for peak in survey.heavy) > 1
        is_uneven = len(survey.peaks) > 1
        seconds = 0.1 if several else 0.03 if is_uneven else 0.012
        least = min(20 * size**2 + 80, 2000 if problem.runs_user_code else 200)
        count = int(min(effort * problem.affordable(seconds, least, 1e6 / size), 4e6 / size)) + 3
        # The first wave gives up to half of its probes to the lines that test for ruggedness.
        lines = min(size, max(2, count // (2 * LINES[0][0])))
        count = count if wave else max(count - 3 * lines * LINES[0][0] // 4, count // 2)
        probes = np.concatenate(
            [scatter(problem, rng, count), _near_modes(survey, rng, count // 3)]
        )
        logps = problem.log_density(probes)
        if wave == 0:
            probes, logps = np.concatenate([x, probes]), np.concatenate([logp, logps])
        climbs = int(
            np.clip(
                seconds / (problem.cost * 10 * size**2),
                2 if size > 20 else 6 if problem.runs_user_code else 3,
                48,
            )
        )
        chosen = _promising(survey, probes, logps, int(np.ceil(effort * climbs)), rng)
        new = survey.follow(probes[chosen], logps[chosen]) if len(chosen) else []
        new = [peak for peak in new if peak in survey.heavy]
        is_plain = len(survey.peaks) == 1 and survey.is_regular
        if not wave and size <= problem.effort.scanned_size:
            survey = _with_landscape(survey, lines if is_plain else max(lines, 8), rng)
            if survey.rugged.any():
                return survey
        # A curved ridge has endless shallow maxima, which say nothing of other modes.
        found = any(peak.compact or (peak.regular and wave < 2) for peak in new)
        quiet = 0 if found else quiet + 1
        patience = 3 if several and not problem.is_costly else 1
        first_sign = not is_uneven and len(survey.peaks) > 1 and not problem.is_costly
        if (quiet >= patience and not first_sign) or len(survey.heavy) >= MAX_MODES:
            break
    survey.is_complete = quiet > 0 and sum(peak.compact for peak in survey.heavy) < MAX_MODES
    return survey


def _follow_hint(survey: Survey, hint: Array, rng: Rng) -> None:
    """Search the coordinates that a hint leaves open, and climb from the best points."""
    problem = survey.problem
    x = scatter(problem, rng, problem.affordable(0.01, 40 * problem.size, 4000))
    x = np.where(rng.random(x.shape) < rng.random((len(x), 1)), survey.peaks[0].laplace.mean, x)
    x = np.where(np.isnan(hint), x, hint)
    logp = problem.log_density(x)
    best = np.argsort(-logp)[: min(3, np.isfinite(logp).sum())]
    if best.size:
        # The frame is narrow, or the first differences would reach past the hinted peak.
        frame = _first_frame(problem) * np.where(np.isnan(hint), 1, 0.01)
        survey.add(climb(problem, x[best], logp[best], frame), np.ones(len(best), bool))


def _with_landscape(survey: Survey, lines: int, rng: Rng) -> Survey:
    """Return the survey with its rugged coordinates, and any labels that repeat its peaks."""
    problem, top = survey.problem, survey.peaks[0].laplace
    # A rugged coordinate's peaks are narrow, so the narrowest coordinates are tested.
    widths = 1 / np.linalg.norm(np.linalg.pinv(top.factor), axis=0) / problem.reference.scale
    rugged = widths.argsort().argsort() < lines
    highest = max(survey.peaks, key=lambda peak: peak.logp).laplace.mean
    for points, least in LINES:
        if rugged.any():
            rugged[rugged] = _bumps(problem, highest, np.flatnonzero(rugged), points, rng) >= least
    survey = replace(survey, rugged=rugged)
    may_repeat = problem.can_be_charted and (rugged.any() or len(survey.peaks) > 1)
    labels = find_labels(problem, top, rugged, rng) if may_repeat else None
    if labels is None:
        return survey
    if rugged[labels.keys].any():
        rugged[labels.keys] = True
    elif not all(has_copies(labels, peak.laplace) for peak in survey.heavy[:4]):
        return survey
    return survey.labelled(labels)


def _bumps(problem: Problem, x: Array, columns: Array, points: int, rng: Rng) -> Array:
    """Count the bumps on the line through x along each of these coordinates, over its prior."""
    reference, count = problem.reference, len(columns)
    places = 2 * (np.arange(points) + rng.uniform(0.2, 0.8, (count, points))) / points - 1
    reach = (reference.scale * np.where(reference.boxed, 1, 1.5))[columns, None]
    lines = np.tile(x, (count, points, 1))
    lines[range(count), :, columns] = reference.centre[columns, None] + reach * places
    logp = problem.log_density(lines.reshape(-1, len(x))).reshape(count, points)
    # A slope, such as the prior's, would hide low maxima; it does not change the curvature.
    with np.errstate(invalid="ignore"):
        bends = np.diff(np.diff(logp) / np.diff(places)) * 2 / points
    signs = np.sign(bends) * (np.abs(bends) > 0.1 + 30 * problem.roughness)
    return np.array([np.sum(np.diff(row[np.abs(row) == 1]) > 0) for row in signs])


def _near_modes(survey: Survey, rng: Rng, count: int) -> Array:
    """Return points where further modes tend to be: in, around, between and opposite known ones."""
    peaks, centre = survey.heavy, survey.problem.reference.centre
    means = np.array([peak.laplace.mean for peak in peaks])
    first, second = rng.integers(len(peaks), size=(2, count))
    noise = rng.standard_normal((count, len(centre)))
    offsets = noise @ peaks[0].laplace.factor.T
    reach = 10 ** rng.uniform(0.4, 1.5, (count, 1))
    prior_reach = np.abs(offsets / survey.problem.reference.scale).max(axis=1, keepdims=True)
    bounded = np.where(survey.problem.unbounded.all(), reach, np.minimum(reach, 3 / prior_reach))
    around = means[first] + bounded * offsets
    mirrored = centre + (means[first] - centre) * rng.choice([-1, 1], noise.shape) + offsets
    # Relabelling the components of a mixture permutes the entries of every vector alike.
    permuted = means[first] + offsets
    orders: dict[int, Array] = {}
    for where in survey.problem.space.slices:
        length = where.stop - where.start
        order = orders.setdefault(length, rng.random((count, length)).argsort(axis=1))
        permuted[:, where] = np.take_along_axis(permuted[:, where], order, axis=1)
    scale = np.sqrt(np.mean(((means - centre) / survey.problem.reference.scale) ** 2))
    spread = (
        np.where(survey.problem.unbounded, scale, min(scale, 1.5)) * survey.problem.reference.scale
    )
    among = np.where(rng.random((count, 1)) < 0.5, centre, (means[first] + means[second]) / 2)
    among = among + spread * noise * rng.uniform(0.3, 1, (count, 1))
    # A narrow peak often shares a wide one's centre, but the prior has pulled only the wide one.
    pull = (means[first] - centre) / survey.problem.reference.scale**2
    release = pull @ peaks[0].laplace.factor @ peaks[0].laplace.factor.T
    within = means[first] + rng.uniform(0, 3, (count, 1)) * release
    within += 10 ** rng.uniform(-3, -0.3, (count, 1)) * offsets
    kind = rng.choice(5, count, p=[0.25, 0.08, 0.07, 0.4, 0.2])
    return np.stack([around, mirrored, permuted, among, within])[kind, np.arange(count)]


def _promising(survey: Survey, x: Array, logp: Array, count: int, rng: Rng) -> Array:
    """Pick probes to climb from: the most surprising, the highest, and some at random."""
    surprise = survey.surprise(x, logp)
    # A point that the known quadratics predict lies on their slopes.
    open_rows = np.flatnonzero(np.isfinite(logp) & (np.abs(surprise) > 0.01))
    open_rows = open_rows[~survey.is_known(x[open_rows], logp[open_rows])]
    distance = np.min([survey._squared_radius(p, x[open_rows]) for p in survey.heavy], axis=0)
    distant = open_rows[distance > 36 + 4 * survey.problem.size]
    rankings = [
        open_rows[np.argsort(-surprise[open_rows])],
        distant[np.argsort(-logp[distant])],
        rng.permutation(open_rows[logp[open_rows] >= np.median(logp)]),
    ]
    share = -(-count // 3)
    return np.unique(np.concatenate([ranking[:share] for ranking in rankings]))
