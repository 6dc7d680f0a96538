"""What PyMC does to a custom step, for both steps."""

import logging
import os
import pickle

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytest
import xarray as xr
from scipy import stats

from pymc_rdim import (
    InvolutiveMH,
    InvolutiveRandomWalk,
    LikelihoodError,
    ModelError,
    RejectionIndependenceMH,
    diagnose,
)
from tests.support import (
    Recorder,
    assert_mean,
    normal_model,
    run,
    scale_model,
    simulator_model,
    values,
)


def shifting(variables=None, **options):
    def involution(state, z):
        name = next(iter(state)) if variables is None else variables[0].name
        return {name: state[name] + z}, -z

    return InvolutiveMH(variables, involution=involution, auxiliary=pm.Normal.dist(), **options)


each_step = pytest.mark.parametrize(
    "make", [RejectionIndependenceMH, InvolutiveRandomWalk, shifting]
)
each_automatic_step = pytest.mark.parametrize(
    "make", [RejectionIndependenceMH, InvolutiveRandomWalk]
)


@each_step
def test_the_seed_alone_fixes_the_draws(make):
    with scale_model():
        step = make()
        first = values(run(step, 100), "mu")
        others = [run(step, 100), run(make(), 100), run(step, 100, cores=2, mp_ctx="fork")]
        assert not np.array_equal(first, values(run(step, 100, random_seed=2), "mu"))
    assert not np.array_equal(*first)
    for other in others:
        np.testing.assert_array_equal(first, values(other, "mu"))


def test_spawned_workers_give_the_same_draws():
    with simulator_model(lambda x: -0.5 * x @ x) as model:
        a, b = pm.Normal("a", model["x"][0]), pm.Normal("b")
        steps = [
            RejectionIndependenceMH([model["x"]]),
            InvolutiveRandomWalk([a]),
            RejectionIndependenceMH([b]),
        ]
        here, there = (
            run(steps, 50, tune=50, **options) for options in ({}, {"cores": 2, "mp_ctx": "spawn"})
        )
    for name in "xab":
        np.testing.assert_array_equal(values(here, name), values(there, name))


@each_step
def test_a_pickled_step_samples_alike(make):
    model, _ = normal_model()
    with model:
        step = make(rng=3)
    copy = pickle.loads(cloudpickle.dumps(step))
    assert copy.step({"x": np.array(0.5)})[0] == step.step({"x": np.array(0.5)})[0]


@each_step
@pytest.mark.parametrize("cores", [1, 2])
def test_new_data_is_sampled(make, cores):
    with pm.Model():
        pm.Normal("y", pm.Normal("x", 0, 100), 1, observed=pm.Data("data", [0.0]))
        step = make()
        run(step, 10)
        pm.set_data({"data": [9.0, 11.0]})
        assert_mean(values(run(step, 1000, cores=cores), "x"), 10)


@each_automatic_step
def test_new_data_may_resize_a_variable(make):
    with pm.Model():
        means = pm.Data("means", [0.0])
        pm.Normal("x", means, shape=means.shape)
        step = make()
        pm.set_data({"means": [1.0, 5.0, 9.0]})
        assert_mean(values(run(step), "x")[..., 2], 9)


@each_automatic_step
def test_points_keep_their_order_shapes_and_dtypes(make):
    with pm.Model() as model:
        pm.Normal("z")
        pm.Poisson("k", 3)
        pm.HalfNormal("a", shape=(2, 1))
        step = make([model["a"], model["k"], model["z"]])
    point = start = model.initial_point()
    for _ in range(30):
        before = {name: value.copy() for name, value in point.items()}
        new, (statistics,) = step.step(point)
        assert all(np.array_equal(point[name], before[name]) for name in point)
        point = new
        assert [(n, type(v), v.dtype, v.shape) for n, v in point.items()] == [
            (n, np.ndarray, v.dtype, v.shape) for n, v in start.items()
        ]
        assert statistics.keys() == step.stats_dtypes_shapes.keys()
    assert point["z"] != start["z"]


@each_automatic_step
def test_single_precision(make):
    with pytensor.config.change_flags(floatX="float32"), pm.Model():
        pm.Normal("y", pm.Normal("x", 1000, 1), 1, observed=np.array([1002], "float32"))
        x = values(run(make(), 1000), "x")
    assert x.dtype == "float32"
    assert_mean(x, 1001)


@each_automatic_step
def test_dims_models(make):
    import pymc.dims as pmd

    with pm.Model(coords={"city": ["a", "b"]}):
        mu = pmd.Normal("mu", pmd.Data("centre", np.array([0.0, 4.0]), dims="city"), 1, dims="city")
        pmd.HalfNormal("spread", 1)
        pmd.Normal(
            "y", mu, 1, observed=pmd.as_xtensor(np.array([2.0, 2.0]), dims=("city",)), dims="city"
        )
        idata = run(make(), 1000)
    assert_mean(idata.posterior["mu"].sel(city="b"), 3)


@each_automatic_step
@pytest.mark.parametrize("start", [np.nan, 1e6])
def test_a_useless_start_is_left_behind_without_tuning(make, start):
    with normal_model()[0]:
        x = values(run(make(), tune=0, initvals={"x": start}), "x")
    assert np.abs(x).max() < 4
    assert_mean(x, 0.8)


@each_automatic_step
def test_unblocked_steps_and_an_explicit_model(make):
    model = scale_model()
    step = make(model=model, blocked=False)
    assert len(step.methods) == 2
    idata = run(step, 1000, tune=300, model=model)
    assert diagnose(idata).ok
    again = run(make(model=model, blocked=False), 1000, tune=300, model=model)
    np.testing.assert_array_equal(values(again, "mu"), values(idata, "mu"))
    assert values(idata, "sigma").std() > 0.1


