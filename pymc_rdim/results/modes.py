"""Separate clusters among draws, found by cutting at deep valleys of their density."""

import numpy as np

from pymc_rdim.numerics import Array

WINDOW = 20  # Draws in each estimate of the density, and so in the smallest mode.
DEPTH = 6.0  # Chance alone makes valleys about four times lower than the peaks beside them.
TYPICAL_DEPTH = DEPTH / 1.5  # A valley is also this much lower than the median density.
LEAST_SPLIT = 3 * WINDOW  # Two peaks and a valley.
NEGLIGIBLE_AXIS = 1e-6  # Relative to the longest, as where one coordinate determines another.
DECIMALS = 9


def unimodality(x: Array) -> Array:
    """Return two scores for each column, which are 1 for two points and 3 for a normal.

    The first is not misled by skewness, and the second sees a small mode.
    """
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    squares = z * z
    kurtosis, skew = (squares * squares).mean(axis=0), (squares * z).mean(axis=0)
    return np.array([kurtosis - skew**2, kurtosis / (1 + skew**2)])


def clusters(x: Array, rows: Array) -> list[Array]:
    """Split these rows of x until no valley is left."""
    if len(rows) < LEAST_SPLIT or not x.shape[1]:
        return [rows]
    part = x[rows] - x[rows].mean(axis=0)
    # Modes may overlap in every coordinate; the axes of the fourth moments then show them.
    white, sizes, _ = np.linalg.svd(
        part / (part.std(axis=0) + np.finfo(float).tiny), full_matrices=False
    )
    white = white[:, sizes > NEGLIGIBLE_AXIS * sizes[0]]
    axes = np.linalg.eigh((white.T * (white**2).sum(axis=1)) @ white)[1]
    # Rounded, so that repeats of a draw stay equal.
    for position in (*part.T, *(white @ axes).round(DECIMALS).T):
        if (cut := _valley(np.unique(position))) is not None:
            return clusters(x, rows[position <= cut]) + clusters(x, rows[position > cut])
    return [rows]


def _valley(values: Array) -> float | None:
    """Return the last of some sorted values before their deepest valley, if it is deep enough."""
    if len(values) < LEAST_SPLIT:
        return None
    widths = values[WINDOW:] - values[:-WINDOW]
    left, right = np.minimum.accumulate(widths), np.minimum.accumulate(widths[::-1])[::-1]
    # Most draws must be denser than a valley, or the spikes at the sides of a ring would make one.
    is_sparse = widths > TYPICAL_DEPTH * np.median(widths)
    depths = np.where(is_sparse, widths / np.maximum(left, right), 0)
    start = int(np.argmax(depths))
    if depths[start] < DEPTH:
        return None
    return float(values[start + np.argmax(np.diff(values[start : start + WINDOW + 1]))])
