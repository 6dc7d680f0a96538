"""A fault in the back end is caught while sampling, said once, and changes no answer."""

import logging

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

import pymc_rdim
from pymc_rdim.backend import literal, program
from pymc_rdim.backend.arrays import operations
from pymc_rdim.errors import LikelihoodError
from pymc_rdim.model import target as target_module
from pymc_rdim.model.target import Target


def raising(x):
    raise RuntimeError("a fault of the back end")


# Each stands in for sinh, which the models below use only in `identity`.
FAULTS = {
    "shifted": lambda x: np.sinh(x) + 3,
    "zero beside the mass": lambda x: np.where(x > 1, np.nan, np.sinh(x)),
    "zero everywhere": lambda x: np.nan * x,
    "raising": raising,
}


@pytest.fixture
def said(caplog):
    """Return a function that counts the messages about a fallback."""
    caplog.set_level(logging.WARNING)
    return lambda: caplog.text.count("PyMC's own function is used")


def identity(x):
    return pt.log(pt.sinh(x) + pt.cosh(x))


def standard_model():
    """The posterior of x is normal with mean 1 and variance 1/2; w is a bystander."""
    with pm.Model() as model:
        pm.Normal("w")
        pm.Normal("y", identity(pm.Normal("x")), observed=2.0)
    return model


def assert_standard(idata):
    from arviz_stats.base import array_stats

    x = idata.posterior["x"].to_numpy()
    assert abs(x.mean() - 1) < 4 * np.sqrt(0.5 / array_stats.ess(x, method="mean"))
    assert array_stats.ess(x, method="mean") > 50


def run(step, cores=1):
    options = {"progressbar": False, "compute_convergence_checks": False}
    return pm.sample(800, tune=300, chains=2, cores=cores, step=step, random_seed=0, **options)


@pytest.mark.parametrize("fault", FAULTS)
def test_the_driver_falls_back_and_fits_again(fault, monkeypatch, said):
    monkeypatch.setitem(operations._SCALAR, "Sinh", FAULTS[fault])
    assert_standard(pymc_rdim.sample(300, model=standard_model(), random_seed=0, progressbar=False))
    assert said() == 1


def test_a_graph_that_cannot_be_built_falls_back(monkeypatch, said):
    monkeypatch.setattr(program, "with_batch_ops", None)
    model = standard_model()
    assert_standard(pymc_rdim.sample(300, model=model, random_seed=0, progressbar=False))
    assert said() == 1
    target = cloudpickle.loads(cloudpickle.dumps(Target(model, model.value_vars)))
    np.testing.assert_allclose(target.value_and_gradient(np.array([[1.0, 3.0]]))[1], [[-1, -4]])


@pytest.fixture
def dented(monkeypatch):
    """The standard model, with a rewrite that is wrong only where x > 0.8."""
    model, prepare = standard_model(), target_module.prepare

    def wrong(graphs, symbols, **options):
        *rest, last = prepare(graphs, symbols, **options)
        return [*rest, last - 9.0 * (symbols[model.value_vars[1]] > 0.8)]

    monkeypatch.setattr(target_module, "prepare", wrong)
    return model


STEPS = {
    "rejection": lambda: pymc_rdim.RejectionIndependenceMH(),
    "walk": lambda: pymc_rdim.InvolutiveRandomWalk(),
    "fixed walk": lambda: pymc_rdim.InvolutiveRandomWalk(scaling=1.0),
    "involution": lambda: pymc_rdim.InvolutiveMH(
        involution=lambda s, z: ({"w": s["w"] + z[0], "x": s["x"] + z[1]}, -z),
        auxiliary=pm.Normal.dist(shape=2),
    ),
}


@pytest.mark.parametrize("step", STEPS)
def test_every_step_catches_a_wrong_rewrite_away_from_the_start(step, dented, said):
    with dented:
        assert_standard(run(STEPS[step]()))
    assert said() == 1


def test_workers_say_it_once_between_them(dented, said):
    with dented:
        step = pymc_rdim.InvolutiveRandomWalk(scaling=1.0)
        assert not said()
        assert_standard(run(step, cores=2))
    assert said() == 1


