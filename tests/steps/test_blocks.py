"""The rejection step on some of a model's variables, beside other steps."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_rdim import RejectionIndependenceMH, black_box, diagnose, log_marginal_likelihood
from tests.support import SIGMAS, Recorder, assert_mean, error_in_sigmas, run, values


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("partner", [pm.NUTS, pm.Slice, pm.Metropolis, RejectionIndependenceMH])
@pytest.mark.slow
def test_a_correlated_pair(partner, order):
    with pm.Model():
        a = pm.Normal("a", 1, 1)
        b = pm.Normal("b", 0.9 * a, 0.19**0.5)
        idata = run([RejectionIndependenceMH([a]), partner([b])][::order], 1500, tune=300)
    a, b = values(idata, "a") - 1, values(idata, "b") - 0.9
    assert_mean(a, 0)
    assert_mean(a * b, 0.9)
    assert_mean((a - 0.9 * b) ** 2, 0.19)
    assert values(idata, "rdim_n_trials").mean() < 4
    assert values(idata, "rdim_accepted").mean() > 0.9
    assert diagnose(idata).ok
    with pytest.raises(ValueError, match="only some"):
        log_marginal_likelihood(idata)


def test_a_conditional_whose_scale_changes_a_hundredfold():
    with pm.Model():
        v = pm.Normal("v", 0, 1.2)
        x = pm.Normal("x", 3, pm.math.exp(v), shape=2)
        idata = run([RejectionIndependenceMH([x]), pm.Slice([v])], 2000)
    v = values(idata, "v")
    assert np.ptp(v) > np.log(100)
    assert_mean(v**2, 1.44)
    assert values(idata, "rdim_n_trials").mean() < 4
    assert values(idata, "rdim_accepted").mean() > 0.9


def test_a_discrete_block():
    with pm.Model():
        rate = pm.Gamma("rate", 8, 0.4)
        k = pm.Poisson("k", rate)
        idata = run([RejectionIndependenceMH([k]), pm.Slice([rate])], 2000)
    assert_mean((values(idata, "k") - 20) ** 2, 20 + 50)
    assert values(idata, "rdim_accepted").mean() > 0.7


def test_only_the_blocks_own_terms_are_evaluated():
    likelihood = Recorder()
    with pm.Model() as model:
        b = pm.Normal("b")
        a = pm.Normal("a", b)
        pm.Potential("costly", black_box(likelihood, b, shape=()))
        step = RejectionIndependenceMH([a])
    assert step.step(model.initial_point())[1][0]["rdim_n_trials"] > 0
    assert not likelihood.seen


@pytest.mark.parametrize("is_correct", [True, False])
def test_gewekes_joint_distribution(is_correct, monkeypatch):
    """Alternating the step with fresh data given the parameter must leave the prior unchanged."""
    with pm.Model() as model:
        rate = pm.Gamma("rate", 2, 1)
        pm.Exponential("data", rate, shape=2, default_transform=None)
        step = RejectionIndependenceMH([rate], rng=1)
    rng, point, rates = np.random.default_rng(0), model.initial_point(), []
    for i in range(6500):
        if i == 500:
            step.stop_tuning()
            if not is_correct:
                # The classic fault: a density that is not refreshed when the others move.
                monkeypatch.setattr(step._chain, "_set_others", lambda others: None)
        point, _ = step.step(point)
        rates.append(np.exp(point["rate_log__"]))
        point["data"] = rng.exponential(1 / rates[-1], 2)
    levels = stats.gamma(2).cdf(np.array([rates[500:]]))
    worst = max(error_in_sigmas(levels < level, level) for level in (0.1, 0.3, 0.5, 0.7, 0.9))
    assert (worst < SIGMAS) == is_correct
