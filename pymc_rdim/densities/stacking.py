"""Stacking: the weights that combine the best of some candidate densities."""

from collections.abc import Sequence

import numpy as np

from pymc_rdim.densities.mixture import Mixture
from pymc_rdim.densities.pool import Pool
from pymc_rdim.exact.proposals import Density
from pymc_rdim.numerics import Array, log_sum_exp

MOST_PARTS = 64


def restack(core: Mixture, proposed: Sequence[Density], modes: Mixture, pool: Pool) -> Mixture:
    """Return the core with the proposed densities that held-out trials show to be of use."""
    if pool.size < 50:
        # Too few trials carry weight to judge by, so move on with what is new.
        return Mixture.of([(0.3, core), *((0.7 / len(proposed), new) for new in proposed)])
    rows, weights = pool.validation()
    candidates = list(dict.fromkeys([*core.components, *proposed]))
    stacked = stack(candidates, pool.x[rows], pool.logp[rows], weights, MOST_PARTS)
    # A light mode must not vanish because few of those trials fell in it.
    return Mixture.of([(1.0, stacked), (0.02 * (len(modes.components) > 1), modes)])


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
