"""A block follows the other variables wherever they go."""

from unittest.mock import Mock

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_rdim import RejectionIndependenceMH
from tests.support import assert_mean, run, values


def test_no_trial_is_drawn_under_bounds_that_have_moved():
    envelope = stats.halfcauchy()
    envelope.rvs = Mock(wraps=envelope.rvs)
    with pm.Model():
        x = pm.Uniform("x", 0, pm.LogNormal("top"))
        step = RejectionIndependenceMH([x], envelope=envelope, rng=1)
    step.stop_tuning()
    for log_top in np.linspace(-1, 1, 20):
        envelope.rvs.reset_mock()
        step.step({"top_log__": np.array(log_top), "x_interval__": np.array(0.0)})
        assert envelope.rvs.called


@pytest.mark.pymc6_only
def test_modes_that_appear_only_where_the_others_really_are():
    with pm.Model():
        a, x = pm.Normal("a", 0, 5), pm.Normal("x", 0, 3, shape=2)
        pm.Normal("seen", a, 0.1, observed=9.0)
        pm.Normal("y", x**2 - a, 0.3, observed=np.zeros(2))
        idata = run([RejectionIndependenceMH([x]), pm.Slice([a])], tune=600)
    for chain in values(idata, "x"):
        assert_mean(chain[None, :, 0] > 0, 0.5)
        assert_mean(chain[None, :, 0] * chain[None, :, 1] > 0, 0.5)
