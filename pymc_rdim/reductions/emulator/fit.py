"""Weighted polynomial regression of each subject's results on its arguments.

With whitened arguments z, the coefficients minimise Σ w (result − polynomial(z))², where
w = 1 / (1 + mean z²) favours the typical calls. Positive results are fitted on the log scale too.
"""

from dataclasses import replace

import numpy as np

from pymc_rdim.numerics import Array
from pymc_rdim.reductions.emulator.density import REACH, Emulator

# An argument drops out if it varies by no more than this share of its size, and a combination of
# standardised ones if its singular value is as small as this: it follows from the others.
CONSTANT, COLLINEAR = 1e-12, 1e-6
# Where the calls do not decide, the lower degrees do: the ridge grows by a factor with each degree.
RIDGE, RIDGE_GROWTH = 1e-9, 10.0
HALVING_DEPTH = 10  # Nats below the best call, at which a log likelihood's error counts half.
# A likelihood may take a positive result's log, and then its small values matter. So the log scale
# is kept unless its squared error is this many times the plain one's.
LOG_PREFERENCE = 10
LOWEST, TINY, MAX_EXPONENT = -1e100, 1e-300, 300  # These keep differences, logs and squares finite.


def fit_emulator(
    arguments: Array, results: Array, typical: Array, degree: int, is_added: bool
) -> Emulator:
    """Regress each subject's results on its arguments, near the ``typical`` ones.

    Arrays have shape (subject, entry, call). ``is_added`` says that the results are terms of log π.
    """
    centre, whitener = _whitening(typical)
    z = whitener @ (arguments - centre)
    is_used = ((np.abs(z) < REACH).all(axis=1) & np.isfinite(results).all(axis=1))[:, None]
    z, results = np.where(is_used, z, 0.0), np.where(is_used, results, 1.0)
    weights = np.where(is_used, 1 / (1 + (z**2).mean(axis=1, keepdims=True)), 0.0)
    if is_added:
        # A log likelihood falls without limit, and where it is low only its size matters.
        total = np.where(is_used, results.sum(axis=1, keepdims=True), LOWEST)
        depth = total.max(axis=2, keepdims=True) - total
        weights = weights / (1 + depth / HALVING_DEPTH) ** 2

    fall = 1 / results.shape[1] if is_added else 0.0
    blank = Emulator(degree, centre, whitener, np.empty(0), fall, is_logged=np.empty(0, bool))
    monomials = blank.monomials(z)
    growth = blank.monomials(np.full((1, z.shape[1], 1), RIDGE_GROWTH)).ravel()
    gram = (weights * monomials) @ monomials.swapaxes(1, 2) + RIDGE * np.diag(growth)
    solver = np.linalg.solve(gram, weights * monomials).swapaxes(1, 2)
    plain, logged = results @ solver, np.log(results.clip(min=TINY)) @ solver

    def error(fitted: Array) -> Array:
        return (weights * (fitted - results) ** 2).sum(axis=2, keepdims=True)

    logged_error = error(np.exp((logged @ monomials).clip(max=MAX_EXPONENT)))
    may_be_logged = (results > 0).all(axis=2, keepdims=True) & (not is_added)
    is_logged = may_be_logged & (logged_error < LOG_PREFERENCE * error(plain @ monomials))
    return replace(blank, coefficients=np.where(is_logged, logged, plain), is_logged=is_logged)


def _whitening(typical: Array) -> tuple[Array, Array]:
    """Return each subject's mean arguments, and the matrix that makes their offsets standard."""
    centre, scale = typical.mean(axis=2, keepdims=True), typical.std(axis=2, keepdims=True)
    scale[scale <= CONSTANT * np.abs(centre)] = np.inf
    axes, lengths, _ = np.linalg.svd((typical - centre) / scale, full_matrices=False)
    lengths = np.where(lengths > COLLINEAR, lengths / np.sqrt(typical.shape[2]), np.inf)
    return centre, (axes / scale / lengths[:, None]).swapaxes(1, 2)
