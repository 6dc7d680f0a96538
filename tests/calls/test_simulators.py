"""Black boxes, the calls made to them, and executors."""

import logging
import multiprocessing
import os
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py

from benchmarks import simulators
from pymc_rdim import LikelihoodError, ModelError, RejectionIndependenceMH, black_box, fit_envelope
from pymc_rdim.calls import workers
from tests.support import (
    Recorder,
    assert_evidence,
    assert_mean,
    drive,
    run,
    scale_model,
    simulator_model,
    values,
)


@pytest.mark.parametrize("through_pymc", [True, False])
def test_no_call_is_wasted(through_pymc):
    likelihood = Recorder()
    with pm.Model():
        x = pm.Uniform("x", 0, 4, shape=2, default_transform=None)
        log_likelihood = black_box(likelihood, x)
        pm.Deterministic("kept", log_likelihood)
        pm.Potential("likelihood", log_likelihood)
        envelope = fit_envelope()
        fitting = len(likelihood.seen)
        if through_pymc:
            idata = run(RejectionIndependenceMH(envelope=envelope), 500, tune=1000)
        else:
            idata = drive(draws=250, envelope=envelope)
    seen = np.array(likelihood.seen)
    assert seen.min() >= 0
    assert len(np.unique(seen[:fitting], axis=0)) == fitting
    assert len(seen) - fitting < 1.05 * values(idata, "rdim_n_trials").sum()
    np.testing.assert_allclose(
        values(idata, "kept"), -0.5 * ((values(idata, "x") - 1) ** 2).sum(axis=-1)
    )


def test_each_integer_is_evaluated_once():
    likelihood = Recorder()
    with pm.Model():
        pm.Potential("likelihood", black_box(likelihood, pm.DiscreteUniform("k", -3, 3)))
        drive()
    # The test for noise repeats a point twice, before and after the fit.
    assert len(likelihood.seen) <= 7 + 4


def test_two_modes_in_few_calls():
    simulator = simulators.two_modes()
    idata = drive(simulator.model(), target_ess=10_000)
    assert_mean(values(idata, "x")[..., 0] > 0, 0.7)
    assert_evidence(idata, simulator.log_evidence)
    assert simulator.calls <= idata.sample_stats.attrs["evaluations"] < 16_000


@pytest.mark.parametrize("data", [[1, 2, 3], pd.Series([1, 2, 3]), np.array([1, 2, 3], "float32")])
def test_array_output_and_data_as_users_give_it(data):
    with pm.Model():
        mean = black_box(lambda slope, t: list(slope * t), pm.Normal("slope"), data)
        pm.Normal("y", mean, observed=[1, 2, 3])
        assert_mean(values(drive(draws=300), "slope"), 14 / 15)


def test_a_vectorized_function_gets_batches_and_the_same_draws():
    sizes = []

    def batched(x):
        sizes.append(len(x))
        return -0.5 * np.sum((x - 1) ** 2, axis=1)

    one, many = (
        drive(m, 200)
        for m in (simulator_model(Recorder()), simulator_model(batched, vectorized=True))
    )
    np.testing.assert_array_equal(values(one, "x"), values(many, "x"))
    assert np.mean(sizes) > 10


def test_a_function_may_overwrite_its_argument():
    def rude(x):
        x -= 1
        return -0.5 * x @ x

    assert_mean(values(drive(simulator_model(rude), 300), "x")[..., 0], 0.9)


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda x: None, {}, "returned None"),
        (lambda x: np.sum(x), {"vectorized": True}, "one result for each"),
        (lambda x: x[x >= 0], {}, "one shape always"),
    ],
)
def test_bad_results_are_refused(fn, options, message):
    with pytest.raises(ModelError, match=message):
        drive(simulator_model(fn, **options))


def test_an_error_gives_values_in_the_users_own_space():
    def solve(rate):
        if rate > 2:
            raise ArithmeticError("stiff")
        return 0.0

    with pm.Model(), pytest.raises(LikelihoodError, match=r"stiff\nat rate=(\S+),") as caught:
        pm.Potential("p", black_box(solve, pm.LogNormal("rate")))
        drive()
    assert float(str(caught.value).split("rate=")[1].split(",")[0]) > 2
    assert isinstance(caught.value.__cause__, ArithmeticError)


