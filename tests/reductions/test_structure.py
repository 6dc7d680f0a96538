"""Discrete unknowns and hierarchies, at default settings."""

import hierarchy
import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

from benchmarks.judging import smallest_ess
from benchmarks.structured_cases import DISCRETE
from pymc_rdim import diagnose, fit_envelope
from tests.support import assert_evidence, assert_mean, drive, values


@pytest.mark.filterwarnings("ignore:.*(missing values|in cast)")
@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_unknowns_match_enumeration(name):
    model, known, log_evidence = DISCRETE[name]()
    idata = drive(model)
    for draws, mean in known.values():
        assert_mean(draws(idata.posterior), mean)
    assert_evidence(idata, log_evidence)
    assert smallest_ess(idata, [rv.name for rv in model.free_RVs]) > 1000


def test_a_category_chooses_between_distant_modes():
    with pm.Model():
        k = pm.Categorical("k", [0.05, 0.6, 0.0, 0.35])
        pm.Normal(
            "x", pm.math.constant([-30.0, 0, 0, 20])[k], pm.math.constant([0.2, 3, 1, 1.0])[k]
        )
        idata = drive()
    assert_mean(values(idata, "k") == 0, 0.05)
    assert_mean(values(idata, "x"), -1.5 + 7)
    assert_evidence(idata, 0)


def test_a_model_with_nothing_continuous():
    with pm.Model():
        pm.Binomial("k", pm.Poisson("n", 4), 0.3)
        idata = drive()
    assert_mean(values(idata, "k") == 0, np.exp(-1.2))
    assert_evidence(idata, 0)


def test_a_thousand_poisson_groups():
    counts = hierarchy.simulate(1000)
    idata = drive(hierarchy.build(counts), 300)
    log_evidence, mean, spread, first = hierarchy.exact(counts)
    assert_mean(values(idata, "mean"), mean)
    assert_mean(values(idata, "spread"), spread)
    assert_mean(values(idata, "effect")[..., 0], first)
    assert_evidence(idata, log_evidence)
    assert smallest_ess(idata, ["mean", "spread"]) > 400


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("true_spread", [0.0, 1.0])
def test_normal_groups_with_and_without_a_neck(centred, true_spread):
    y = np.random.default_rng(0).normal(0, np.hypot(1, true_spread), 60)
    with pm.Model():
        mu, tau = pm.Normal("mu"), pm.HalfNormal("tau")
        theta = (
            pm.Normal("theta", mu, tau, shape=60)
            if centred
            else mu + tau * pm.Normal("z", shape=60)
        )
        pm.Normal("y", theta, 1, observed=y)
        idata = drive()
    tau, step = np.linspace(0.001, 2.999, 1500, retstep=True)
    variance = 1 + tau**2
    log_joint = -0.5 * (
        (y @ y - y.sum() ** 2 / (variance + 60)) / variance
        + 59 * np.log(variance)
        + np.log(variance + 60)
    )
    log_joint += stats.halfnorm.logpdf(tau) - 30 * np.log(2 * np.pi)
    below = special.softmax(log_joint).cumsum()
    for level in (0.02, 0.5):
        index = below.searchsorted(level)
        assert_mean(values(idata, "tau") < tau[index] + step / 2, below[index])
    assert_evidence(idata, special.logsumexp(log_joint) + np.log(step))
    assert diagnose(idata).ok


def test_correlated_intercepts_and_slopes():
    rng = np.random.default_rng(0)
    group, x = np.repeat(np.arange(150), 4), rng.normal(2, 1, 600)
    y = rng.normal(size=600) + x
    with pm.Model():
        slope = pm.Normal("slope", pm.Normal("level"), 1, shape=150)
        pm.Normal("y", pm.Normal("intercept", shape=150)[group] + slope[group] * x, 1, observed=y)
        idata = drive()
    covariance = np.eye(600) + np.outer(x, x) + (group[:, None] == group) * (1 + np.outer(x, x))
    assert_evidence(idata, stats.multivariate_normal(cov=covariance).logpdf(y))
    assert values(idata, "rdim_n_trials").mean() < 4


