"""Values and gradients equal PyMC's on generated models, without the help of the crosscheck."""

import os

import numpy as np
import pytensor
import pytest

from pymc_rdim.model.target import Target
from tests.backend.graphs import random_model

# PyTensor's own rewrites, with no compiler.
MODE = pytensor.compile.Mode("vm", "fast_run").excluding("fusion", "inplace", "numba", "scan")


@pytest.mark.parametrize("seed", range(int(os.environ.get("RDIM_GRAPHS", "30"))))
def test_values_and_gradients_are_pymcs(seed):
    model, recipe = random_model(seed)
    target = Target(model, model.value_vars)
    x = np.random.default_rng(seed).normal(size=(11, target.space.size))
    with np.errstate(all="ignore"):
        logp, (shared_logp, gradient) = target.log_density(x), target.value_and_gradient(x)
        alone = target.value_and_gradient(x[:1])
    assert target.fault is None
    # If the graph as written disagreed, every run of such a model would have to compile.
    assert target.crosscheck.as_written(target.space.split(x))[0] == pytest.approx(
        logp[0], rel=1e-6
    )
    with pytensor.config.change_flags(cxx="", mode=MODE), np.errstate(all="ignore"):
        function = model.compile_fn([model.logp(), model.dlogp()], mode=MODE)
        points = (
            dict(zip("abc", row, strict=True))
            for row in zip(*target.space.split(x[:3]), strict=True)
        )
        values, slopes = map(np.array, zip(*map(function, points), strict=True))
    # PyTensor's Python linker takes logs of small integers in half precision.
    slack = 1e-3 * recipe[0] if "term_binomial" in recipe else 0
    np.testing.assert_allclose(logp[:3], values, rtol=1e-6, atol=slack, err_msg=str(recipe))
    np.testing.assert_allclose(shared_logp, logp, rtol=1e-9, err_msg=str(recipe))
    # PyMC's own is sometimes NaN where a Poisson's mean is zero.
    assert np.isfinite(gradient).all()
    slopes = np.where(np.isnan(slopes), gradient[:3], slopes)
    np.testing.assert_allclose(gradient[:3], slopes, rtol=1e-5, atol=1e-6, err_msg=str(recipe))
    np.testing.assert_allclose(alone[1], gradient[:1], rtol=1e-7, atol=1e-9, err_msg=str(recipe))
