"""``max_seconds``, on a clock that only the likelihood advances."""

import time

import numpy as np
import pymc as pm
import pytest

from pymc_rdim import BudgetError, RejectionIndependenceMH, diagnose, fit_envelope
from pymc_rdim.exact.chain import Chain
from pymc_rdim.runs import progress
from pymc_rdim.stages import foresee
from tests.support import Recorder, assert_mean, drive, posterior_of, run, simulator_model, values


@pytest.fixture
def likelihood(monkeypatch):
    """Each call takes one second."""
    recorder = Recorder()
    monkeypatch.setattr(time, "monotonic", lambda: float(len(recorder.seen)))
    return recorder


@pytest.mark.parametrize("entry", [fit_envelope, RejectionIndependenceMH, drive])
def test_too_little_time_is_an_error_that_comes_in_time(entry, likelihood):
    with simulator_model(likelihood, shape=()), pytest.raises(BudgetError, match="max_seconds=50"):
        entry(max_seconds=50)
    assert len(likelihood.seen) <= 52


def test_the_driver_returns_its_draws_so_far_and_a_checkpoint_goes_on(likelihood, tmp_path, caplog):
    model, path = simulator_model(likelihood, shape=()), tmp_path / "run.db"
    short = values(drive(model, 2000, max_seconds=6000, checkpoint=path), "x")
    assert 5000 < len(likelihood.seen) <= 6000 and 300 < short.shape[1] < 2000
    assert "max_seconds ran out" in caplog.text
    whole = values(drive(model, 2000, checkpoint=path), "x")
    np.testing.assert_array_equal(whole[:, : short.shape[1]], short)
    assert_mean(whole[..., 0], 0.9)


def test_ample_time_changes_no_draw(likelihood):
    with simulator_model(likelihood, shape=()):
        runs = [run(RejectionIndependenceMH(max_seconds=s), 50) for s in (None, 1e6)]
    np.testing.assert_array_equal(*(values(idata, "x") for idata in runs))


def test_a_hurried_fit_settles_for_the_first_sound_envelope(monkeypatch):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", pm.Normal("mean"), shape=8), observed=np.full(8, 1.25))
    monkeypatch.setattr("pymc_rdim.learning.candidate.Candidate.is_good", False)
    usual = fit_envelope(model=model).report.evaluations
    monkeypatch.setattr("pymc_rdim.deadline.HURRIED_SHARE", 0)
    envelope = fit_envelope(model=model, max_seconds=1e6)
    assert envelope.report.evaluations < usual
    assert_mean(values(drive(model, envelope=envelope), "mean"), 1)


def test_a_hybrid_chain_that_is_cut_short_keeps_each_walkers_draws_together(monkeypatch):
    with pm.Model() as model:
        pm.Normal("x", shape=20)
    monkeypatch.setattr("pymc_rdim.fit.fit.best_candidate", lambda *_: None)
    cycles, cycle = [], Chain.cycle
    monkeypatch.setattr(Chain, "cycle", lambda *a: cycles.append(0) or cycle(*a))
    monkeypatch.setattr(time, "monotonic", lambda: float(len(cycles)))
    idata = drive(model, max_seconds=70)
    walkers = values(idata, "rdim_walker")
    assert 100 < walkers.shape[1] < 1000 and (np.diff(walkers) >= 0).all()
    assert_mean(values(idata, "x")[..., 0] ** 2, 1)
    assert "Hamiltonian moves" in diagnose(idata).method


@pytest.mark.parametrize("value", [0, -1, np.nan, "60"])
def test_a_bad_limit_is_refused(value):
    with pytest.raises(ValueError, match="max_seconds must be"):
        RejectionIndependenceMH(max_seconds=value)


@pytest.mark.parametrize(("seconds", "said"), [(0.045, "about 3 minutes"), (1e-4, None)])
def test_a_long_wait_for_the_draws_is_foretold(seconds, said, capsys):
    target = posterior_of(simulator_model(Recorder(), shape=())).evaluate._target
    with progress.progress(target, "Checking", shown=True):
        foresee(seconds)
    shown = capsys.readouterr().err
    assert said in shown if said else not shown
