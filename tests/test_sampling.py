import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pymc as pm
import pytest

from benchmarks.judging import smallest_ess
from pymc_rdim import BudgetError, RejectionIndependenceMH, fit_envelope
from pymc_rdim.results.statistics import group
from tests.support import (
    Recorder,
    assert_evidence,
    assert_mean,
    drive,
    normal_model,
    run,
    scale_model,
    simulator_model,
    values,
)


def test_the_result_is_laid_out_as_pm_samples():
    with pm.Model(coords={"city": ["a", "b"]}):
        x = pm.Normal("x", pm.Data("centre", [0.0, 1.0], dims="city"), dims="city")
        pm.Deterministic("lp", x * pm.HalfNormal("s"), dims="city")
        pm.Normal("y", x, observed=[1, 2], dims="city")
        ours, theirs = drive(draws=20, chains=2), run(RejectionIndependenceMH(), 20)
        predicted = pm.sample_posterior_predictive(ours, progressbar=False, random_seed=1)
        assert list(drive(draws=5, var_names=["s"]).posterior.data_vars) == ["s"]
    assert type(ours) is type(theirs)
    for name in ("posterior", "sample_stats", "observed_data", "constant_data"):
        layouts = [
            {k: (v.dims, v.shape, v.dtype) for k, v in group(i, name).variables.items()}
            for i in (ours, theirs)
        ]
        assert layouts[0] == layouts[1]
    np.testing.assert_allclose(
        ours.posterior["lp"], values(ours, "x") * values(ours, "s")[..., None]
    )
    assert predicted.posterior_predictive["y"].shape == (2, 20, 2)


def test_target_ess_is_reached_and_not_far_passed():
    assert 3000 <= smallest_ess(drive(scale_model(), target_ess=3000), ["mu", "sigma"]) < 3600


def test_max_evaluations_is_never_passed(caplog):
    likelihood = Recorder()
    model = simulator_model(likelihood, shape=())
    idata = drive(model, 5000, max_evaluations=3000)
    assert 2900 < len(likelihood.seen) <= 3000
    assert "max_evaluations ran out" in caplog.text
    assert_mean(values(idata, "x")[..., 0], 0.9)
    with pytest.raises(BudgetError, match="before the first draw"):
        drive(model, max_evaluations=50)


def test_ctrl_c_keeps_the_draws_so_far():
    idata = drive(simulator_model(Recorder(fail_at=4500, error=KeyboardInterrupt)), 5000)
    assert 100 < idata.posterior.sizes["draw"] < 5000


@pytest.mark.parametrize(
    "options",
    [
        {"draws": 0},
        {"chains": 1.5},
        {"target_ess": np.nan},
        {"max_evaluations": "many"},
        {"var_names": ["w"]},
        {"initvals": {"w": 1}},
    ],
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        drive(normal_model()[0], **options)


@pytest.mark.parametrize(
    ("initvals", "message"),
    [
        ({"mu": np.nan}, "'mu' a value that is NaN"),
        ({"sigma": -1.0}, "'sigma' a value .* support"),
        ({"k": -1}, "'k' a value .* support"),
        ({"y": 0.0}, "'y', which is observed"),
    ],
)
def test_impossible_initvals_are_named(initvals, message):
    with scale_model(), pytest.raises(ValueError, match=message):
        pm.Poisson("k", 2)
        drive(initvals=initvals)


def test_likely_slips_work_or_are_explained(tmp_path):
    with scale_model():
        envelope = fit_envelope()
        envelope.save(path := tmp_path / "envelope.npz")
        idata = drive(draws=5, envelope=str(path), var_names="sigma")
        assert list(idata.posterior.data_vars) == ["sigma"]
        assert values(idata, "rdim_log_c")[0, 0] == envelope.log_c
        assert RejectionIndependenceMH(envelope=path, rng=5).envelope.log_c == envelope.log_c
        with pytest.raises(TypeError, match="no tune=: the fit takes the place"):
            drive(tune=500)
        with pytest.raises(IsADirectoryError, match="Name a file"):
            drive(checkpoint=tmp_path)
    assert f"<td>{envelope.log_c:.2f}</td>" in envelope._repr_html_()


def test_a_long_fit_writes_lines_to_the_log(monkeypatch, caplog):
    monkeypatch.setattr("pymc_rdim.runs.progress.QUIET_SECONDS", 0)
    monkeypatch.setattr("pymc_rdim.runs.progress.LOG_SECONDS", 0.002)
    with scale_model(), caplog.at_level("INFO", "pymc.rdim"):
        fit_envelope(progressbar=False)
        assert not caplog.text
        fit_envelope()
    assert caplog.text.count("Fitting: ") > 1


@pytest.mark.parametrize("mode", ["JAX", "NUMBA"])
def test_another_back_end_evaluates_the_batches(mode):
    # In a process of its own, because JAX's threads make later forks unsafe.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert mode.lower() in pool.submit(sample_in_mode, mode).result().lower()


def sample_in_mode(mode):
    model, known = normal_model()
    step = RejectionIndependenceMH(model=model, compile_kwargs={"mode": mode})
    idata = run(step, model=model)
    assert_mean(values(idata, "x"), 0.8)
    assert_evidence(idata, known)
    np.testing.assert_allclose(
        values(run(step, model=model, cores=2, mp_ctx="fork"), "x"), values(idata, "x")
    )
    return type(step._target._stages[-1]._compiled.maker.linker).__name__
