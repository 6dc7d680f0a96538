import numpy as np
import pymc as pm
import pytest

from pymc_rdim.densities import local_fits
from pymc_rdim.densities.conditioned import Conditioned, FixedGaussian
from pymc_rdim.densities.local_fits import LocalFits
from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.proposals import POINT, Path
from tests.support import SIGMAS, posterior_of

COUNT = 20_000


def normal(mean, scale):
    frame = Ellipsoid.upright(np.full(2, mean), np.full(2, scale))
    return Conditioned(np.empty(0, int), np.arange(2), None, FixedGaussian(frame))


@pytest.mark.parametrize("is_correct", [True, False], ids=["balanced", "by the nearest alone"])
def test_trials_from_a_path_and_a_point_weigh_the_posterior_without_bias(is_correct, monkeypatch):
    if not is_correct:
        monkeypatch.setattr(local_fits, "log_sum_exp", np.max)
    with pm.Model() as model:
        pm.Logistic("x", 0.5, 0.5, shape=2)
    posterior = posterior_of(model)
    density = LocalFits(
        (normal(-0.5, 1.5), normal(1, 1.5)), np.array([0.4, 0.6]), (Path(3, 0.5), POINT)
    )
    x, log_h = density.proposal(posterior).draw(np.random.default_rng(0), COUNT)
    weights = np.exp(posterior.log_density(x) - log_h)
    errors = np.array([weights - 1, weights * x[:, 0] - 0.5])
    sigmas = np.abs(errors.mean(axis=1)) / errors.std(axis=1) * np.sqrt(COUNT)
    assert (sigmas < SIGMAS).all() == is_correct
