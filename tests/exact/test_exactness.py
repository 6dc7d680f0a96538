"""The frozen rejection kernels leave π unchanged, and broken ones are seen not to."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_rdim import RejectionIndependenceMH, fit_envelope
from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.kernels import rejection
from pymc_rdim.exact.moves import LocalMove
from tests.support import (
    ALPHA,
    SIGMAS,
    assert_mean,
    drive,
    error_in_sigmas,
    invariance_p_value,
    normal_model,
    run,
    values,
)


def no_outer_test(current, proposed, log_c):
    return np.zeros(np.broadcast(current, proposed).shape)[()]


def report_of_1991(current, proposed, log_c):
    """Its second case is upside down, π(x) / (c·h(x)), which always accepts."""
    current, proposed = current - log_c, proposed - log_c
    correct = np.minimum(0, np.maximum(0, proposed) - np.maximum(0, current))
    return np.where((current > 0) & (proposed <= 0), current, correct)[()]


@pytest.fixture(params=[None, no_outer_test, report_of_1991])
def is_correct(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(rejection, "log_acceptance", request.param)
    return request.param is None


def test_invariance_under_an_envelope_that_does_not_dominate(is_correct):
    with pm.Model():
        pm.Normal("x")
        step = RejectionIndependenceMH(envelope=stats.norm(-1, 1.3), log_c=0.0, rng=1)
    exact = {"x": np.random.default_rng(0).normal(size=5000)}
    assert (invariance_p_value(step, exact) > ALPHA) == is_correct


def test_invariance_of_a_block_given_the_others(is_correct):
    with pm.Model():
        a = pm.Normal("a", pm.Normal("b"), 1)
        step = RejectionIndependenceMH([a], envelope=stats.norm(-2, 2), log_c=0.0, rng=1)
    rng = np.random.default_rng(0)
    b = rng.normal(size=4000)
    assert (invariance_p_value(step, {"b": b, "a": rng.normal(b)}) > ALPHA) == is_correct


def test_invariance_on_integers(is_correct):
    with pm.Model():
        pm.Poisson("k", 6)
        step = RejectionIndependenceMH(envelope=stats.nbinom(2, 0.4), log_c=0.0, rng=1)
    exact = {"k": np.random.default_rng(0).poisson(6, 4000)}
    assert (invariance_p_value(step, exact) > ALPHA) == is_correct


def test_the_driver_is_exact(is_correct):
    with pm.Model():
        pm.Normal("x")
        idata = drive(draws=5000, envelope=stats.norm(-1, 1.3), log_c=0.0)
    assert (error_in_sigmas(values(idata, "x"), 0) < SIGMAS) == is_correct


def test_the_hybrid_kernel_is_exact(is_correct):
    with pm.Model():
        pm.Normal("x")
        given = RejectionIndependenceMH(envelope=stats.norm(-1, 1.3), log_c=0.0).envelope
        population = np.random.default_rng(0).normal(size=(64, 1))
        move = LocalMove(population, Ellipsoid.upright(np.zeros(1), np.ones(1)), stride=0.1)
        idata = drive(draws=3000, envelope=replace(given, move=move))
    assert 0.3 < values(idata, "rdim_walk_acceptance").mean() < 1
    assert (error_in_sigmas(values(idata, "x"), 0) < SIGMAS) == is_correct


def test_a_dominating_envelope_gives_independent_draws_at_c_over_z_trials():
    model, log_evidence = normal_model()
    with model:
        idata = run(
            RejectionIndependenceMH(envelope=stats.norm(0.8, 1), log_c=log_evidence + np.log(3)),
            4000,
        )
    x = values(idata, "x").ravel()
    assert values(idata, "rdim_dominated").all() and values(idata, "rdim_accepted").all()
    assert stats.kstest(x, stats.norm(0.8, 0.2**0.5).cdf).pvalue > ALPHA
    assert stats.pearsonr(x[1:], x[:-1]).pvalue > ALPHA
    assert_mean(values(idata, "rdim_n_trials"), 3)


def test_a_longer_run_begins_with_the_shorter_one():
    model, _ = normal_model()
    envelope = fit_envelope(model=model)
    short, long = (values(drive(model, draws, envelope=envelope), "x") for draws in (37, 3000))
    np.testing.assert_array_equal(short, long[:, :37])
