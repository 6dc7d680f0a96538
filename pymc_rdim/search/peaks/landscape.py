"""What kind of landscape the peaks lie in: rugged coordinates, labels, and ends that meet."""

import numpy as np

from pymc_rdim.budgets import SCANNED_SIZE
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.search.peaks.survey import Survey
from pymc_rdim.search.peaks.symmetries import can_be_mapped, find_labels, find_phases, has_copies

# A coordinate is rugged if lines of these many points show these many bumps, each in turn.
LINES = (32, 2), (192, 14)


def examine_landscape(survey: Survey, lines: int, rng: Rng) -> None:
    """Note the rugged coordinates, and any labels that repeat the peaks."""
    posterior, top = survey.posterior, survey.peaks[0].laplace
    # A rugged coordinate's peaks are narrow, so the narrowest coordinates are tested.
    widths = 1 / np.linalg.norm(np.linalg.pinv(top.factor), axis=0) / posterior.rough_prior.scale
    rugged = widths.argsort().argsort() < lines
    highest = max(survey.peaks, key=lambda peak: peak.logp).laplace.mean
    for points, least in LINES:
        if rugged.any():
            rugged[rugged] = (
                _bumps(posterior, highest, np.flatnonzero(rugged), points, rng) >= least
            )
    survey.rugged = rugged
    may_repeat = can_be_mapped(posterior.space) and (rugged.any() or len(survey.peaks) > 1)
    labels = find_labels(posterior, top, rugged, rng) if may_repeat else None
    if labels is None:
        return
    if rugged[labels.keys].any():
        rugged[labels.keys] = True
    elif not all(has_copies(labels, peak.laplace) for peak in survey.heavy[:4]):
        return
    survey.label(labels)


def _bumps(posterior: Posterior, x: Array, columns: Array, points: int, rng: Rng) -> Array:
    """Count the bumps on the line through x along each of these coordinates, over its prior."""
    rough_prior, count = posterior.rough_prior, len(columns)
    places = 2 * (np.arange(points) + rng.uniform(0.2, 0.8, (count, points))) / points - 1
    reach = (rough_prior.scale * np.where(rough_prior.boxed, 1, 1.5))[columns, None]
    lines = np.tile(x, (count, points, 1))
    lines[range(count), :, columns] = rough_prior.centre[columns, None] + reach * places
    logp = posterior.log_density(lines.reshape(-1, len(x))).reshape(count, points)
    # A slope, such as the prior's, would hide low maxima; it does not change the curvature.
    with np.errstate(invalid="ignore"):
        bends = np.diff(np.diff(logp) / np.diff(places)) * 2 / points
    signs = np.sign(bends) * (np.abs(bends) > 0.1 + 30 * posterior.roughness)
    return np.array([np.sum(np.diff(row[np.abs(row) == 1]) > 0) for row in signs])


def find_meeting_ends(survey: Survey, rng: Rng) -> None:
    """Look for phases, whose cut may be why there are several peaks."""
    posterior = survey.posterior
    is_split = survey.rugged.any() or survey.labels is not None or len(survey.heavy) > 1
    if is_split and can_be_mapped(posterior.space) and posterior.size <= SCANNED_SIZE:
        survey.phases = find_phases(posterior, survey.peaks[0].laplace.mean)
