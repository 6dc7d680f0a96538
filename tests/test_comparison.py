"""The evidence for draws that another sampler made."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

from pymc_rdim import RejectionIndependenceMH, compare, log_marginal_likelihood
from pymc_rdim.model.target import Target
from pymc_rdim.runs.hints import MOST_STARTS, hints_from
from tests.results.draws import as_run
from tests.support import SIGMAS, assert_mean, drive, normal_model, run, scale_model, values


def assert_right(idata, model, known):
    evidence = log_marginal_likelihood(idata, model=model, progressbar=False)
    assert evidence.reliable and evidence.mcse < 0.03
    assert abs(evidence.estimate - known) < SIGMAS * evidence.mcse


def two_modes(centre, width):
    """Return a model with half of its mass in a standard normal, and a log evidence of log 2."""
    with pm.Model() as model:
        x = pm.Normal("x", shape=4)
        ratio = pm.logp(pm.Normal.dist(centre, width), x) - pm.logp(pm.Normal.dist(), x)
        pm.Potential("second", pt.logaddexp(0, ratio.sum()))
    return model


def needle_draws():
    z = np.random.default_rng(0).normal(size=(2, 200, 4))
    return as_run(x=np.stack([z[0], 3 + 1e-4 * z[1]]))


def test_a_run_of_another_sampler_gives_the_evidence_and_is_compared():
    model, known = normal_model()
    idata = run(pm.Metropolis(model=model), 200, tune=100, model=model)
    assert_right(idata, model, known)
    with pytest.raises(ValueError, match=r"\(idata, model\)"):
        compare({"theirs": idata})
    with pm.Model() as wide:
        pm.Normal("y", pm.Normal("x", 0, 5), 0.5, observed=1.0)
    row = compare({"theirs": (idata, model), "wide": drive(wide)}).loc["wide"]
    factor = stats.norm.logpdf(1, 0, 25.25**0.5) - known
    assert abs(row.log_bayes_factor - factor) < SIGMAS * row.log_bayes_factor_mcse


def test_four_hundred_coefficients():
    rng = np.random.default_rng(0)
    design, y = rng.normal(size=(500, 400)) / 10, rng.normal(0, 2, 500)
    with pm.Model() as model:
        pm.Normal("y", design @ pm.Normal("beta", shape=400), 1, observed=y)
    cov = np.linalg.inv(design.T @ design + np.eye(400))
    exact = rng.multivariate_normal(cov @ design.T @ y, cov, (2, 200))
    known = stats.multivariate_normal(cov=design @ design.T + np.eye(500)).logpdf(y)
    assert_right(as_run(beta=exact), model, known)


@pytest.mark.parametrize(
    ("name", "centre", "size"), [("x", 0, 4), ("x", 50, 4), ("x", 0, 3), ("other", 0, 4)]
)
def test_draws_that_missed_a_mode_or_are_of_another_model_do_no_harm(name, centre, size):
    draws = np.random.default_rng(0).normal(centre, 1, (2, 200, size))
    assert_right(as_run(**{name: draws}), two_modes(4, 0.7), np.log(2))


def test_draws_lead_any_fit_to_a_mode_that_the_search_cannot_find():
    with two_modes(3, 1e-4) as model:
        assert values(drive(), "x").sum(axis=-1).max() < 11
        idata = run(RejectionIndependenceMH(initvals=needle_draws()))
    assert_mean(values(idata, "x").sum(axis=-1) > 11, 0.5)
    assert_right(needle_draws(), model, np.log(2))


def test_draws_in_a_mode_that_the_fit_lost_make_the_evidence_unreliable(monkeypatch):
    monkeypatch.setattr("pymc_rdim.sampling.hints_from", lambda *args: ([], None))
    evidence = log_marginal_likelihood(needle_draws(), model=two_modes(3, 1e-4))
    assert "50% of the given draws" in evidence.reasons[0]
    assert "unreliable" in evidence._repr_html_()


def test_draws_are_put_on_the_sampled_scale():
    with pm.Model() as model:
        pm.Uniform("below", 0, pm.HalfNormal("top"))
    top = np.random.default_rng(0).uniform(1, 2, (2, 100))
    hints, _ = hints_from(Target(model, model.value_vars), as_run(top=top, below=top / 4))
    assert len(hints) == MOST_STARTS
    np.testing.assert_allclose(np.array(hints)[:, 1], -np.log(3))
    assert np.isin(np.array(hints)[:, 0].round(9), np.log(top).round(9)).all()


def test_some_values_give_a_completed_and_a_partial_hint():
    model = scale_model()
    target = Target(model, model.value_vars)
    np.testing.assert_allclose(hints_from(target, {"sigma": np.e})[0], [[0, 1], [np.nan, 1]])
    assert len(hints_from(target, {"mu": 1, "sigma": 1})[0]) == 1


@pytest.fixture(scope="module")
def regression():
    """Return a model with data of every kind, and another sampler's run of it."""
    with pm.Model() as model:
        slope, x, y = pm.Normal("slope"), pm.Data("x", [1.0, 2, 3]), pm.Data("y", [1.1, 1.9, 3.2])
        pm.Normal("seen", slope * x, 1, observed=y, shape=y.shape)
        pm.Potential("pull", -pm.Data("strength", 0.0) * slope**2)
        pm.Deterministic("line", slope * pm.Data("grid", [0.0, 1]))
        return model, run(pm.Metropolis(), 100, tune=100)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"x": np.zeros(5), "y": np.zeros(5)}, "'seen', .*'x'"),
        ({"y": [1.9, 1.1, 3.2]}, "'seen'"),
        ({"x": [1.0, 2, 3.001]}, "'x'"),
        ({"strength": 1.0}, "'strength'"),
    ],
)
def test_a_model_whose_data_are_not_the_runs_is_refused(regression, change, named):
    model, idata = regression[0].copy(), regression[1]
    pm.set_data(change, model=model)
    with pytest.raises(ValueError, match=f"data for {named}.* are not those of the run"):
        log_marginal_likelihood(idata, model=model)
    with pytest.raises(ValueError, match=r"Model 'a'.*set them back"):
        compare({"a": (idata, model)})


def test_data_that_the_density_does_not_read_may_change(regression):
    model, idata = regression[0].copy(), regression[1]
    pm.set_data({"grid": np.arange(9.0)}, model=model)
    cov = np.outer([1, 2, 3], [1, 2, 3]) + np.eye(3)
    assert_right(idata, model, stats.multivariate_normal(cov=cov).logpdf([1.1, 1.9, 3.2]))


def test_other_observations_under_another_name_are_refused(regression):
    with pytest.raises(ValueError, match="data for 'y' are not"):
        log_marginal_likelihood(regression[1], model=normal_model()[0])
