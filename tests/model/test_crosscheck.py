"""A fault in the back end is caught while sampling, said once, and changes no answer."""

import logging

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_rdim
from pymc_rdim.backend import literal, program
from pymc_rdim.backend.arrays import operations
from pymc_rdim.errors import LikelihoodError
from pymc_rdim.model import target as target_module
from pymc_rdim.model.target import Target
from pymc_rdim.runs.given_density import GivenDensity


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


def run(step, cores=1, tune=300):
    options = {"progressbar": False, "compute_convergence_checks": False}
    return pm.sample(800, tune=tune, chains=2, cores=cores, step=step, random_seed=0, **options)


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


@pytest.mark.parametrize("tune", [0, 300])
@pytest.mark.slow
def test_a_block_is_checked_again_once_the_others_have_moved(tune, monkeypatch, said):
    monkeypatch.setitem(operations._SCALAR, "Sinh", np.zeros_like)
    with pm.Model():
        w, x = pm.Normal("w", 3, 0.1, initval=0.0), pm.Normal("x")
        pm.Normal("y", x + identity(w), observed=5.0)
        step = pymc_rdim.RejectionIndependenceMH([x])
        assert not said()
        idata = run([step, pm.Slice([w])], tune=tune)
    assert said() == 1
    assert is_flagged(idata) == (tune == 0)
    assert_standard(idata.isel(draw=slice(200, None)))


def is_flagged(idata):
    return any("differ from PyMC's" in text for text in pymc_rdim.diagnose(idata).problems)


@pytest.mark.parametrize("cores", [1, 2])
def test_draws_from_before_a_difference_was_found_are_flagged(cores, dented):
    with dented:
        idata = run(pymc_rdim.InvolutiveRandomWalk(scaling=1.0), cores, tune=0)
    assert is_flagged(idata)
    assert not pymc_rdim.diagnose(idata).trusted["means"]
    assert not is_flagged(idata.isel(draw=slice(100, None)))


def test_a_chain_that_found_nothing_is_flagged_by_another_that_did(dented):
    with dented:
        idata = run(pymc_rdim.InvolutiveRandomWalk(scaling=1.0))
    assert not is_flagged(idata)
    idata.sample_stats["crosscheck_failed"][0] = False
    assert is_flagged(idata)


def hyperbolic_normal():
    """A normal distribution whose log density, unlike any of the model's, uses sinh."""

    def logp(value):
        return pm.logp(pm.Normal.dist(1, 1.5), pt.arcsinh(pt.sinh(value)))

    return pm.CustomDist.dist(logp=logp, random=lambda rng, size: rng.normal(1, 1.5, size))


@pytest.mark.parametrize("fault", FAULTS)
def test_the_users_envelope_is_checked(fault, monkeypatch, said):
    monkeypatch.setitem(operations._SCALAR, "Sinh", FAULTS[fault])
    with pm.Model():
        pm.Normal("y", pm.Normal("x"), observed=2.0)
        options = {"envelope": hyperbolic_normal(), "random_seed": 0, "progressbar": False}
        assert_standard(pymc_rdim.sample(300, **options))
    assert said() == 1


def test_the_transform_of_a_users_envelope_is_checked(monkeypatch, said):
    with pm.Model() as model:
        pm.Beta("p", 2, 2)
    target = Target(model, model.value_vars)
    monkeypatch.setitem(operations._SCALAR, "Sigmoid", lambda x: 1 / (1.2 + np.exp(-x)))
    log_h = GivenDensity(target, stats.uniform()).log_density(np.array([[0.3], [2.0]]))
    np.testing.assert_allclose(log_h, stats.logistic.logpdf([0.3, 2.0]))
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
