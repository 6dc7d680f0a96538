"""The evidence of a chain that local moves carry, from paths annealed in both directions."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_rdim
from pymc_rdim import diagnose, log_marginal_likelihood
from pymc_rdim.fit import bridge, fit
from pymc_rdim.runs import carried_runs
from tests.support import ALPHA, SIGMAS, assert_mean, drive, run, values


def weights(spread, rng, count=200):
    """Normal log weights that obey Crooks's identity for a log evidence of five."""
    return 5 + spread * rng.normal(size=(2, count)) + np.array([[-0.5], [0.5]]) * spread**2


@pytest.mark.parametrize("spread", [0.3, 1.5, 3.0])
def test_the_stated_error_is_the_true_one(spread):
    rng, runs = np.random.default_rng(0), 300
    found = [bridge.bennett(*weights(spread, rng)) for _ in range(runs)]
    errors = np.array([(estimate - 5) / mcse for estimate, mcse, _ in found])
    low, high = stats.chi2.ppf([ALPHA / 2, 1 - ALPHA / 2], runs)
    assert low < (errors**2).sum() < high


def test_paths_that_start_where_the_density_is_zero_count_as_lost():
    forward, backward = weights(1.0, np.random.default_rng(0), 2000)
    forward[::2] = -np.inf
    estimate, mcse, _ = bridge.bennett(forward, backward)
    assert abs(estimate - (5 - np.log(2))) < SIGMAS * mcse < np.log(2) / 2


def test_paths_that_never_meet_have_no_error_to_state():
    assert bridge.bennett(*weights(12.0, np.random.default_rng(0))).mcse == np.inf


@pytest.fixture
def no_envelope_fits(monkeypatch):
    monkeypatch.setattr(fit, "best_candidate", lambda *_: None)
    monkeypatch.setattr("pymc_rdim.fit.hybrid.choose_path", lambda *_: None)


def skewed(size=150):
    """Each rate has an exponential posterior, whose log no normal fits."""
    with pm.Model() as model:
        pm.Poisson("y", pm.Exponential("rate", 1, shape=size), observed=np.zeros(size))
    return model, -size * np.log(2)


def switch_times(trials=24):
    """Return a model whose likelihood is a staircase, the mean of its rate, and its evidence."""
    bins, rng = np.arange(40), np.random.default_rng(3)
    y = rng.poisson(np.where(bins < rng.uniform(10, 30, (trials, 1)), 1.0, 2.5))
    with pm.Model() as model:
        late, when = pm.Exponential("late", 0.5), pm.Uniform("when", 5, 35, shape=trials)
        pm.Poisson("y", pt.switch(bins < when[:, None], 1.0, late), observed=y)
    grid = np.linspace(1.8, 3.3, 151)
    rates = np.where(bins < np.arange(6, 36)[:, None], 1.0, grid[:, None, None, None])
    places = stats.poisson.logpmf(y[:, None], rates).sum(axis=-1) - np.log(30)
    log_mass = special.logsumexp(places, axis=-1).sum(axis=-1) + stats.expon.logpdf(grid, 0, 2)
    return model, special.softmax(log_mass) @ grid, special.logsumexp(log_mass) + np.log(0.01)


def assert_annealed(evidence, known):
    assert evidence.reliable and evidence.mcse < 0.3, evidence
    assert abs(evidence.estimate - known) < SIGMAS * evidence.mcse


@pytest.mark.slow
@pytest.mark.parametrize("through_pymc", [True, False])
def test_it_is_annealed_when_asked_for(no_envelope_fits, through_pymc, monkeypatch):
    model, known = skewed()
    with model:
        idata = run(pymc_rdim.RejectionIndependenceMH(), 1000) if through_pymc else drive()
    diagnosis = diagnose(idata)
    assert diagnosis.ok and "log_marginal_likelihood(idata" in str(diagnosis)
    assert_annealed(log_marginal_likelihood(idata), known)
    # As in another process.
    monkeypatch.setattr(carried_runs, "_recent", {})
    assert "model=model" in str(log_marginal_likelihood(idata))
    if through_pymc:
        assert_annealed(log_marginal_likelihood(idata, model=model, progressbar=False), known)


@pytest.mark.slow
def test_a_wrong_normal_constant_would_be_seen(no_envelope_fits, monkeypatch):
    model, known = skewed()
    right = bridge._Ladder.log_q
    monkeypatch.setattr(bridge._Ladder, "log_q", lambda *a: right(*a) + 2)
    with pytest.raises(AssertionError, match="estimate"):
        assert_annealed(log_marginal_likelihood(drive(model)), known)


@pytest.mark.slow
def test_many_switch_times_are_scanned_and_weighed():
    model, mean, known = switch_times()
    idata = drive(model)
    assert diagnose(idata).ok and "Metropolis moves" in diagnose(idata).method
    assert_mean(values(idata, "late"), mean)
    assert_annealed(log_marginal_likelihood(idata), known)
