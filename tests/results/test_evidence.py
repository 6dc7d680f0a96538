import arviz as az
import numpy as np
import pymc as pm
import pytest
from pymc.distributions import transforms
from scipy import stats

from pymc_rdim import RejectionIndependenceMH, compare, fit_envelope, log_marginal_likelihood
from pymc_rdim.results.statistics import pareto_k
from tests.support import (
    ALPHA,
    assert_evidence,
    assert_mean,
    drive,
    normal_model,
    run,
    scale_model,
    values,
)


def test_the_error_bar_is_calibrated():
    model, known = normal_model()
    envelope = fit_envelope(model=model)
    results = [
        log_marginal_likelihood(drive(model, 150, envelope=envelope, random_seed=s))
        for s in range(60)
    ]
    squares = sum(((result.estimate - known) / result.mcse) ** 2 for result in results)
    assert ALPHA < stats.chi2(60).cdf(squares) < 1 - ALPHA
    # An error bar half as long would be seen.
    assert stats.chi2(60).cdf(4 * squares) > 1 - ALPHA


def test_cores_files_and_slices(tmp_path):
    model, known = normal_model()
    with model:
        step = RejectionIndependenceMH()
        idata, parallel = run(step, 1000), run(step, 1000, cores=2)
    idata.to_netcdf(tmp_path / "run.nc")
    evidence = log_marginal_likelihood(idata)
    assert (
        evidence
        == log_marginal_likelihood(parallel)
        == log_marginal_likelihood(az.from_netcdf(tmp_path / "run.nc"))
    )
    for part in (idata, idata.isel(draw=slice(0, None, 4)), idata.sel(chain=0)):
        assert_evidence(part, known)
    assert not log_marginal_likelihood(idata.isel(draw=slice(10))).reliable
    with pytest.raises(ValueError, match="no draws"):
        log_marginal_likelihood(idata.isel(draw=slice(0)))


RING = np.roll(np.eye(5), 1, 0) + np.roll(np.eye(5), -1, 0)


def normal(mean, size):
    return pm.Normal.dist(mean, size=size)


def kernel(x, mean):
    return -0.5 * (x - mean) ** 2


PRIORS = {
    "ordered": lambda: pm.Normal("x", shape=4, transform=transforms.ordered, initval=np.arange(4)),
    "ordered, positive": lambda: pm.Gamma(
        "x", 2, 1, shape=3, transform=transforms.ordered, initval=[1, 2, 3]
    ),
    "ordered, unlike": lambda: pm.Normal("x", [1, 0], transform=transforms.ordered, initval=[0, 1]),
    "ordered, hierarchical": lambda: pm.Normal(
        "x", pm.Normal("m"), shape=3, transform=transforms.ordered, initval=[1, 2, 3]
    ),
    "log on a normal": lambda: pm.Normal(
        "x", pm.Normal("m", 0.5), transform=transforms.log, initval=1
    ),
    "interval": lambda: pm.Uniform(
        "x", 0, 4, default_transform=transforms.Interval(0, 1), initval=0.5
    ),
    "lkj": lambda: pm.LKJCorr("x", n=3, eta=2),
    "lkj cholesky": lambda: pm.LKJCholeskyCov("x", n=3, eta=2, sd_dist=pm.LogNormal.dist()),
    "lkj cholesky, uniform": lambda: pm.LKJCholeskyCov(
        "x", n=4, eta=1, sd_dist=pm.Gamma.dist(9, 3)
    ),
    "lkj cholesky, cut scales": lambda: pm.LKJCholeskyCov(
        "x", n=2, eta=3, sd_dist=pm.Normal.dist(1)
    ),
    "handwritten": lambda: pm.CustomDist("x", logp=lambda x: 3 - x**2),
    "handwritten, with a dist": lambda: pm.CustomDist("x", 0.0, dist=normal, logp=kernel),
    "handwritten, with a parent": lambda: pm.CustomDist("x", pm.Normal("m"), logp=kernel),
    "second log": lambda: pm.HalfNormal("x", 2, transform=transforms.log, initval=2),
    "icar": lambda: pm.ICAR("x", RING, 0.5, 0.1),
    "truncated": lambda: pm.Truncated("x", pm.Normal.dist(), lower=1),
}


@pytest.mark.parametrize("name", PRIORS)
def test_with_no_data_the_evidence_is_one(name):
    with pm.Model():
        PRIORS[name]()
        assert_evidence(drive(), 0)


def test_a_potential_counts_as_likelihood():
    with pm.Model():
        pm.Potential("tilt", 2 * pm.Normal("x"))
        assert_evidence(drive(), 2)


