"""Sparse precisions: their pattern is found from products, and their factors match dense ones."""

import numpy as np
import pytest
from scipy import sparse

from pymc_rdim.reductions.latent.precision import Factors, differences
from pymc_rdim.reductions.latent.sparsity import coloured, find_pattern, lay_out


def random_precision(rng, size):
    """A shuffled band, a few stray couplings, and a few dense rows."""
    width = rng.integers(4)
    matrix = sum(np.diag(rng.normal(size=size - lag), lag) for lag in range(width + 1))
    matrix[tuple(rng.integers(size, size=(2, rng.integers(4))))] = 1
    for row in rng.integers(size, size=rng.integers(3)):
        matrix[row] = rng.normal(size=size)
    matrix = (matrix + matrix.T)[np.ix_(*[rng.permutation(size)] * 2)]
    return matrix + np.diag(1 + np.abs(matrix).sum(axis=1))


@pytest.mark.parametrize("seed", range(12))
def test_a_matrix_is_recovered_from_few_products(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([7, 90, 1100]))
    matrix, calls = random_precision(rng, size), []

    def gradient(x):
        calls.append(len(x))
        return x @ matrix

    pattern = find_pattern(gradient, rng.normal(size=size), np.ones(size), 2e-16, rng)
    sparsity = coloured(pattern)
    entries = sparsity.read(sparsity.seeds @ matrix)
    np.testing.assert_allclose(sparsity.matrix(entries).toarray(), matrix, atol=1e-12)
    assert sum(calls) < 120 + 2 * np.sqrt(size) + 3
    assert len(sparsity.seeds) < 20


@pytest.mark.parametrize("seed", range(12))
def test_factors_match_dense_algebra(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([5, 60, 200]))
    matrix = random_precision(rng, size)
    previous = np.arange(size) - 1 if seed % 2 else np.full(size, -1)
    layout = lay_out(sparse.csr_array(matrix != 0), np.zeros(size, int), previous)
    ordered, sparsity = matrix[np.ix_(layout.order, layout.order)], layout.sparsity
    multiples, slopes = np.array([1.0, -1.0, 3.0]), rng.normal(size=(3, size))
    centre, scale = rng.normal(size=size), rng.uniform(0.5, 2, size)
    entries = np.outer(multiples, ordered[sparsity.rows, sparsity.columns])
    with np.errstate(all="ignore"):
        factors = Factors(layout, centre, scale, entries, slopes)
        roots = np.stack([factors.stretch(np.tile(z, (3, 1))) for z in np.eye(size)], axis=2)
        z = rng.normal(size=(3, size))
        pulled, back = factors.pull(z), factors.whiten(factors.stretch(z))
    assert factors.failed.tolist() == [False, True, False]
    basis = differences(previous).toarray()[:, layout.order] * scale
    for row in (0, 2):
        inverse = np.linalg.inv(multiples[row] * ordered)
        np.testing.assert_allclose(roots[row] @ roots[row].T, basis @ inverse @ basis.T, atol=1e-10)
        np.testing.assert_allclose(factors.mean[row], centre + basis @ inverse @ slopes[row])
        np.testing.assert_allclose(pulled[row], z[row] @ roots[row], atol=1e-10)
        np.testing.assert_allclose(back[row], z[row], atol=1e-8)
        assert factors.log_volume[row] == pytest.approx(np.linalg.slogdet(roots[row])[1])


def test_crossed_effects_put_the_smaller_factor_in_the_border():
    crossed = sparse.block_array([[None, np.ones((500, 30))], [np.ones((30, 500)), None]])
    pattern = sparse.csr_array((crossed + sparse.eye_array(530)) != 0)
    layout = lay_out(pattern, np.repeat([0, 1], [500, 30]), np.full(530, -1))
    assert (layout.band, layout.bandwidth, len(layout.sparsity.seeds)) == (500, 0, 31)
