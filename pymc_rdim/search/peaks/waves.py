"""Climbs from the starts, and from dispersed probes that no known peak explains.

This is a multistart search. Each wave scatters probes over the prior and around the known peaks,
and climbs from a few that their quadratics do not predict. Waves go on while they find new mass.
Its numbers are tuned: each trades evaluations on a plain posterior against a missed mode.
"""

import numpy as np

from pymc_rdim.budgets import SCANNED_SIZE, Allowance
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.search.peaks.climb import climb
from pymc_rdim.search.peaks.landscape import COARSE_POINTS, examine_landscape
from pymc_rdim.search.peaks.neighbours import near_modes
from pymc_rdim.search.peaks.survey import LAPLACE_DF, MAX_MODES, Peak, Survey, first_frame
from pymc_rdim.search.probes import scatter
from pymc_rdim.search.start import SearchReport, Status
from pymc_rdim.stages import announce

MAX_WAVES = 12
PATIENCE = 3  # Waves in a row that may find nothing, if there are several modes and they are cheap.
# Later, a peak must be compact to count: a curved ridge has endless shallow maxima.
EARLY_WAVES = 2
# Seconds for a wave's probes, and again for its climbs. Each sign of another mode earns more.
ONE_PEAK_SECONDS, SEVERAL_PEAKS_SECONDS, SEVERAL_MODES_SECONDS = 0.012, 0.03, 0.1

# Whatever they cost, a wave has about the probes that a few climbs would take, up to a limit. That
# is higher for the user's code, of which the time allowed would buy almost nothing.
BASE_PROBES, PROBES_PER_SQUARE, PROBES_OWED, PROBES_OWED_TO_USER_CODE = 80, 20, 200, 2000
USUAL_FLOATS, MAX_FLOATS = 1e6, 4e6  # In a wave's probes, before and after the user's effort.
SCATTERED_PER_NEAR = 3  # Probes over the prior, for each one near a known mode.
LINE_PRICE = 0.75  # The share of a test line's points that is taken from the first wave's probes.
UNEVEN_LINES = 8  # The fewest lines, once the posterior is seen not to be one plain peak.

CLIMB_HESSIANS = 10  # What a climb costs, at size² points each.
MAX_CLIMBS, LEAST_CLIMBS, LEAST_CLIMBS_ON_USER_CODE = 48, 3, 6
FEW_CLIMBS_SIZE, ONE_CLIMB_SIZE = 20, 30  # Past these, two climbs in a wave, and one at the start.
LEAST_SURPRISE = 0.01  # A point that the known quadratics predict this well lies on their slopes.
DISTANT = 6  # Standard deviations, beyond twice a typical draw's radius, in quadrature.

HINT_PROBES, HINT_CLIMBS = Allowance(0.01, 40, 4000), 3  # The least is for each coordinate.
HINT_NARROWING = 0.01  # Of the first frame, or its differences would reach past the hinted peak.


def climb_from_starts(survey: Survey, rng: Rng) -> None:
    """Climb from the starts and the best of the dispersed points."""
    announce("searching for modes")
    posterior, (x, logp) = survey.posterior, survey.probes
    climbs = 1 if posterior.size > ONE_CLIMB_SIZE else 2
    chosen = np.union1d(np.arange(len(survey.start.points)), np.argsort(-logp)[:climbs])
    chosen = chosen[np.isfinite(logp[chosen])]
    climbers = climb(posterior, x[chosen], logp[chosen], first_frame(posterior))
    paused = ~climbers.regular & climbers.regular.any()
    survey.add(climbers, ~paused)
    if paused.any():
        survey.follow(climbers.x[paused], climbers.logp[paused])
    if not survey.peaks:
        best = chosen[np.argmax(logp[chosen])]
        laplace = StudentT(x[best], first_frame(posterior), float(LAPLACE_DF))
        survey.peaks.append(Peak(float(logp[best]), laplace, regular=False))


def probe_in_waves(survey: Survey, rng: Rng) -> None:
    """Find the modes, working harder for as long as new ones with mass turn up.

    It stops early, with ``rugged`` set, on a landscape that needs the other kind of search.
    """
    is_cheap, quiet = not survey.posterior.is_costly, 0
    for wave in range(MAX_WAVES):
        had_one_peak = len(survey.peaks) == 1
        patience = PATIENCE if is_cheap and _count_modes(survey) > 1 else 1
        new = _later_wave(survey, rng) if wave else _first_wave(survey, rng)
        if survey.rugged.any():
            return
        quiet = 0 if any(_is_mode(peak, wave) for peak in new) else quiet + 1
        # A second peak of any kind earns one larger wave.
        is_first_sign = is_cheap and had_one_peak and len(survey.peaks) > 1
        if (quiet >= patience and not is_first_sign) or len(survey.heavy) >= MAX_MODES:
            break
    is_complete = quiet > 0 and _count_modes(survey) < MAX_MODES
    survey.report = SearchReport(Status.COMPLETE if is_complete else Status.UNFINISHED)


def _count_modes(survey: Survey) -> int:
    return len([peak for peak in survey.heavy if peak.compact])


def _is_mode(peak: Peak, wave: int) -> bool:
    return peak.compact or (peak.regular and wave < EARLY_WAVES)