@pytest.mark.slow
@pytest.mark.parametrize("centred", [True, False])
def test_a_random_walk_seen_through_unknown_noise(centred):
    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(0, 0.3, 50).cumsum(), 0.6)
    with pm.Model():
        tau = pm.HalfNormal("tau")
        level = (
            pm.GaussianRandomWalk("level", sigma=tau, init_dist=pm.Normal.dist(0, tau), shape=50)
            if centred
            else tau * pm.Normal("steps", shape=50).cumsum()
        )
        pm.Normal("y", level, pm.HalfNormal("sigma"), observed=y)
        idata = drive()
    spectrum, axes = np.linalg.eigh(np.minimum.outer(*[np.arange(1, 51)] * 2))
    grid, step = np.linspace(0.002, 1.998, 500, retstep=True)
    scales = np.sqrt(grid[:, None, None] ** 2 * spectrum + grid[:, None] ** 2)
    prior = stats.halfnorm.logpdf(grid)
    log_joint = stats.norm.logpdf(y @ axes, 0, scales).sum(axis=2) + prior + prior[:, None]
    for name, other in (("tau", 1), ("sigma", 0)):
        below = special.softmax(log_joint).sum(axis=other).cumsum()
        for index in below.searchsorted([0.02, 0.5, 0.98]):
            assert_mean(values(idata, name) < grid[index] + step / 2, below[index])
    assert_evidence(idata, special.logsumexp(log_joint) + 2 * np.log(step))
    assert smallest_ess(idata, ["tau", "sigma"]) > 2000


@pytest.mark.slow
def test_the_neck_of_a_volatility_model():
    rng = np.random.default_rng(0)
    y = rng.normal(size=40)
    with pm.Model():
        tau, first = pm.Exponential("tau", 5), pm.Normal.dist()
        path = pm.GaussianRandomWalk("path", sigma=tau, init_dist=first, shape=40)
        pm.Normal("y", 0, pm.math.exp(path / 2), observed=y)
        idata = drive()
    # So little data leaves the prior a good importance sampler.
    tau, steps = rng.exponential(0.2, 400_000), rng.normal(size=(400_000, 40))
    steps[:, 1:] *= tau[:, None]
    paths = steps.cumsum(axis=1)
    weights = special.softmax(-(paths + y**2 * np.exp(-paths)).sum(axis=1) / 2)
    for cut in (0.002, 0.01, 0.1):
        assert_mean(values(idata, "tau") < cut, weights @ (tau < cut))


@pytest.mark.slow
def test_a_hierarchy_that_nearly_fits_is_built_on():
    rng = np.random.default_rng(1)
    group, day = np.repeat(np.arange(18), 10), np.tile(np.arange(10.0), 18)
    true = rng.normal([250, 10], [25, 6], (18, 2))[group]
    y = rng.normal(true[:, 0] + true[:, 1] * day, 25)
    with pm.Model() as model:
        chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.HalfNormal.dist(30))
        line = pm.Normal("mean", [250, 0], [100, 30]) + pm.Normal("z", shape=(18, 2)) @ chol.T
        pm.Normal("y", line[group, 0] + line[group, 1] * day, pm.HalfNormal("s", 50), observed=y)
        idata = drive()
    assert smallest_ess(idata, [rv.name for rv in model.free_RVs]) > 2000
    assert diagnose(idata).ok


@pytest.mark.slow
def test_groups_with_two_modes_are_not_taken_for_one():
    with pm.Model():
        pm.Normal("y", pm.Normal("theta", 0.1, 2, shape=400) ** 2, 0.3, observed=np.full(400, 4.0))
        assert fit_envelope().report.doubted == ("theta",)
