"""One seed of each case in the gauntlet, and what the fit refuses."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

from benchmarks.hard_cases import CASES
from benchmarks.judging import faults
from pymc_rdim import (
    ImproperPosteriorError,
    ModelError,
    RejectionIndependenceMH,
    diagnose,
    fit_envelope,
)
from tests.support import assert_evidence, assert_mean, drive, run, simulator_model, values

USES_PYMC = ("ordered", "simplex", "lkj", "zero_sum", "circular", "label_switching", "scales")


@pytest.mark.parametrize(
    "name", [n if n in USES_PYMC else pytest.param(n, marks=pytest.mark.slow) for n in CASES]
)
def test_right_and_unflagged(name):
    case = CASES[name](np.random.default_rng(0))
    idata = drive(case.model)
    assert not faults(case, idata)
    assert diagnose(idata).ok
    assert_evidence(idata, case.log_evidence, case.evidence_error)


def test_the_judge_sees_a_missed_neck_and_diagnose_says_so():
    case = CASES["centred_schools"](np.random.default_rng(0))
    light = {"mu": stats.norm(4, 4), "tau_log__": stats.norm(1.8, 0.4), "theta": stats.norm(5, 7)}
    idata = drive(case.model, envelope=light)
    assert any("tau" in fault for fault in faults(case, idata))
    assert not diagnose(idata).ok


def test_flat_priors_and_a_start_eleven_orders_down():
    rng = np.random.default_rng(0)
    year = np.arange(1950.0, 2020)
    design, y = np.column_stack([np.ones(70), year]), 1e5 + 3 * year + rng.normal(0, 20, 70)
    with pm.Model() as model:
        pm.Normal("y", design @ pm.Flat("beta", shape=2), pm.HalfFlat("sigma"), observed=y)
    assert model.point_logps()["y"] < -1e11
    beta, (squares,), *_ = np.linalg.lstsq(design, y)
    idata = drive(model)
    assert_mean(values(idata, "beta")[..., 1], beta[1])
    assert_mean(values(idata, "sigma") ** 2, squares / (70 - 5))


def needle(initval=None):
    """Half the mass is in a mode that no search would find."""
    with pm.Model() as model:
        parts = [
            pm.MvNormal.dist(np.zeros(4), np.eye(4)),
            pm.MvNormal.dist(np.full(4, 3.0), 1e-8 * np.eye(4)),
        ]
        x = pm.Flat("x", shape=4, initval=initval)
        pm.Potential("density", pm.logp(pm.Mixture.dist([0.5, 0.5], parts), x))
    return model


@pytest.mark.parametrize("form", ["mixture", "handwritten", "flat"])
def test_modes_are_found_however_the_density_is_written(form):
    means, weights = np.array([[40.0, 0, 0], [-20, 30, 0], [0, -25, 35]]), [0.8, 0.15, 0.05]
    with pm.Model():
        parts = [pm.MvNormal.dist(mean, np.eye(3)) for mean in means]
        mixture = pm.Mixture.dist(weights, parts)
        if form == "mixture":
            pm.Mixture("x", weights, parts)
        elif form == "handwritten":
            pm.CustomDist(
                "x", means[0], logp=lambda x, _: pm.logp(mixture, x), signature="(n)->(n)"
            )
        else:
            pm.Potential("density", pm.logp(mixture, pm.Flat("x", shape=3)))
        assert_mean(values(drive(), "x")[..., 2] > 20, 0.05)


def test_initvals_are_hints():
    hint = np.full(4, 3.0001)
    with needle(np.zeros(4)):
        runs = [run(RejectionIndependenceMH(), initvals={"x": hint}), drive(initvals=[{"x": hint}])]
        one_chain_knows = run(RejectionIndependenceMH(), initvals=[{"x": hint}, {"x": np.zeros(4)}])
    for idata in (*runs, one_chain_knows, drive(needle(hint))):
        assert_mean(values(idata, "x").sum(axis=-1) > 11, 0.5)
    assert_mean(values(one_chain_knows, "x")[1:].sum(axis=-1) > 11, 0.5)


IMPROPER = {
    "a": lambda: (pm.Flat("a"), pm.Normal("b")),
    "a', 'b": lambda: pm.Normal("y", pm.Flat("a") + pm.Flat("b"), observed=[1.0, 2.0]),
    "s": lambda: pm.Normal("y", 0, pm.HalfFlat("s"), observed=1.0),
    "slope": lambda: pm.Bernoulli(
        "y", logit_p=pm.Flat("slope") * np.array([-1, 1]), observed=[0, 1]
    ),
    "t": lambda: pm.Potential("p", -0.4 * pt.log1p(pm.Flat("t") ** 2)),
}


@pytest.mark.parametrize("culprit", IMPROPER)
def test_an_improper_posterior_is_refused(culprit):
    with pm.Model(), pytest.raises(ImproperPosteriorError, match=f"'{culprit}"):
        IMPROPER[culprit]()
        fit_envelope()


def test_a_heavy_tail_under_a_flat_prior_is_proper():
    with pm.Model():
        pm.Cauchy("y", pm.Flat("x"), 1, observed=2.0)
        assert_mean(values(drive(), "x") > 3, 0.25)


def test_no_finite_density_is_refused():
    with pm.Model(), pytest.raises(ModelError, match="-inf or NaN at the initial point"):
        pm.Uniform("y", 0, pm.Uniform("top", 0, 1), observed=2.0)
        fit_envelope()


def test_a_start_with_zero_density_is_ordinary():
    with pm.Model():
        pm.Potential("wall", pt.switch(pm.Normal("x") > 3, 0, -np.inf))
        assert_mean(values(drive(), "x"), stats.truncnorm(3, np.inf).mean())


def test_nan_trials_are_counted():
    idata = drive(simulator_model(lambda x: np.nan if x[0] > 4 else 0.0), 300)
    assert values(idata, "x")[..., 0].max() < 4
    assert values(idata, "rdim_n_nan").sum() > 0


def test_a_noisy_likelihood_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(ModelError, match="noisy"):
        fit_envelope(model=simulator_model(lambda x: -x @ x + rng.normal(0, 0.1)))


def test_a_model_past_the_limit_is_refused():
    with pm.Model(), pytest.raises(ModelError, match=r"100,000 of them in 'x'.*use NUTS"):
        pm.Normal("x", pm.Normal("mean"), shape=100_000)
        RejectionIndependenceMH()


@pytest.mark.slow
def test_a_posterior_that_local_moves_cannot_cross_is_refused():
    with pm.Model(), pytest.raises(ModelError, match="sample_smc"):
        x = pm.Normal("x", 0, 2, shape=70)
        pm.Potential("chain", -20 * ((x[1:] - pt.sin(3 * x[:-1])) ** 2).sum())
        RejectionIndependenceMH()
