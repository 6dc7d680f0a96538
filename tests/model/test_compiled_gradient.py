"""A gradient is compiled only where that repays its cost, and gives the same values."""

import numpy as np
import pymc as pm
import pytensor
import pytest

from pymc_rdim import black_box
from tests.support import posterior_of

MANY = 1e8


def walk():
    with pm.Model() as model:
        start, scale = pm.Normal.dist(), pm.HalfNormal("scale")
        x = pm.GaussianRandomWalk("x", sigma=scale, init_dist=start, shape=30)
        pm.Normal("y", x, observed=np.sin(np.arange(30)))
    return model


def test_many_gradients_are_compiled_and_few_are_not():
    posterior = posterior_of(walk())
    assert posterior.expecting(1000) is posterior
    compiled = posterior.expecting(MANY)
    assert compiled is not posterior
    x = np.random.default_rng(0).normal(size=(5, posterior.size))
    x[0, 0] = np.nan
    known = posterior.value_and_gradient(x)
    np.testing.assert_allclose(compiled.value_and_gradient(x)[1][1:], known[1][1:], rtol=1e-10)
    np.testing.assert_allclose(compiled.value_and_gradient(x)[0], known[0], rtol=1e-10)


def long_logistic():
    with pm.Model() as model:
        x = np.linspace(-1, 1, 20_000)
        pm.Bernoulli("y", logit_p=pm.Normal("slope") * x, observed=x > 0.3)
    return model


def with_integer():
    with walk() as model:
        pm.Poisson("count", 3)
    return model


def with_own_code():
    with walk() as model:
        pm.Potential("own", black_box(np.cos, model["scale"]))
    return model


@pytest.mark.parametrize("build", [long_logistic, with_integer, with_own_code])
def test_some_are_never_compiled(build):
    posterior = posterior_of(build())
    assert posterior.expecting(MANY) is posterior


@pytest.mark.parametrize("fault", [lambda *_, **__: 1 / 0, lambda *_, **__: lambda x: np.r_[0, x]])
def test_a_function_that_fails_or_differs_is_not_used(fault, monkeypatch):
    posterior = posterior_of(walk())
    assert posterior.has_gradient
    monkeypatch.setattr(pytensor, "function", fault)
    assert posterior.expecting(MANY) is posterior