class Heavy:
    """A likelihood with 50 MB of data, which leaves a line each time a process unpickles it."""

    def __init__(self, log):
        self.data, self.log = np.ones(50 * 2**17), log

    def __setstate__(self, state):
        self.__dict__ = state
        with open(self.log, "a") as file:
            print(os.getpid(), file=file)

    def __call__(self, x):
        return -0.5 * np.sum((x - self.data[:2]) ** 2)


def dask_executor(workers):
    from distributed import Client, LocalCluster

    return Client(
        LocalCluster(
            n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        )
    )


@pytest.mark.parametrize("kind", ["threads", "processes", "dask"])
def test_executors_change_no_draw_and_get_the_model_once(kind, tmp_path):
    model = simulator_model(Heavy(tmp_path / "log"))
    expected = values(drive(model, 50), "x")
    if kind == "dask":
        with dask_executor(2) as client, client.cluster:
            idata = drive(model, 50, executor=client.get_executor())
            with pytest.raises(TypeError, match="get_executor"):
                drive(model, executor=client)
    else:
        with ThreadPoolExecutor(5) if kind == "threads" else ProcessPoolExecutor(3) as pool:
            idata = drive(model, 50, executor=pool)
    np.testing.assert_array_equal(values(idata, "x"), expected)
    if kind != "threads":
        loads = (tmp_path / "log").read_text().split()
        assert len(loads) == len(set(loads)) > 1


def test_spawned_workers_take_closures_wrapped_ops_and_plain_graphs():
    centre = 1.0
    wrapped = wrap_py(itypes=[pt.dvector], otypes=[pt.dscalar])(lambda x: np.asarray(-x @ x))
    with simulator_model(lambda x: -np.sum((x - centre) ** 2)) as model:
        pm.Potential("second", wrapped(model["x"]))
    with pm.Model() as long_graph:
        pm.StudentT("y", nu=4, mu=pm.Normal("x"), observed=np.linspace(-1, 2, 5000))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for case, is_sent in ((model, True), (long_graph, True), (scale_model(), False)):
            spy, name = Mock(wraps=pool, spec=Executor), case.free_RVs[0].name
            np.testing.assert_array_equal(
                *(values(drive(case, 50, executor=e), name) for e in (None, spy))
            )
            assert spy.submit.called == is_sent


@pytest.mark.parametrize("seed", range(20))
def test_chunks_cover_every_row_once_and_end_small(seed):
    rng = np.random.default_rng(seed)
    count, seconds = rng.integers(1, 3000), 10 ** rng.uniform(-1.7, 1)
    stops = workers._chunks(count, None, seconds, rng.integers(1, 64))
    assert [0, *stops.values()] == [*stops, count]
    sizes = np.diff([*stops, count])
    assert (np.diff(sizes) <= 0).all() and sizes[-1] == 1


class Remote(Executor):
    """A worker that cannot read this machine's temporary files."""

    payloads = 0

    def submit(self, fn, path, payload, *args):
        self.payloads += payload is not None
        future = Future()
        future.set_result(fn("elsewhere/" + Path(path).name, payload, *args))
        return future


def test_a_remote_worker_is_sent_the_task_once():
    executor = Remote()
    workers._installed.clear()
    assert_mean(
        values(drive(simulator_model(lambda x: -x @ x), 100, executor=executor), "x")[..., 0], 0
    )
    assert executor.payloads == len(workers._installed)
    workers._installed.clear()


def test_pymcs_workers_do_without_the_executor_and_say_so(caplog):
    with (
        simulator_model(Recorder()),
        ThreadPoolExecutor(2) as pool,
        caplog.at_level(logging.WARNING),
    ):
        step = RejectionIndependenceMH(executor=pool)
        sequential = run(step, 50)
        assert "cores=1" not in caplog.text
        parallel = run(step, 50, cores=2)
    np.testing.assert_array_equal(values(sequential, "x"), values(parallel, "x"))
    assert caplog.text.count("Pass cores=1") == 1
