"""Candidate densities for an envelope, and the weights that combine the best of them."""

from collections.abc import Sequence

import numpy as np

from pymc_rdim.envelopes.density import Density, Mixture
from pymc_rdim.envelopes.student import StudentT
from pymc_rdim.envelopes.triangular import Triangular
from pymc_rdim.fitting.problem import Problem
from pymc_rdim.fitting.students import fit_mixture, refit_student, responsibilities
from pymc_rdim.fitting.transport import fit_oblique, fit_triangular
from pymc_rdim.numerics import Array, effective_size, log_sum_exp

DEFENSIVE_SHARE = 0.03
MAX_TRANSPORT_SIZE = 130


def defended(core: Mixture, bulks: Mixture) -> Mixture:
    """Add wider, heavy-tailed copies, so that h covers the whole space."""
    tails = [
        (DEFENSIVE_SHARE * weight, bulk.widened(1.5, min(3.0, max(1.0, bulk.df / 2))))
        for weight, bulk in bulks.parts()
        if isinstance(bulk, StudentT)
    ]
    shaped = [(w, t) for w, t in core.parts() if isinstance(t, Triangular) and w > 0.1]
    wide = [
        (2 * DEFENSIVE_SHARE, t.widened(1.5)) for _, t in sorted(shaped, key=lambda p: p[0])[-1:]
    ]
    return Mixture.of([(1 - DEFENSIVE_SHARE, core), *tails, *wide])


def refit_bulks(bulks: Mixture, x: Array, weights: Array) -> Mixture:
    """Move each mode's Student-t towards its share of the points."""
    parts = []
    for bulk, shares in zip(bulks.components, responsibilities(bulks, x), strict=True):
        assert isinstance(bulk, StudentT)
        mass = shares * weights
        if mass.sum() > 1e-12 and effective_size(mass / mass.sum()) > 10:
            rows = mass > 1e-6 * mass.mean()
            bulk = refit_student(bulk, x[rows], mass[rows] / mass[rows].sum())
        parts.append((max(mass.sum(), 1e-4), bulk))
    return Mixture.of(parts)


def transports(
    problem: Problem, cells: Mixture, x: Array, weights: Array, variant: int
) -> list[Density]:
    """Fit a triangular transport to each cell's share of the points."""
    fitted: list[Triangular] = []
    for shares in responsibilities(cells, x):
        rows = shares > 0.01
        mass = (shares * weights)[rows]
        if mass.sum() > 0.01 and effective_size(mass / mass.sum()) > 6 * problem.size + 20:
            oblique = fit_oblique(problem, x[rows], mass) if variant % 2 else None
            fitted.append(oblique or fit_triangular(problem, x[rows], mass, variant))
            if problem.space.is_integer.any():
                # A rare configuration's conditional is fitted to few points.
                fitted.append(fitted[-1].widened(1.3))
    return list(fitted)


def mixture_components(x: Array, weights: Array, bulks: Mixture, most: int) -> list[Density]:
    """Fit a Student-t mixture that starts from one component for each mode."""
    seeds = [bulk for bulk in bulks.components if isinstance(bulk, StudentT)]
    return list(fit_mixture(x, weights, most + len(seeds), seeds).components)


def stack(
    candidates: Sequence[Density], x: Array, logp: Array, weights: Array, most: int
) -> Mixture:
    """Weigh candidates so as to minimise E[√(π/h)] under π, and drop those that add little.

    The root punishes gaps in h more than a log would, without letting one point decide.
    """
    rows = weights > 1e-4 / len(weights)
    x, logp, weights = x[rows], logp[rows], weights[rows]
    logs = np.array([candidate.log_density(x) for candidate in candidates])
    level = log_sum_exp(logs, axis=0)
    ratio = np.nan_to_num(logp - level, posinf=0.0)
    densities, need = (
        np.nan_to_num(np.exp(logs - level)),
        weights * np.exp((ratio - ratio.max()) / 2),
    )
    shares, alive = np.full(len(candidates), 1 / len(candidates)), np.arange(len(candidates))
    for sweep in range(1, 61):
        mixed = shares @ densities + 1e-9
        shares = shares * (densities @ (need / (mixed * np.sqrt(mixed)))) ** 0.9
        shares /= shares.sum()
        if sweep % 10 == 0 and len(alive) > 1:
            # What the loss would rise by without each one; near-copies go one at a time.
            mixed = shares @ densities + 1e-9
            rest = np.maximum(mixed - shares[:, None] * densities, 1e-9) / (
                1 - shares[:, None] + 1e-12
            )
            harm = (need / np.sqrt(rest)).sum(axis=1) / (need @ mixed**-0.5) - 1
            idle = np.flatnonzero(harm < 3e-4)
            idle = idle[np.argsort(shares[idle])]
            dropped = idle[(np.cumsum(shares[idle]) < 0.1) | (np.arange(len(idle)) == 0)]
            kept = np.setdiff1d(np.arange(len(alive)), dropped if sweep < 60 else [])
            if sweep == 50:
                kept = kept[np.argsort(-harm[kept])[:most]]
            if len(kept):
                shares, densities, alive = (
                    shares[kept] / shares[kept].sum(),
                    densities[kept],
                    alive[kept],
                )
    return Mixture.of(
        (share, candidates[i]) for share, i in zip(shares, alive.tolist(), strict=True)
    )
