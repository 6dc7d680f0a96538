import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_rdim import ModelError, RejectionIndependenceMH, fit_envelope
from tests.support import (
    assert_evidence,
    assert_mean,
    drive,
    normal_model,
    run,
    scale_model,
    values,
)

FORMS = {
    "pymc": lambda: pm.Gamma.dist(2, 1),
    "scipy": lambda: stats.gamma(2),
    "wider than the support": lambda: stats.norm(1, 2),
    "by name": lambda: {"x": pm.Exponential.dist(0.5)},
    "transformed, pymc": lambda: {"x_log__": pm.StudentT.dist(4, mu=0, sigma=1)},
    "transformed, scipy": lambda: {"x_log__": stats.t(4)},
    "joint": lambda: {"x_log__": stats.multivariate_t([0, 0], df=4)},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_posterior_and_the_evidence(form):
    with pm.Model():
        pm.Gamma("x", 3, 2, shape=2)
        idata = run(RejectionIndependenceMH(envelope=FORMS[form]()), 1500)
    assert_mean(values(idata, "x")[..., 1], 1.5)
    assert_evidence(idata, 0)


@pytest.mark.parametrize(
    "dist", [lambda: pm.Dirichlet.dist(np.ones(3)), lambda: stats.dirichlet(np.ones(3))]
)
def test_a_simplex_in_its_own_space(dist):
    with pm.Model():
        pm.Dirichlet("p", [2, 3, 5])
        idata = drive(envelope=dist())
    assert_mean(values(idata, "p")[..., 0], 0.2)
    assert_evidence(idata, 0)


def test_bounds_that_depend_on_another_variable():
    with pm.Model():
        pm.Uniform("b", 0, pm.Uniform("a", 1, 2))
        idata = drive(envelope={"a": stats.uniform(1, 1), "b": stats.uniform(0, 2)})
    assert_mean(values(idata, "b"), 0.75)
    assert_evidence(idata, 0)


def test_h_and_c_are_used_as_given():
    with normal_model()[0]:
        idata = run(RejectionIndependenceMH(envelope=stats.t(5, 1, 2), log_c=np.float32(-1)), 50)
    expected = values(idata, "lp") - stats.t(5, 1, 2).logpdf(values(idata, "x")) + 1
    np.testing.assert_allclose(values(idata, "rdim_log_weight"), expected)


def test_a_fitted_envelope_gets_a_new_constant_for_new_data():
    with pm.Model():
        pm.Normal("y", pm.Normal("x"), observed=pm.Data("data", [-1.0, 1.0]))
        envelope = fit_envelope()
        pm.set_data({"data": [-20.0, 20.6]})
        assert_mean(values(run(RejectionIndependenceMH(envelope=envelope)), "x"), 0.2)


REFUSALS = {
    "does not cover the support of 'x'": [
        lambda: stats.uniform(-30, 60),
        lambda: pm.HalfNormal.dist(3),
        lambda: pm.Uniform.dist(0, 1),
        lambda: stats.gamma(9, -3),
    ],
    r"has shape \(3,\), but 'x' has shape \(\)": [
        lambda: pm.Normal.dist(shape=3),
        lambda: stats.norm([0, 0, 0]),
    ],
    "must be continuous": [lambda: stats.poisson(2)],
    r"names \['w'\]": [lambda: {"w": stats.norm()}],
    "was fitted to the variables mu": [lambda: fit_envelope(model=scale_model())],
}


@pytest.mark.parametrize(
    ("message", "envelope"), [(m, e) for m, made in REFUSALS.items() for e in made]
)
def test_bad_envelopes_are_refused(message, envelope):
    with pytest.raises(ModelError, match=message):
        RejectionIndependenceMH(envelope=envelope(), model=normal_model()[0])


def test_incomplete_envelopes_are_refused():
    with scale_model():
        with pytest.raises(ModelError, match="0 entries for 'sigma'"):
            RejectionIndependenceMH(envelope={"mu": stats.norm()})
        with pytest.raises(ModelError, match="Pass a dict"):
            RejectionIndependenceMH(envelope=stats.norm())
        with pytest.raises(TypeError, match="frozen SciPy"):
            RejectionIndependenceMH(envelope={"mu": stats.norm, "sigma": stats.expon()})
    with pm.Model(), pytest.raises(ModelError, match="does not cover"):
        pm.Poisson("k", 2)
        RejectionIndependenceMH(envelope=stats.binom(12, 0.2))


@pytest.mark.parametrize("log_c", [np.nan, np.inf, "3", [1, 2]])
def test_a_bad_constant_is_refused(log_c):
    with pytest.raises(ValueError, match="log_c must be one finite number"):
        RejectionIndependenceMH(log_c=log_c, model=normal_model()[0])


@pytest.mark.parametrize("envelope", [None, stats.norm()])
def test_an_inner_loop_that_would_keep_nothing_is_refused(envelope):
    with pytest.raises(ModelError, match="keep almost nothing"):
        RejectionIndependenceMH(envelope=envelope, log_c=200, model=normal_model()[0])
