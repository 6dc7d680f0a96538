"""Stacking: the weights that combine the best of some candidate densities.

The shares α of h = Σ αₖ hₖ are chosen on held-out trials, as in Smyth and Wolpert (1999), but to
minimise E[√(π / h)] under π. The root punishes gaps in h more than their log would, without letting
one point decide. At the minimum, Gₖ = E[√(π / h) · hₖ / h] is the same for every hₖ in use, so each
step multiplies αₖ by a power of Gₖ.
"""

from collections.abc import Sequence

import numpy as np

from pymc_rdim.densities.mixture import Mixture
from pymc_rdim.densities.pool import Pool
from pymc_rdim.exact.proposals import Density
from pymc_rdim.numerics import Array, log_sum_exp

MOST_PARTS = 64  # Every trial must evaluate each.
LEAST_JUDGES = 50  # Effective trials. With fewer, what is new is taken on trust,
OLD_SHARE = 0.3  # and the old core keeps only this share.
MODES_WEIGHT = 0.02  # A light mode must not vanish because few held-out trials fell in it.

STEPS, PRUNINGS = 10, 5  # Steps between prunings, and after the last.
STEP_POWER = 0.9  # A higher one converges sooner, and may overshoot.
IDLE_HARM = 3e-4  # A part is idle if the loss would rise by less than this share without it.
PRUNED_SHARE = 0.1  # Near-copies each look idle, so no more than this weight goes at once.
NEGLIGIBLE = 1e-4  # Of the mean weight: such a point is not worth the arithmetic.
LEAST_DENSITY, LEAST_REST = 1e-9, 1e-12  # These keep the ratios finite.


def restack(core: Mixture, proposed: Sequence[Density], modes: Mixture, pool: Pool) -> Mixture:
    """Return the core with the proposed densities that held-out trials show to be of use."""
    if pool.size < LEAST_JUDGES:
        new_share = (1 - OLD_SHARE) / max(len(proposed), 1)
        return Mixture.of([(OLD_SHARE, core), *((new_share, new) for new in proposed)])
    rows, weights = pool.validation()
    candidates = list(dict.fromkeys([*core.components, *proposed]))
    stacked = stack(candidates, pool.x[rows], pool.logp[rows], weights, MOST_PARTS)
    modes_weight = MODES_WEIGHT if len(modes.components) > 1 else 0.0
    return Mixture.of([(1.0, stacked), (modes_weight, modes)])


def stack(
    candidates: Sequence[Density], x: Array, logp: Array, weights: Array, most: int
) -> Mixture:
    """Mix up to ``most`` of the candidates, judged at weighted points of π."""
    rows = weights > NEGLIGIBLE / len(weights)
    x, logp, weights = x[rows], logp[rows], weights[rows]
    logs = np.array([candidate.log_density(x) for candidate in candidates])
    # At each point, π and the candidates are taken relative to the candidates' sum. The loss is
    # then Σ need / √(shares · densities).
    log_total = log_sum_exp(logs, axis=0)
    densities = np.nan_to_num(np.exp(logs - log_total))
    log_ratios = np.nan_to_num(logp - log_total, posinf=0.0)
    need = weights * np.exp((log_ratios - log_ratios.max()) / 2)

    shares, in_use = np.full(len(candidates), 1 / len(candidates)), np.arange(len(candidates))
    shares = _improved(shares, densities, need)
    for pruning in range(1, PRUNINGS + 1):
        harm = _harm(shares, densities, need)
        kept = _not_idle(shares, harm)
        if pruning == PRUNINGS:
            kept = kept[np.argsort(-harm[kept])[:most]]
        densities, in_use = densities[kept], in_use[kept]
        shares = _improved(shares[kept] / shares[kept].sum(), densities, need)
    parts = [candidates[i] for i in in_use.tolist()]
    return Mixture.of(zip(shares / shares.sum(), parts, strict=True))


def _improved(shares: Array, densities: Array, need: Array) -> Array:
    for _ in range(STEPS):
        mixed = shares @ densities + LEAST_DENSITY
        shares = shares * (densities @ (need / (mixed * np.sqrt(mixed)))) ** STEP_POWER
        shares /= shares.sum()
    return shares


def _harm(shares: Array, densities: Array, need: Array) -> Array:
    """Return the share by which the loss would rise without each part."""
    mixed = shares @ densities + LEAST_DENSITY
    others = np.maximum(mixed - shares[:, None] * densities, LEAST_DENSITY)
    without = others / (1 - shares[:, None] + LEAST_REST)
    return (need / np.sqrt(without)).sum(axis=1) / (need @ mixed**-0.5) - 1


def _not_idle(shares: Array, harm: Array) -> Array:
    """Return all the parts but the lightest idle ones. A lone part stays."""
    parts = np.arange(len(shares))
    if len(parts) == 1:
        return parts
    idle = parts[harm < IDLE_HARM]
    idle = idle[np.argsort(shares[idle])]
    count = max(1, np.count_nonzero(np.cumsum(shares[idle]) < PRUNED_SHARE))
    return np.setdiff1d(parts, idle[:count])
