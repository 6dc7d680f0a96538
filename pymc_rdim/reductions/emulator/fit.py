"""Weighted polynomial regression of each subject's results on its arguments."""

from dataclasses import replace

import numpy as np

from pymc_rdim.numerics import Array
from pymc_rdim.reductions.emulator.density import REACH, Emulator


def fit_emulator(
    arguments: Array, results: Array, typical: Array, degree: int, is_added: bool
) -> Emulator:
    """Regress each subject's results on its arguments, near the ``typical`` ones."""
    size, centre = arguments.shape[1], typical.mean(axis=2, keepdims=True)
    scale = typical.std(axis=2, keepdims=True)
    # An argument that never varies, or that follows from the others, drops out.
    scale[scale <= 1e-12 * np.abs(centre)] = np.inf
    axes, lengths, _ = np.linalg.svd((typical - centre) / scale, full_matrices=False)
    lengths = np.where(lengths > 1e-6, lengths / np.sqrt(typical.shape[2]), np.inf)
    whitener = (axes / scale / lengths[:, None]).swapaxes(1, 2)
    z = whitener @ (arguments - centre)
    is_used = ((np.abs(z) < REACH).all(axis=1) & np.isfinite(results).all(axis=1))[:, None]
    z, results = np.where(is_used, z, 0.0), np.where(is_used, results, 1.0)
    weights = is_used / (1 + (z**2).mean(axis=1, keepdims=True))
    if is_added:
        # A log likelihood falls without limit, and where it is low only its size matters.
        total = np.where(is_used, results.sum(axis=1, keepdims=True), -1e100)
        weights = weights / (1 + (total.max(axis=2, keepdims=True) - total) / 10) ** 2
    emulator = Emulator(degree, centre, whitener, z, is_added / results.shape[1], is_used)
    monomials = emulator.monomials(z)
    # Where the calls do not decide, the lower degrees do.
    ridge = 1e-9 * np.diag(emulator.monomials(np.full((1, size, 1), 10.0)).ravel())
    gram = (weights * monomials) @ monomials.swapaxes(1, 2) + ridge
    solver = np.linalg.solve(gram, weights * monomials).swapaxes(1, 2)
    plain, logged = results @ solver, np.log(results.clip(min=1e-300)) @ solver
    misses = [
        (weights * (fitted - results) ** 2).sum(axis=2, keepdims=True)
        for fitted in (plain @ monomials, np.exp((logged @ monomials).clip(max=300)))
    ]
    # A likelihood may take a positive result's log, and then its small values matter.
    is_logged = (results > 0).all(axis=2, keepdims=True) & (misses[1] < 10 * misses[0])
    is_logged &= not is_added
    return replace(emulator, coefficients=np.where(is_logged, logged, plain), is_logged=is_logged)
