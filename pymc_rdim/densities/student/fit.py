"""Student-t densities, and mixtures of them, fitted to weighted points."""

from collections.abc import Sequence

import numpy as np

from pymc_rdim.densities.family import WeightedSample
from pymc_rdim.densities.mixture import Mixture
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.numerics import Array, effective_size, log_student, log_sum_exp, weighted_quantile

DEGREES = (1.0, 1.5, 2.2, 3.3, 5.0, 8.0, 13.0, 22.0, 40.0, 80.0, 200.0, 1000.0)
MIXTURE_DF = 8.0  # Each part of a mixture keeps tails that reach past the points it was fitted to.
# Halving a Gaussian along any axis loses this much log likelihood.
GAUSSIAN_SPLIT = -0.5 * np.log(1 - 2 / np.pi) - np.log(2)


def robust_scale(x: Array, weights: Array) -> tuple[Array, Array]:
    """Return each column's median and a standard deviation that heavy tails do not upset."""
    low, centre, high = weighted_quantile(x, weights, [0.1, 0.5, 0.9])
    return centre, np.maximum((high - low) / 2.56, 1e-13 * np.abs(centre) + 1e-100)


def _update(old: StudentT, x: Array, weights: Array, shrink: bool) -> StudentT:
    """Take one step of EM, in the old density's frame so that conditioning never matters."""
    z, size, count = old.whiten(x), x.shape[1], effective_size(weights)
    radius = np.einsum("ij,ij->i", z, z)
    df = old.df
    pull = weights / (df + radius)
    pull /= pull.sum()
    mean = pull @ z
    z -= mean
    scatter = (z.T * pull) @ z
    level = np.trace(scatter) / size
    sphere = (level + 1e-12) * np.eye(size)
    # Ledoit and Wolf's rule: trust a departure from the old frame as far as it exceeds the noise.
    share = size / (size + count) * (count < 2 * size) + 1e-9
    if shrink:
        noise = level**2 * (size + 2) * (size - 1) / count
        share = max(share, min(1.0, noise / (((scatter - sphere) ** 2).sum() + 1e-300)))
        mean *= max(0.0, 1 - level * size / count / (mean @ mean + 1e-300))
    root = np.linalg.cholesky((1 - share) * scatter + share * sphere)
    return StudentT(old.mean + old.factor @ mean, old.factor @ root, df).resolvable()


def _best_tails(density: StudentT, x: Array, weights: Array, most: float) -> StudentT:
    """Choose the degrees of freedom, each with the scale that suits it."""
    size, radius = x.shape[1], density.squared_radius(x)
    # The likelihood depends on the radii alone, so a histogram of them is enough.
    logs = np.log(radius + 1e-12)
    mass, edges = np.histogram(logs, 128, weights=weights / weights.sum())
    radius, best = np.exp((edges[1:] + edges[:-1]) / 2), []
    for df in (df for df in DEGREES if df <= most):
        scale = 1.0
        for _ in range(6):
            pull = mass / (df + radius / scale)
            scale = pull @ radius / pull.sum() / size
        best.append(
            (mass @ log_student(radius / scale, df, size) - size / 2 * np.log(scale), df, scale)
        )
    _, df, scale = max(best)
    return density.widened(np.sqrt(scale), df)


def refit_student(old: StudentT, x: Array, weights: Array) -> StudentT:
    """Move a density towards the points, only as far as their number justifies."""
    return _best_tails(_update(old, x, weights, shrink=True), x, weights, np.inf)


def fit_student(
    x: Array, weights: Array | None = None, most_df: float = np.inf, steps: int = 2
) -> StudentT:
    """Fit one Student-t from scratch."""
    weights = np.ones(len(x)) if weights is None else weights
    centre, scale = robust_scale(x, weights)
    density = StudentT(centre, np.diag(scale), 5.0)
    for _ in range(steps):
        for _ in range(3):
            density = _update(density, x, weights, shrink=False)
        density = _best_tails(density, x, weights, most_df)
    return density


