"""What kind of landscape the peaks lie in: rugged coordinates, labels, and ends that meet."""

from dataclasses import replace

import numpy as np

from pymc_rdim.budgets import SCANNED_SIZE
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.search.peaks.climb import ROUGHNESS_MARGIN
from pymc_rdim.search.peaks.survey import Peak, Survey
from pymc_rdim.search.peaks.symmetries import can_be_mapped, find_labels, find_phases, has_copies

# A coordinate is rugged if lines of these many points show these many bumps, each in turn: the
# coarse line clears most coordinates cheaply.
COARSE_POINTS = 32
LINES = (COARSE_POINTS, 2), (192, 14)
JITTER = 0.2, 0.8  # A point's place in its cell. An even grid could keep step with a period.
HALF_LENGTH = 1.5  # Of a line, in prior scales, unless the prior is a box.
LEAST_BEND = 0.1  # Nats. A smaller second difference is no bump, nor is one within the roughness.
MOST_RUGGED = 12  # Among more, no search of one line at a time could finish.
NECK_WIDTH = 1e-6
TESTED_PEAKS = 4  # Labels are used only if they repeat each of the heaviest few.


def examine_landscape(survey: Survey, lines: int, rng: Rng) -> None:
    """Note the rugged coordinates, and any labels that repeat the peaks."""
    survey.rugged = _find_rugged(survey, lines, rng)
    if can_be_mapped(survey.posterior.space) and (survey.rugged.any() or len(survey.peaks) > 1):
        _note_labels(survey, rng)


def _find_rugged(survey: Survey, lines: int, rng: Rng) -> Array:
    """Test so many coordinates; return a mask of those along which the density has many bumps."""
    posterior = survey.posterior
    # A rugged coordinate's peaks are narrow, so the narrowest coordinates are tested.
    rugged = _widths(posterior, survey.peaks[0]).argsort().argsort() < lines
    if not (resolved := [peak for peak in survey.peaks if not _is_in_neck(posterior, peak)]):
        return np.zeros(posterior.size, bool)
    highest = max(resolved, key=lambda peak: peak.logp).laplace.mean
    if posterior.section is not None:
        # Where an approximate integral fails, it has bumps that the model does not.
        posterior = replace(posterior, evaluate=posterior.section(highest), roughness=0.0)
    for points, least in LINES:
        if rugged.any():
            bumps = _bumps(posterior, highest, np.flatnonzero(rugged), points, rng)
            rugged[rugged] = bumps >= least
    return rugged if rugged.sum() <= MOST_RUGGED else np.zeros(posterior.size, bool)


def _widths(posterior: Posterior, peak: Peak) -> Array:
    """Return each coordinate's width given the others, over its prior's scale."""
    precisions = np.linalg.norm(np.linalg.pinv(peak.laplace.factor), axis=0)
    return 1 / precisions / posterior.rough_prior.scale


def _is_in_neck(posterior: Posterior, peak: Peak) -> bool:
    """Say whether a climb went down a funnel until rounding stopped it. All is bumpy there."""
    return not peak.regular and bool(_widths(posterior, peak).min() < NECK_WIDTH)


def _note_labels(survey: Survey, rng: Rng) -> None:
    labels = find_labels(survey.posterior, survey.peaks[0].laplace, survey.rugged, rng)
    if labels is None:
        return
    if survey.rugged[labels.keys].any():
        survey.rugged[labels.keys] = True
    elif not all(has_copies(labels, peak.laplace) for peak in survey.heavy[:TESTED_PEAKS]):
        return
    survey.label(labels)


def _bumps(posterior: Posterior, x: Array, columns: Array, points: int, rng: Rng) -> Array:
    """Count the bumps on the line through x along each of these coordinates, over its prior."""
    rough_prior, count = posterior.rough_prior, len(columns)
    places = 2 * (np.arange(points) + rng.uniform(*JITTER, (count, points))) / points - 1
    half_length = (rough_prior.scale * np.where(rough_prior.boxed, 1, HALF_LENGTH))[columns, None]
    lines = np.tile(x, (count, points, 1))
    lines[range(count), :, columns] = rough_prior.centre[columns, None] + half_length * places
    logp = posterior.log_density(lines.reshape(-1, len(x))).reshape(count, points)
    # A slope, such as the prior's, would hide low maxima; it does not change the curvature.
    with np.errstate(invalid="ignore"):
        bends = np.diff(np.diff(logp) / np.diff(places)) * 2 / points
    is_clear = np.abs(bends) > LEAST_BEND + ROUGHNESS_MARGIN * posterior.roughness
    signs = [np.sign(row[clear]) for row, clear in zip(bends, is_clear, strict=True)]
    # A bump ends where the line turns from concave to convex.
    return np.array([np.count_nonzero(np.diff(row) > 0) for row in signs])


def find_meeting_ends(survey: Survey, rng: Rng) -> None:
    """Look for phases, whose cut may be why there are several peaks."""
    posterior = survey.posterior
    is_split = survey.rugged.any() or survey.labels is not None or len(survey.heavy) > 1
    if is_split and can_be_mapped(posterior.space) and posterior.size <= SCANNED_SIZE:
        survey.phases = find_phases(posterior, survey.peaks[0].laplace.mean)