WEIGHTS = np.array([2, 1])
LIKELIHOODS = {
    "as written": ({"logp": kernel}, -np.log(3) / 2),
    "derived": ({"dist": normal}, -np.log(3) / 2 - np.log(2 * np.pi)),
    "weighted": (
        {"dist": normal, "logp": lambda y, m: WEIGHTS * pm.logp(pm.Normal.dist(m), y)},
        -np.log(4) / 2 - 1.5 * np.log(2 * np.pi),
    ),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_an_observed_custom_dist_is_the_users_likelihood(name):
    options, known = LIKELIHOODS[name]
    with pm.Model():
        pm.CustomDist("y", pm.Normal("m"), observed=np.zeros(2), **options)
        assert_evidence(drive(), known)


def test_an_observed_car_has_the_evidence_of_its_normal():
    y = np.random.default_rng(0).normal(size=(2, 5))
    taus = np.linspace(1e-3, 12, 400)
    covariance = np.linalg.inv(2 * np.eye(5) - RING / 2)
    joint = [stats.multivariate_normal(cov=covariance / tau).pdf(y).prod() for tau in taus]
    with pm.Model():
        pm.CAR("y", np.zeros(5), RING, 0.5, pm.Gamma("tau", 2, 2), observed=y)
        assert_evidence(
            drive(), np.log(np.trapezoid(joint * stats.gamma(2, 0, 0.5).pdf(taus), taus))
        )


DOUBTFUL = {
    "scale without its constant": (
        lambda s: pm.CustomDist("x", s, logp=lambda x, s: -0.5 * (x / s) ** 2),
        "'x' lacks a normalising constant that depends",
    ),
    "icar": (lambda s: pm.ICAR("x", RING, s, 0.1), "'x' lacks a normalising constant that depends"),
    "logp against dist": (
        lambda s: pm.CustomDist("x", s, dist=normal, logp=kernel, observed=np.zeros(2)),
        "'x' is not known to be normalised",
    ),
    "scaled": (
        lambda s: pm.Normal("x", s, observed=np.ones(2), total_size=9),
        "'x' is not known to be normalised",
    ),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_constant_that_cannot_be_divided_out_is_named(name, tmp_path):
    build, reason = DOUBTFUL[name]
    with pm.Model():
        build(pm.LogNormal("s", 0, 0.1))
        idata = run(RejectionIndependenceMH(), 100, tune=0)
    idata.to_netcdf(tmp_path / "run.nc")
    (found,) = log_marginal_likelihood(az.from_netcdf(tmp_path / "run.nc")).reasons
    assert reason in found


def test_a_saved_run_that_names_no_variable_stays_unreliable():
    idata = drive(normal_model()[0], 100)
    idata.sample_stats["rdim_log_prior_mass"].values[:] = np.nan
    (reason,) = log_marginal_likelihood(idata).reasons
    assert "the prior is not known to be normalised" in reason


NARROW = {
    "uint8": (lambda: pm.Poisson("x", 2, dtype="uint8"), 2),
    "bool": (lambda: pm.Bernoulli("x", 0.3, dtype="bool"), 0.3),
    "cut": (lambda: pm.DiscreteUniform("x", 120, 135, dtype="int8"), 123.5),
}


@pytest.mark.parametrize("name", NARROW)
def test_values_outside_a_dtype_have_no_density(name):
    build, mean = NARROW[name]
    with pm.Model():
        build()
        idata = drive()
    assert_mean(values(idata, "x"), mean)
    assert_evidence(idata, 0)


def test_an_improper_prior_is_named():
    with pm.Model():
        pm.Normal("y", pm.Flat("level") + pm.Normal("x"), observed=1.0)
        idata = run(RejectionIndependenceMH(), 20)
    with pytest.raises(ValueError, match="prior of 'level' is improper"):
        log_marginal_likelihood(idata)


def test_another_samplers_run_is_refused():
    with normal_model()[0], pytest.raises(ValueError, match="RejectionIndependenceMH"):
        log_marginal_likelihood(run(pm.Metropolis(), 10, tune=0))


def run_with_prior(mean, observed=1.0, **options):
    with pm.Model():
        pm.Normal("y", pm.Normal("x", mean), observed=observed)
        return drive(**options)


def test_compare_gives_bayes_factors_and_probabilities():
    runs = {"far": run_with_prior(3), "near": run_with_prior(1)}
    table = compare(runs)
    assert list(table.index) == ["near", "far"]
    assert abs(table.log_bayes_factor["far"] + 1) < 4.5 * table.log_bayes_factor_mcse["far"] < 0.05
    assert (
        abs(table.probability["far"] - 1 / (1 + np.e)) < 4.5 * table.probability_mcse["far"] < 0.01
    )
    assert compare(runs, {"far": 9, "near": 1}).probability["far"] == pytest.approx(
        9 / (9 + np.e), abs=0.01
    )
    with pytest.raises(ValueError, match="prior_odds"):
        compare(runs, [1, 0])


def test_compare_refuses_other_data_and_does_not_rank_the_unreliable():
    good = run_with_prior(3)
    with pytest.raises(ValueError, match="different data"):
        compare({"a": good, "b": run_with_prior(3, observed=1.5)})
    with pytest.raises(ValueError, match="different data"):
        compare({"a": good, "b": drive(scale_model(), 100)})
    with pytest.warns(UserWarning, match="'thin' is not ranked"):
        table = compare({"thin": run_with_prior(1, envelope=stats.norm(1, 0.1)), "good": good})
    assert list(table.reliable.items()) == [("good", True), ("thin", False)]
    assert table.probability.isna().all() and np.isnan(table.log_bayes_factor["thin"])


def test_pareto_k_reads_the_upper_tail():
    log_weights = 0.7 * np.random.default_rng(0).standard_exponential(100_000)
    # The fit uses about 950 points, so its standard error is 1.7 / √950.
    assert pareto_k(log_weights) == pytest.approx(0.7, abs=4.5 * 0.055)
    assert not pareto_k(np.zeros(1000)) > 0