def _best_split(density: StudentT, x: Array, weights: Array) -> tuple[float, Array]:
    """Find the cut through the points that most improves on one ellipsoid, and its gain."""
    size, weights = x.shape[1], weights / weights.sum()
    z = density.whiten(x)
    radius = np.einsum("ij,ij->i", z, z)
    # Bounded radii keep a few far points from deciding the cut.
    z *= np.minimum(1, np.sqrt((3 * size + 6) / (radius + 1e-300)))[:, None]
    radius = np.einsum("ij,ij->i", z, z)
    skew = (weights * (np.log(radius + 0.1) - weights @ np.log(radius + 0.1))) @ z
    axes = np.linalg.eigh((z.T * (weights * radius)) @ z)[1]
    longest = np.linalg.svd(density.factor)[2][0]
    directions = [skew, axes[:, 0], axes[:, -1], longest]

    def log_volume(share: Array) -> float:
        centred = z - share @ z / share.sum()
        scatter = (centred.T * share) @ centred / share.sum()
        return 0.5 * np.linalg.slogdet(scatter + 1e-9 * np.eye(size))[1]

    whole, best = log_volume(weights), (-np.inf, np.zeros(len(x), bool))
    for direction in directions:
        position = z @ direction
        side = position > weights @ position
        halves = [weights * side, weights * ~side]
        if min(half.sum() for half in halves) <= 1e-12:
            continue
        counts = [effective_size(half / half.sum()) for half in halves]
        if min(counts) < 2 * size + 8:
            continue
        gain = whole + sum(h.sum() * (np.log(h.sum()) - log_volume(h)) for h in halves)
        gain -= GAUSSIAN_SPLIT + (size + 1) * (size + 2) / 2 / sum(counts)
        best = max(best, (gain, side), key=lambda pair: pair[0])
    return best


def fit_mixture(
    x: Array, weights: Array, most: int, seeds: Sequence[StudentT] = (), sweeps: int = 5
) -> Mixture:
    """Fit a Student-t mixture, by splitting while the points are not elliptical, then by EM."""
    size = x.shape[1]
    cells = []
    if len(seeds) > 1:
        nearest = np.argmax([seed.log_density(x) for seed in seeds], axis=0)
        cells = [np.flatnonzero(nearest == k) for k in range(len(seeds))]
        cells = [
            c for c in cells if len(c) and effective_size(weights[c] / weights[c].sum()) > size + 2
        ]
    leaves = []

    def add(rows: Array, parent: StudentT | None) -> None:
        share = weights[rows] / weights[rows].sum()
        if parent is None:
            density = fit_student(x[rows], share, MIXTURE_DF)
        else:
            density = _update(_update(parent, x[rows], share, False), x[rows], share, False)
        gain, side = _best_split(density, x[rows], share)
        # Thin tails matter to an envelope by more than their mass.
        leaves.append(((gain - 0.02) * weights[rows].sum() ** 0.3, density, rows, side))

    for cell in cells or [np.arange(len(x))]:
        add(cell, None)
    while len(leaves) < most:
        index = int(np.argmax([leaf[0] for leaf in leaves]))
        if leaves[index][0] <= 0:
            break
        _, parent, rows, side = leaves.pop(index)
        add(rows[side], parent)
        add(rows[~side], parent)
    mixture = Mixture.of((weights[rows].sum(), density) for _, density, rows, _ in leaves)
    for sweep in range(sweeps if len(leaves) > 1 else 0):
        mixture = _em_sweep(mixture, x, weights, last=sweep == sweeps - 1)
    return mixture


def responsibilities(mixture: Mixture, x: Array) -> Array:
    """Return each component's share of each point, with shape (component, row)."""
    parts = mixture.log_parts(x)
    return np.exp(parts - log_sum_exp(parts, axis=0))


def refit_modes(modes: Mixture, x: Array, weights: Array) -> Mixture:
    """Move each mode's Student-t towards its share of the points."""
    parts = []
    for mode, shares in zip(students_of(modes), responsibilities(modes, x), strict=True):
        mass = shares * weights
        if mass.sum() > 1e-12 and effective_size(mass / mass.sum()) > 10:
            rows = mass > 1e-6 * mass.mean()
            mode = refit_student(mode, x[rows], mass[rows] / mass[rows].sum())
        parts.append((max(mass.sum(), 1e-4), mode))
    return Mixture.of(parts)


def student_mixture(sample: WeightedSample) -> list[StudentT]:
    """Propose the parts of a Student-t mixture that starts from one for each mode."""
    seeds, (x, weights) = students_of(sample.modes), sample.shortfall or (sample.x, sample.weights)
    return students_of(fit_mixture(x, weights, sample.most_parts + len(seeds), seeds))


def students_of(mixture: Mixture) -> list[StudentT]:
    """Return the components that are Student-t densities."""
    return [part for part in mixture.components if isinstance(part, StudentT)]


def _em_sweep(mixture: Mixture, x: Array, weights: Array, last: bool) -> Mixture:
    parts = []
    for density, shares in zip(students_of(mixture), responsibilities(mixture, x), strict=True):
        rows = np.flatnonzero(shares > 1e-3)
        mass = shares[rows] * weights[rows]
        if mass.sum() > 1e-12 and effective_size(mass / mass.sum()) > x.shape[1] + 2:
            density = _update(density, x[rows], mass / mass.sum(), shrink=False)
            density = _best_tails(density, x[rows], mass, MIXTURE_DF) if last else density
        parts.append((max(mass.sum(), 1e-12), density))
    return Mixture.of(parts)