def _first_wave(survey: Survey, rng: Rng) -> list[Peak]:
    """Run a wave that gives up to half of its probes to the lines that test for ruggedness."""
    size, count = survey.posterior.size, _probe_count(survey)
    lines = min(size, max(2, count // (2 * COARSE_POINTS)))
    count = max(count - int(LINE_PRICE * lines * COARSE_POINTS), count // 2)
    both = zip(survey.probes, _probes(survey, count, rng), strict=True)
    new = _climb_from(survey, Walkers(*map(np.concatenate, both)), rng)
    if size <= SCANNED_SIZE:
        is_plain = len(survey.peaks) == 1 and survey.is_regular
        examine_landscape(survey, lines if is_plain else max(lines, UNEVEN_LINES), rng)
    return new


def _later_wave(survey: Survey, rng: Rng) -> list[Peak]:
    return _climb_from(survey, _probes(survey, _probe_count(survey), rng), rng)


def _wave_seconds(survey: Survey) -> float:
    if _count_modes(survey) > 1:
        return SEVERAL_MODES_SECONDS
    return SEVERAL_PEAKS_SECONDS if len(survey.peaks) > 1 else ONE_PEAK_SECONDS


def _probe_count(survey: Survey) -> int:
    posterior, size = survey.posterior, survey.posterior.size
    owed = PROBES_OWED_TO_USER_CODE if posterior.runs_user_code else PROBES_OWED
    least = min(BASE_PROBES + PROBES_PER_SQUARE * size**2, owed)
    usual = posterior.affordable(_wave_seconds(survey), least, USUAL_FLOATS / size)
    # However small the effort, one probe lies near a mode.
    return int(min(survey.start.effort * usual, MAX_FLOATS / size)) + SCATTERED_PER_NEAR


def _climb_count(survey: Survey) -> int:
    posterior = survey.posterior
    least = LEAST_CLIMBS_ON_USER_CODE if posterior.runs_user_code else LEAST_CLIMBS
    if posterior.size > FEW_CLIMBS_SIZE:
        least = 2
    affordable = _wave_seconds(survey) / (posterior.cost * CLIMB_HESSIANS * posterior.size**2)
    return int(np.ceil(survey.start.effort * int(np.clip(affordable, least, MAX_CLIMBS))))


def _probes(survey: Survey, count: int, rng: Rng) -> Walkers:
    """Evaluate so many points over the prior, and some more near the known modes."""
    scattered = scatter(survey.posterior, rng, count)
    x = np.concatenate([scattered, near_modes(survey, rng, count // SCATTERED_PER_NEAR)])
    return Walkers.at(survey.posterior, x)


def _climb_from(survey: Survey, probes: Walkers, rng: Rng) -> list[Peak]:
    """Climb from the most promising probes; return the new peaks that may carry mass."""
    chosen = _promising(survey, probes, _climb_count(survey), rng)
    new = survey.follow(*probes.take(chosen)) if len(chosen) else []
    return [peak for peak in new if peak in survey.heavy]


def _promising(survey: Survey, probes: Walkers, count: int, rng: Rng) -> Array:
    """Pick probes to climb from: the most surprising, the highest far away, and some at random."""
    x, logp = probes
    surprise = survey.surprise(x, logp)
    rows = np.flatnonzero(np.isfinite(logp) & (np.abs(surprise) > LEAST_SURPRISE))
    rows = rows[~survey.is_known(x[rows], logp[rows])]
    squared_radius = np.min([survey.squared_radius(peak, x[rows]) for peak in survey.heavy], axis=0)
    distant = rows[squared_radius > DISTANT**2 + 2**2 * survey.posterior.size]
    rankings = [
        rows[np.argsort(-surprise[rows])],
        distant[np.argsort(-logp[distant])],
        rng.permutation(rows[logp[rows] >= np.median(logp)]),
    ]
    share = int(np.ceil(count / len(rankings)))
    return np.unique(np.concatenate([ranking[:share] for ranking in rankings]))


def follow_partial_hints(survey: Survey, rng: Rng) -> None:
    """Search the coordinates that each hint leaves open, and climb from the best points."""
    for hint in survey.start.partial_hints:
        _follow_hint(survey, hint, rng)


def _follow_hint(survey: Survey, hint: Array, rng: Rng) -> None:
    posterior = survey.posterior
    count = HINT_PROBES._replace(least=HINT_PROBES.least * posterior.size).at(posterior.cost)
    x = scatter(posterior, rng, count)
    # Each probe takes a share of its coordinates, from none to all, from the best peak.
    is_borrowed = rng.random(x.shape) < rng.random((count, 1))
    x = np.where(is_borrowed, survey.peaks[0].laplace.mean, x)
    x = np.where(np.isnan(hint), x, hint)
    logp = posterior.log_density(x)
    best = np.argsort(-logp)[: min(HINT_CLIMBS, np.count_nonzero(np.isfinite(logp)))]
    if best.size:
        frame = first_frame(posterior) * np.where(np.isnan(hint), 1, HINT_NARROWING)
        survey.add(climb(posterior, x[best], logp[best], frame), np.ones(len(best), bool))