@each_step
def test_the_progress_bar_shows_the_step(make):
    with normal_model()[0]:
        step = make()
        run(step, 50, progressbar=True)
    (update,) = step._make_progressbar_update_functions()
    shown = update(step.step({"x": np.array(0.5)})[1][0])
    assert step._progressbar_config(2)[1].keys() == shown.keys() - {"failing"}
    assert any("accepted" in name and 0 <= value <= 1 for name, value in shown.items())


@each_automatic_step
def test_statistics_survive_netcdf(make, tmp_path):
    with normal_model()[0]:
        step = make()
        idata = run(step, 30, tune=5)
    idata.to_netcdf(tmp_path / "run.nc")
    with xr.open_dataset(tmp_path / "run.nc", group="sample_stats") as stored:
        for name in step.stats_dtypes_shapes.keys() - {"warning"}:
            np.testing.assert_array_equal(stored[name], values(idata, name))


@pytest.mark.skipif(pm.__version__ < "6", reason="its ZarrTrace needs Zarr 2, which xarray dropped")
@each_automatic_step
def test_statistics_survive_zarr(make):
    from pymc.backends.zarr import ZarrTrace

    with normal_model()[0]:
        step = make()
        plain, zarred = run(step, 30, tune=5), run(step, 30, tune=5, trace=ZarrTrace())
    assert str(diagnose(zarred)) == str(diagnose(plain))
    for name in step.stats_dtypes_shapes.keys() - {"warning"}:
        np.testing.assert_array_equal(values(zarred, f"sampler_0__{name}"), values(plain, name))


@each_automatic_step
def test_an_interrupted_chain_does_not_affect_the_next(make):
    seen = []

    def interrupt(trace, draw):
        seen.append((draw.chain, float(draw.point["x"])))
        if len(seen) == 15:
            raise KeyboardInterrupt

    with normal_model()[0]:
        step = make()
        run(step, 40, tune=10, callback=interrupt)
        whole = run(step, 40, tune=10)
    np.testing.assert_array_equal(
        [x for chain, x in seen if chain == 1][10:], values(whole, "x")[1]
    )


@each_step
def test_a_random_logp_is_refused(make):
    with pm.Model():
        pm.Normal(
            "y",
            pm.Normal("x"),
            observed=pm.Minibatch(np.arange(100.0), batch_size=10),
            total_size=100,
        )
        with pytest.raises(ModelError, match=r"'y' is random"):
            make()


@each_step
def test_an_exception_names_the_parameter_values(make):
    with (
        simulator_model(Recorder(fail_at=40)),
        pytest.raises(LikelihoodError, match=r"(?s)diverged.*at x=\[ ?-?\d"),
    ):
        run(make())


def test_bad_variables_and_points_are_refused():
    with scale_model() as model:
        with pytest.raises(ModelError, match="not a free variable"):
            RejectionIndependenceMH([model["y"]])
        with pytest.raises(ModelError, match=r"'mu' has shape \(2,\)"):
            RejectionIndependenceMH(initial_point={"mu": [1, 2]})


def test_lp_is_the_models_log_density_wherever_the_step_runs():
    with normal_model()[0]:
        idata = run(RejectionIndependenceMH(), 20)
        compound = run([RejectionIndependenceMH(), pm.Metropolis()], 20, tune=5)
    x = values(idata, "x")
    np.testing.assert_allclose(
        values(idata, "lp"), stats.norm.logpdf(x) + stats.norm.logpdf(1, x, 0.5), rtol=1e-6
    )
    assert (values(compound, "lp") < 0).all()


@pytest.mark.parametrize("cores", [1, 2])
def test_a_problem_is_logged_once(cores, caplog):
    with pm.Model(), caplog.at_level(logging.WARNING):
        pm.Normal("x", shape=2)
        idata = run(
            RejectionIndependenceMH(envelope=stats.norm(0, 0.25), log_c=0),
            1000,
            chains=4,
            cores=cores,
        )
    assert not diagnose(idata).ok
    assert caplog.text.count("where the sampler seldom goes") == 1
    assert caplog.text.count("Leave out envelope=") == 1


def test_few_tuning_draws_are_asked_for():
    assert RejectionIndependenceMH(model=scale_model()).default_tune_steps < 20


@each_automatic_step
def test_a_step_with_no_model_takes_each_that_it_is_sampled_in(make):
    step = make()
    with pytest.raises(ModelError, match="no model yet"):
        step.vars  # noqa: B018
    with scale_model():
        np.testing.assert_array_equal(values(run(step, 50), "mu"), values(run(make(), 50), "mu"))
    with normal_model()[0]:
        assert_mean(values(run(step), "x"), 0.8)


def test_workers_never_repeat_the_fit(monkeypatch, tmp_path):
    fit, log = RejectionIndependenceMH._check, tmp_path / "fits"

    def logged(self):
        with log.open("a") as file:
            print(os.getpid(), file=file)
        return fit(self)

    monkeypatch.setattr(RejectionIndependenceMH, "_check", logged)
    step = RejectionIndependenceMH()
    with pm.Model():
        pm.Normal("y", pm.Normal("x"), observed=pm.Data("data", [0.0]))
        for data in ([0.0], [4.0]):
            pm.set_data({"data": data})
            run(step, 10, cores=2, mp_ctx="fork")
    assert log.read_text().split() == [str(os.getpid())] * 2
