"""Sparse weighted least squares over a dictionary of features."""

import numpy as np

from pymc_rdim.numerics import Array


def select(
    features: Array, target: Array, weights: Array, forced: int, count: float, most: int = 40
) -> Array:
    """Choose features by forward selection, for as long as BIC improves.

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
    unexplained, overlap = squares.copy(), weighted @ target
    error = weights @ target**2
    leading = features[:forced] @ weighted.T
    basis = np.empty((forced + most, len(features)))
    penalty = (np.log(count) + 2 * np.log(len(features))) / count
    chosen: list[int] = []
    for turn in range(forced + most):
        usable = unexplained > 1e-12 * squares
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


def least_squares(features: Array, targets: Array, weights: Array, ridge: float = 1e-13) -> Array:
    """Return coefficients with shape (..., feature) for targets with shape (..., point)."""
    weighted = features * weights
    gram = weighted @ features.T
    norms = np.sqrt(np.diag(gram)) + 1e-150
    gram = gram / np.outer(norms, norms) + ridge * np.diag(np.r_[1e-6, np.ones(len(gram) - 1)])
    return np.linalg.solve(gram, (targets @ weighted.T / norms).T).T / norms
