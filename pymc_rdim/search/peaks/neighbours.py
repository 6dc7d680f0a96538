"""Probes where further modes tend to be: around, opposite, among and within the known ones."""

import numpy as np

from pymc_rdim.exact.target.rough_prior import RoughPrior
from pymc_rdim.exact.target.space import Space
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.search.peaks.survey import Survey

# Around, mirrored, permuted, among and within. The second and third hit at once if they hit at all.
SHARES = 0.25, 0.08, 0.07, 0.4, 0.2
AROUND_DECADES = 0.4, 1.5  # From 2.5 to 30 standard deviations: past the peak's own slopes.
WITHIN_DECADES = -3, -0.3  # The widths of the narrow peaks that may stand on a wide one.
MAX_OFFSET, MAX_SPREAD = 3, 1.5  # In prior scales: a proper prior leaves little mass further out.
AMONG_SPREADS = 0.3, 1  # Of the known modes' own spread.
MAX_RELEASE = 3  # Times the prior's pull, which is only roughly known.


def near_modes(survey: Survey, rng: Rng, count: int) -> Array:
    """Return so many points, each of a kind chosen at random."""
    prior, frame = survey.posterior.rough_prior, survey.heavy[0].laplace.factor
    modes = np.array([peak.laplace.mean for peak in survey.heavy])
    own, other = modes[rng.integers(len(modes), size=(2, count))]
    noise = rng.standard_normal(own.shape)
    offsets = noise @ frame.T
    kinds = [
        own + _far_out(prior, offsets, rng),
        prior.centre + (own - prior.centre) * rng.choice([-1, 1], own.shape) + offsets,
        _permuted(survey.posterior.space, own + offsets, rng),
        _among(prior, modes, (own + other) / 2, noise, rng),
        _within(prior, own, frame, offsets, rng),
    ]
    return np.stack(kinds)[rng.choice(len(kinds), count, p=SHARES), np.arange(count)]


def _far_out(prior: RoughPrior, offsets: Array, rng: Rng) -> Array:
    stretch = 10 ** rng.uniform(*AROUND_DECADES, (len(offsets), 1))
    if not prior.unbounded.all():
        prior_scales = np.abs(offsets / prior.scale).max(axis=1, keepdims=True)
        stretch = np.minimum(stretch, MAX_OFFSET / prior_scales)
    return stretch * offsets


def _permuted(space: Space, x: Array, rng: Rng) -> Array:
    """Permute the entries of every vector of one length alike, as relabelling a mixture does."""
    permuted = x.copy()
    orders: dict[int, Array] = {}
    for where in space.slices:
        length = where.stop - where.start
        order = orders.setdefault(length, rng.random((len(x), length)).argsort(axis=1))
        permuted[:, where] = np.take_along_axis(x[:, where], order, axis=1)
    return permuted


def _among(prior: RoughPrior, modes: Array, midpoints: Array, noise: Array, rng: Rng) -> Array:
    """Scatter points about the prior's centre or between two modes, as widely as the modes lie."""
    prior_scales = np.sqrt(np.mean(((modes - prior.centre) / prior.scale) ** 2))
    spread = np.where(prior.unbounded, prior_scales, min(prior_scales, MAX_SPREAD)) * prior.scale
    centres = np.where(rng.random((len(noise), 1)) < 0.5, prior.centre, midpoints)
    return centres + spread * noise * rng.uniform(*AMONG_SPREADS, (len(noise), 1))


def _within(prior: RoughPrior, modes: Array, frame: Array, offsets: Array, rng: Rng) -> Array:
    """Look for a narrow peak at a wide one's centre, from which the prior pulled only the wide."""
    pull = (modes - prior.centre) / prior.scale**2
    release = pull @ frame @ frame.T
    centres = modes + rng.uniform(0, MAX_RELEASE, (len(modes), 1)) * release
    return centres + 10 ** rng.uniform(*WITHIN_DECADES, (len(modes), 1)) * offsets
