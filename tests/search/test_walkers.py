"""Where a warm-up's walkers start, and the frame that they are given."""

import numpy as np
import pymc as pm
import pytest

from pymc_rdim.exact.tuner import fit_frame
from pymc_rdim.search.walkers.warm_up import dispersed
from tests.support import posterior_of


def test_draws_and_gradients_give_a_normals_frame_exactly():
    with pm.Model() as model:
        pm.Normal("x", shape=3)
    posterior, rng = posterior_of(model), np.random.default_rng(0)
    root = rng.normal(size=(3, 3))
    x = 0.1 * rng.normal(size=(40, 3)) @ rng.normal(size=(3, 3))
    found = fit_frame(posterior, x, -x @ np.linalg.inv(root @ root.T)).stretch(np.eye(3))
    np.testing.assert_allclose(found.T @ found, root @ root.T, rtol=1e-3)


@pytest.mark.parametrize("exposure", [1.0, 1e5])
def test_walkers_start_apart_but_not_far_below_the_mass(exposure):
    with pm.Model() as model:
        log_rate = pm.Normal("level", 0, 10) + pm.Normal("effects", shape=300)
        pm.Poisson("y", exposure * pm.math.exp(log_rate), observed=np.full(300, 2))
    posterior = posterior_of(model)
    walkers = dispersed(posterior, posterior.initial_point[None], np.random.default_rng(0))
    assert walkers.logp.min() > -15 * 300
    assert np.median(walkers.x.std(axis=0)) > 0.3
