"""Spellings that PyMC allows, and errors after sampling, cost no run its draws."""

from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytest

from pymc_rdim import (
    InvolutiveRandomWalk,
    RejectionIndependenceMH,
    diagnose,
    log_marginal_likelihood,
)
from pymc_rdim.model.target import Target
from pymc_rdim.results.statistics import group
from pymc_rdim.runs.hints import flat_draws
from tests.support import assert_mean, drive, normal_model, run, scale_model, values


def test_a_dimension_may_be_called_sample():
    with pm.Model(coords={"sample": list("abc")}) as model:
        pm.Normal("y", pm.Normal("mu", dims="sample"), 1, observed=[1.0, 2, 3])
    idata = drive(model, 200)
    diagnosis = diagnose(idata)
    assert diagnosis.ok and sorted(diagnosis.ess.index) == ["mu[a]", "mu[b]", "mu[c]"]
    groups = {name: group(idata, name) for name in ("posterior", "sample_stats")}
    stacked = {name: data.stack(pooled=("chain", "draw")) for name, data in groups.items()}
    assert diagnose(SimpleNamespace(**stacked)).ess.equals(diagnosis.ess)
    for posterior in (groups["posterior"], stacked["posterior"]):
        x = flat_draws(Target(model, model.value_vars), posterior, 800)
        np.testing.assert_array_equal(x, values(idata, "mu").reshape(-1, 3))


@pytest.mark.parametrize("make", [RejectionIndependenceMH, InvolutiveRandomWalk])
@pytest.mark.parametrize("cores", [1, 2])
def test_a_step_made_outside_a_model_takes_the_one_that_pm_sample_is_given(make, cores):
    step, model, other = make(), normal_model()[0], scale_model()
    assert_mean(values(run(step, tune=200, model=model, cores=cores), "x"), 0.8)
    with model:
        assert "sigma" in run(step, 10, tune=10, model=other, cores=cores).posterior


def broken(*args, **kwargs):
    raise ZeroDivisionError("by design")


def through_pymc(model):
    return run(RejectionIndependenceMH(model=model), tune=10, model=model)


@pytest.mark.parametrize("sample", [drive, through_pymc])
def test_an_error_in_a_constant_costs_only_the_evidence(sample, monkeypatch, caplog):
    monkeypatch.setattr("pymc_rdim.runs.run_statistics.prior_mass", broken)
    idata = sample(normal_model()[0])
    assert_mean(values(idata, "x"), 0.8)
    assert "by design" in caplog.text and not log_marginal_likelihood(idata).reliable


@pytest.mark.parametrize(
    ("sample", "module"), [(drive, "sampling"), (through_pymc, "steps.rejection")]
)
def test_an_error_in_the_diagnosis_is_logged(sample, module, monkeypatch, caplog):
    monkeypatch.setattr(f"pymc_rdim.{module}.rejection_problems", broken)
    assert_mean(values(sample(normal_model()[0]), "x"), 0.8)
    assert "could not be checked" in caplog.text and "by design" in caplog.text


def test_wrong_idata_kwargs_are_logged(caplog):
    assert_mean(values(drive(normal_model()[0], idata_kwargs={"colour": 1}), "x"), 0.8)
    assert "idata_kwargs is ignored" in caplog.text and "colour" in caplog.text