def test_a_block_is_checked_again_once_the_others_have_moved(monkeypatch, said):
    monkeypatch.setitem(operations._SCALAR, "Sinh", np.zeros_like)
    with pm.Model():
        w, x = pm.Normal("w", 3, 0.1, initval=0.0), pm.Normal("x")
        pm.Normal("y", x + identity(w), observed=5.0)
        step = pymc_rdim.RejectionIndependenceMH([x])
        assert not said()
        assert_standard(run([step, pm.Slice([w])]))
    assert said() == 1


@pytest.mark.parametrize("fault", ["shifted", "zero beside the mass", "raising"])
def test_recorded_variables_are_checked(fault, monkeypatch, said):
    monkeypatch.setitem(operations._SCALAR, "Sinh", FAULTS[fault])
    with pm.Model():
        pm.Deterministic("d", pt.sinh(pm.Normal("x")))
        posterior = pymc_rdim.sample(100, random_seed=0, progressbar=False).posterior
    np.testing.assert_allclose(posterior["d"], np.sinh(posterior["x"]))
    assert said() == 1


def test_an_underflow_that_pymc_rewrites_away_is_caught(monkeypatch, said):
    # As written the graph underflows too, so only the compiled function can tell.
    monkeypatch.setattr("pymc_rdim.backend.graph._of_determinant", lambda op, value: None)
    shape = np.eye(12) + 0.2
    with pm.Model() as model:
        x = pm.Normal("x", -61, 1)
        pm.Potential("p", pt.linalg.slogdet(pt.exp(x) * shape)[1] - 12 * x)
    target = Target(model, model.value_vars)
    target.crosscheck.check(np.linspace(-61.5, -59, 9)[:, None])
    assert said() == 1
    assert np.isfinite(target.log_density(np.array([[-64.0]])))


def test_a_sound_model_compiles_nothing_and_spares_its_black_box(monkeypatch):
    monkeypatch.setattr(literal.Compiled, "__call__", None)
    calls = []
    with pm.Model() as model:
        x, k = pm.Normal("x"), pm.Binomial("k", 3, 0.5)
        box = pymc_rdim.black_box(lambda x: calls.append(x) or (np.nan if x < 0 else -x), x)
        pm.Potential("p", box + k)
    target = Target(model, model.value_vars)
    rows = np.column_stack([np.linspace(-1, 2, 31), np.arange(31) % 5])
    mass = rows[np.isfinite(target.log_density(rows))]
    before = len(calls)
    target.crosscheck.check(mass)
    assert 0 < len(calls) - before <= 4
    assert target.fault is None


def test_the_models_own_error_is_not_taken_for_ours(said):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("v", shape=2)[pm.Poisson("k", 1.0)], observed=0.0)
    with pytest.raises(LikelihoodError, match="k=2"):
        Target(model, model.value_vars).log_density(np.array([[0, 0, 1.0], [0, 0, 2.0]]))
    assert not said()


class Doubled(Op):
    """An Op of the user's, with a gradient of its own, that is undefined below zero."""

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        assert inputs[0] >= 0
        outputs[0][0] = np.array(2 * inputs[0])

    def L_op(self, inputs, outputs, cotangents):
        return [2 * cotangents[0]]


def test_a_users_gradient_is_used_and_counted_where_the_prior_allows():
    with pm.Model() as model:
        x, k = pm.Exponential("x", 1, default_transform=None), pm.Bernoulli("k", 0.5)
        pm.Potential("p", -(Doubled()(x) ** 2) * (1 + k))
    target = Target(model, model.value_vars)
    logp, gradient = target.value_and_gradient(np.array([[1.0, 1], [-1, 0], [np.nan, 0], [1, 5]]))
    np.testing.assert_allclose(logp, [np.log(0.5) - 9, -np.inf, -np.inf, -np.inf])
    np.testing.assert_allclose(gradient, [[-17, 0], [0, 0], [0, 0], [0, 0]])
    assert target.evaluations == 1


def test_a_black_box_has_no_gradient():
    with pm.Model() as model:
        pm.Potential("p", pymc_rdim.black_box(np.cos, pm.Normal("x")))
    assert Target(model, model.value_vars).value_and_gradient(np.zeros((1, 1))) is None
