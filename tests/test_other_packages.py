"""Distributions and Ops from other packages, whose likelihoods are taken as written."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.distributions.distribution import Continuous
from pytensor.tensor.random.op import RandomVariable
from scipy import stats

import pymc_rdim
from tests.support import SIGMAS, assert_evidence, drive, values

Y = np.array([0.3, 2.1, 1.2])


class GaussRV(RandomVariable):
    name, signature, dtype = "gauss", "()->()", "floatX"

    @classmethod
    def rng_fn(cls, rng, mean, size):
        return rng.normal(mean, 1, size)


class Gauss(Continuous):
    """A normal distribution of unit scale, written as another package would."""

    rv_op = GaussRV()

    @classmethod
    def dist(cls, mean, **options):
        return super().dist([pt.as_tensor(mean)], **options)

    def support_point(rv, size, mean):
        return pt.zeros_like(rv) + mean

    def logp(value, mean):
        return pm.logp(pm.Normal.dist(mean), value)

    def logcdf(value, mean):
        return pm.logcdf(pm.Normal.dist(mean), value)


def log_evidence_of_mean(scale):
    return stats.multivariate_normal.logpdf(Y, cov=np.eye(len(Y)) + scale**2)


def test_compare_ranks_another_packages_likelihood_and_a_note_names_it(caplog):
    with caplog.at_level(logging.INFO, "pymc.rdim"):
        with pm.Model():
            pm.Normal("y", pm.Normal("mean", 0, 10), observed=Y)
            runs = {"wide": drive()}
        assert "another package" not in caplog.text
        with pm.Model():
            Gauss("y", pm.Normal("mean"), observed=Y)
            runs["narrow"] = drive()
    assert caplog.text.count("'y' is from another package") == 1
    best, other = pymc_rdim.compare(runs).itertuples()
    known = log_evidence_of_mean(10) - log_evidence_of_mean(1)
    assert best.Index == "narrow"
    assert abs(other.log_bayes_factor - known) < SIGMAS * other.log_bayes_factor_mcse


def test_it_may_be_a_part_of_one_of_pymcs_distributions():
    with pm.Model():
        pm.Censored("y", Gauss.dist(pm.Normal("mean")), upper=1.0, observed=1.0)
        assert_evidence(drive(), stats.norm.logsf(1, 0, 2**0.5))


def test_it_does_not_excuse_rescaled_data():
    with pm.Model():
        Gauss("y", pm.Normal("mean"), observed=Y, total_size=30)
        assert not pymc_rdim.log_marginal_likelihood(drive()).reliable


def test_as_a_prior_it_is_still_normalised():
    with pm.Model():
        positive = Gauss("x", 0.0, default_transform=pm.distributions.transforms.log, initval=1.0)
        pm.Normal("y", positive, observed=0.0)
        assert_evidence(drive(), stats.norm.logpdf(0, 0, 2**0.5))


@pytest.fixture
def marginalize():
    return pytest.importorskip("pymc_extras").marginalize


@pytest.mark.filterwarnings("ignore:There are multiple dependent variables")
def test_a_marginalised_model_keeps_its_evidence(marginalize):
    with pm.Model() as model:
        is_shifted = pm.Bernoulli("is_shifted", 0.4)
        pm.Normal("y", is_shifted * pm.Normal("mean", 0, 2), observed=Y)
        pm.Normal("sign", is_shifted, observed=0.2)
    shifted = np.log(0.4) + log_evidence_of_mean(2) + stats.norm.logpdf(0.2, 1)
    centred = np.log(0.6) + log_evidence_of_mean(0) + stats.norm.logpdf(0.2)
    assert_evidence(drive(marginalize(model, ["is_shifted"])), np.logaddexp(shifted, centred))


@pytest.mark.filterwarnings("ignore:There are multiple dependent variables")
def test_data_that_share_a_term_with_a_prior_are_not_divided_out(marginalize):
    with pm.Model() as model:
        state = pm.Bernoulli("state", 0.4)
        pm.Normal("y", pm.Normal("x", 2 * state) + state, observed=1.5)
    evidence = pymc_rdim.log_marginal_likelihood(drive(marginalize(model, ["state"])))
    known = np.log([0.6, 0.4] @ stats.norm.pdf(1.5, [0, 3], 2**0.5))
    assert abs(evidence.estimate - known) < SIGMAS * evidence.mcse
    assert "'x' is not known to be normalised" in evidence.reasons[0]


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
def test_a_jax_function_is_the_users_code(tmp_path):
    jax, calls = pytest.importorskip("jax"), []

    @pytensor.wrap_jax
    def doubled(x):
        jax.debug.callback(calls.append, x)
        return 2 * x

    with pm.Model():
        pm.Normal("y", doubled(pm.Normal("x")), observed=1.5)
        with ThreadPoolExecutor(2) as pool:
            first = drive(draws=200, checkpoint=tmp_path / "run.db", executor=pool)
        made = len(calls)
        again = drive(draws=200, checkpoint=tmp_path / "run.db")
    assert_evidence(first, stats.norm.logpdf(1.5, 0, 5**0.5))
    np.testing.assert_array_equal(values(again, "x"), values(first, "x"))
    assert values(first, "rdim_gradient_free").all()
    assert len(calls) - made < made / 10
