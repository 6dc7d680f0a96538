"""Sparse weighted least squares over a dictionary of features.

Forward selection adds the feature that most lowers the squared error, for as long as that falls by
a share of more than (log n + 2 log p) / n, with n points and p features. That is the extended BIC
(Chen and Chen, 2008), which allows for the best of many having been picked.
"""

import numpy as np

from pymc_rdim.numerics import Array

MOST_FEATURES = 40  # Each is evaluated for every trial.
COLLINEAR = 1e-12  # With less of its square unexplained, a feature adds only rounding.
RIDGE = 1e-13  # Of the Gram matrix's diagonal: just enough to solve with collinear features.
INTERCEPT_RIDGE = 1e-6  # Of that, so that the intercept takes up whatever is constant.
LEAST_NORM = 1e-150  # For a feature that is zero at every point.


def select(
    features: Array,
    target: Array,
    weights: Array,
    forced: int,
    count: float,
    most: int = MOST_FEATURES,
) -> Array:
    """Choose features by forward selection, up to ``most`` beyond the forced ones.

    Parameters
    ----------
    features : array of shape (feature, point)
    forced : int
        This many leading features are taken regardless, unless they are collinear.
    count : float
        The effective number of points.
    """
    weighted = features * weights
    squares = np.einsum("ij,ij->i", weighted, features)
    # What the chosen features leave of each one's square, and of its product with the target.
    unexplained, overlap = squares.copy(), weighted @ target
    error = weights @ target**2
    leading = features[:forced] @ weighted.T
    basis = np.empty((forced + most, len(features)))
    penalty = (np.log(count) + 2 * np.log(len(features))) / count
    chosen: list[int] = []
    for turn in range(forced + most):
        usable = unexplained > COLLINEAR * squares
        gains = np.where(usable, overlap**2 / np.where(usable, unexplained, 1), 0)
        best = turn if turn < forced else int(np.argmax(gains))
        if turn >= forced and not gains[best] > penalty * error > 0:
            break
        if usable[best]:
            # One column of a pivoted Cholesky factorisation of the Gram matrix.
            gram = leading[best] if turn < forced else weighted @ features[best]
            known = basis[: len(chosen)]
            column = (gram - known[:, best] @ known) / np.sqrt(unexplained[best])
            overlap = overlap - column * overlap[best] / column[best]
            unexplained, error = unexplained - column**2, error - gains[best]
            basis[len(chosen)] = column
            chosen.append(best)
    return np.array(chosen, dtype=int)


def least_squares(features: Array, targets: Array, weights: Array, ridge: float = RIDGE) -> Array:
    """Return coefficients with shape (..., feature) for targets with shape (..., point)."""
    weighted = features * weights
    gram = weighted @ features.T
    norms = np.sqrt(np.diag(gram)) + LEAST_NORM
    ridges = ridge * np.r_[INTERCEPT_RIDGE, np.ones(len(gram) - 1)]
    gram = gram / np.outer(norms, norms) + np.diag(ridges)
    return np.linalg.solve(gram, (targets @ weighted.T / norms).T).T / norms
