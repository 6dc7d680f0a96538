"""Printing an estimate beside its known value, and failing if the gap is too large."""

import numpy as np
from arviz_stats.base import array_stats


def check(label, estimate, known, mcse):
    print(f"{label:<28}{estimate:10.4f} ± {mcse:.4f}   known {known:10.4f}")
    if not abs(estimate - known) < 4.5 * mcse:
        raise SystemExit(f"{label} is further from its known value than Monte Carlo error allows.")


def check_mean(label, draws, known):
    """Check the mean of draws with shape (chain, draw)."""
    draws = np.asarray(draws, dtype=float)
    check(label, draws.mean(), known, array_stats.mcse(draws, method="mean"))
