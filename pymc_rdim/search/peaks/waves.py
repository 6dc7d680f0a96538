"""Climbs from the starts, and from dispersed probes that no known peak explains."""

import numpy as np

from pymc_rdim.budgets import SCANNED_SIZE
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.search.peaks.climb import climb
from pymc_rdim.search.peaks.landscape import LINES, examine_landscape
from pymc_rdim.search.peaks.survey import MAX_MODES, Peak, Survey, first_frame
from pymc_rdim.search.probes import scatter
from pymc_rdim.search.start import SearchReport, Status
from pymc_rdim.stages import announce

MAX_WAVES = 12


def climb_from_starts(survey: Survey, rng: Rng) -> None:
    """Climb from the starts and the best of the dispersed points."""
    announce("searching for modes")
    posterior, (x, logp) = survey.posterior, survey.probes
    climbs = 1 if posterior.size > 30 else 2
    chosen = np.union1d(np.arange(len(survey.start.points)), np.argsort(-logp)[:climbs])
    chosen = chosen[np.isfinite(logp[chosen])]
    climbers = climb(posterior, x[chosen], logp[chosen], first_frame(posterior))
    paused = ~climbers.regular & climbers.regular.any()
    survey.add(climbers, ~paused)
    if paused.any():
        survey.follow(climbers.x[paused], climbers.logp[paused])
    if not survey.peaks:
        best = chosen[np.argmax(logp[chosen])]
        laplace = StudentT(x[best], first_frame(posterior), 10.0)
        survey.peaks.append(Peak(float(logp[best]), laplace, regular=False))


def probe_in_waves(survey: Survey, rng: Rng) -> None:
    """Find the modes, working harder for as long as new ones with mass turn up.

    It stops early, with ``rugged`` set, on a landscape that needs the other kind of search.
    """
    posterior, (x, logp), size = survey.posterior, survey.probes, survey.posterior.size
    quiet, effort = 0, survey.start.effort
    for wave in range(MAX_WAVES):
        several = sum(peak.compact for peak in survey.heavy) > 1
        is_uneven = len(survey.peaks) > 1
        seconds = 0.1 if several else 0.03 if is_uneven else 0.012
        least = min(20 * size**2 + 80, 2000 if posterior.runs_user_code else 200)
        count = int(min(effort * posterior.affordable(seconds, least, 1e6 / size), 4e6 / size)) + 3
        # The first wave gives up to half of its probes to the lines that test for ruggedness.
        lines = min(size, max(2, count // (2 * LINES[0][0])))
        count = count if wave else max(count - 3 * lines * LINES[0][0] // 4, count // 2)
        probes = np.concatenate(
            [scatter(posterior, rng, count), _near_modes(survey, rng, count // 3)]
        )
        logps = posterior.log_density(probes)
        if wave == 0:
            probes, logps = np.concatenate([x, probes]), np.concatenate([logp, logps])
        climbs = int(
            np.clip(
                seconds / (posterior.cost * 10 * size**2),
                2 if size > 20 else 6 if posterior.runs_user_code else 3,
                48,
            )
        )
        chosen = _promising(survey, probes, logps, int(np.ceil(effort * climbs)), rng)
        new = survey.follow(probes[chosen], logps[chosen]) if len(chosen) else []
        new = [peak for peak in new if peak in survey.heavy]
        is_plain = len(survey.peaks) == 1 and survey.is_regular
        if not wave and size <= SCANNED_SIZE:
            examine_landscape(survey, lines if is_plain else max(lines, 8), rng)
            if survey.rugged.any():
                return
        # A curved ridge has endless shallow maxima, which say nothing of other modes.
        found = any(peak.compact or (peak.regular and wave < 2) for peak in new)
        quiet = 0 if found else quiet + 1
        patience = 3 if several and not posterior.is_costly else 1
        first_sign = not is_uneven and len(survey.peaks) > 1 and not posterior.is_costly
        if (quiet >= patience and not first_sign) or len(survey.heavy) >= MAX_MODES:
            break
    is_complete = quiet > 0 and sum(peak.compact for peak in survey.heavy) < MAX_MODES
    survey.report = SearchReport(Status.COMPLETE if is_complete else Status.UNFINISHED)


def follow_partial_hints(survey: Survey, rng: Rng) -> None:
    """Search the coordinates that each hint leaves open, and climb from the best points."""
    for hint in survey.start.partial_hints:
        _follow_hint(survey, hint, rng)


def _follow_hint(survey: Survey, hint: Array, rng: Rng) -> None:
    posterior = survey.posterior
    x = scatter(posterior, rng, posterior.affordable(0.01, 40 * posterior.size, 4000))
    x = np.where(rng.random(x.shape) < rng.random((len(x), 1)), survey.peaks[0].laplace.mean, x)
    x = np.where(np.isnan(hint), x, hint)
    logp = posterior.log_density(x)
    best = np.argsort(-logp)[: min(3, np.isfinite(logp).sum())]
    if best.size:
        # The frame is narrow, or the first differences would reach past the hinted peak.
        frame = first_frame(posterior) * np.where(np.isnan(hint), 1, 0.01)
        survey.add(climb(posterior, x[best], logp[best], frame), np.ones(len(best), bool))


def _near_modes(survey: Survey, rng: Rng, count: int) -> Array:
    """Return points where further modes tend to be: in, around, between and opposite known ones."""
    peaks, centre = survey.heavy, survey.posterior.rough_prior.centre
    means = np.array([peak.laplace.mean for peak in peaks])
    first, second = rng.integers(len(peaks), size=(2, count))
    noise = rng.standard_normal((count, len(centre)))
    offsets = noise @ peaks[0].laplace.factor.T
    reach = 10 ** rng.uniform(0.4, 1.5, (count, 1))
    prior_reach = np.abs(offsets / survey.posterior.rough_prior.scale).max(axis=1, keepdims=True)
    bounded = np.where(
        survey.posterior.rough_prior.unbounded.all(), reach, np.minimum(reach, 3 / prior_reach)
    )
    around = means[first] + bounded * offsets
    mirrored = centre + (means[first] - centre) * rng.choice([-1, 1], noise.shape) + offsets
    # Relabelling the components of a mixture permutes the entries of every vector alike.
    permuted = means[first] + offsets
    orders: dict[int, Array] = {}
    for where in survey.posterior.space.slices:
        length = where.stop - where.start
        order = orders.setdefault(length, rng.random((count, length)).argsort(axis=1))
        permuted[:, where] = np.take_along_axis(permuted[:, where], order, axis=1)
    scale = np.sqrt(np.mean(((means - centre) / survey.posterior.rough_prior.scale) ** 2))
    spread = (
        np.where(survey.posterior.rough_prior.unbounded, scale, min(scale, 1.5))
        * survey.posterior.rough_prior.scale
    )
    among = np.where(rng.random((count, 1)) < 0.5, centre, (means[first] + means[second]) / 2)
    among = among + spread * noise * rng.uniform(0.3, 1, (count, 1))
    # A narrow peak often shares a wide one's centre, but the prior has pulled only the wide one.
    pull = (means[first] - centre) / survey.posterior.rough_prior.scale**2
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
    distance = np.min([survey.squared_radius(p, x[open_rows]) for p in survey.heavy], axis=0)
    distant = open_rows[distance > 36 + 4 * survey.posterior.size]
    rankings = [
        open_rows[np.argsort(-surprise[open_rows])],
        distant[np.argsort(-logp[distant])],
        rng.permutation(open_rows[logp[open_rows] >= np.median(logp)]),
    ]
    share = -(-count // 3)
    return np.unique(np.concatenate([ranking[:share] for ranking in rankings]))
