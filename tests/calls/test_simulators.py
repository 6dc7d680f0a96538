"""Black boxes, the calls made to them, and executors."""

import logging
import multiprocessing
import os
import threading
import time
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py
from pytensor.graph.op import Op

from benchmarks import simulators
from pymc_rdim import LikelihoodError, ModelError, RejectionIndependenceMH, black_box
from pymc_rdim.calls import workers
from pymc_rdim.model.target import Target
from pymc_rdim.sampling import origins
from tests.calls.test_checkpoint import SPOT_CHECKS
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
        if through_pymc:
            step = RejectionIndependenceMH()
            fitting = len(likelihood.seen)
            idata = run(step, 500, tune=1000)
            before_draws = step.envelope.report.evaluations + SPOT_CHECKS
        else:
            idata = drive(draws=250)
            fitting = before_draws = origins[id(idata)].envelope.report.evaluations
    seen = np.array(likelihood.seen)
    assert seen.min() >= 0
    # The call that finds the shape is not kept: the function may change before it is sampled.
    assert len(np.unique(seen[1:fitting], axis=0)) == fitting - 1
    assert len(seen) - before_draws < 1.05 * values(idata, "rdim_n_trials").sum()
    np.testing.assert_allclose(
        values(idata, "kept"), -0.5 * ((values(idata, "x") - 1) ** 2).sum(axis=-1)
    )


def test_each_integer_is_evaluated_once():
    likelihood = Recorder()
    with pm.Model():
        pm.Potential("likelihood", black_box(likelihood, pm.DiscreteUniform("k", -3, 3)))
        drive()
    # One call finds the shape. The test for noise repeats a point twice, before and after the fit.
    assert len(likelihood.seen) <= 1 + 7 + 4


def test_two_modes_in_few_calls():
    simulator = simulators.two_modes()
    idata = drive(simulator.model(), target_ess=10_000)
    assert_mean(values(idata, "x")[..., 0] > 0, 0.7)
    assert_evidence(idata, simulator.log_evidence)
    assert simulator.calls - 1 <= idata.sample_stats.attrs["evaluations"] < 16_000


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
        (lambda x: np.emath.log(x[0] + 1), {}, "complex"),
        (lambda x: 1j * x[:, 0], {"vectorized": True}, "complex"),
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


def assert_remote_workers_get_one_upload(client):
    executor, payloads = client.get_executor(), []
    submit = executor.submit

    def from_another_machine(fn, path, payload, *args, **options):
        payloads.append(payload)
        return submit(fn, "elsewhere/" + Path(path).name, payload, *args, **options)

    executor.submit = from_another_machine
    model, x = simulator_model(lambda x: -x @ x), np.arange(80.0).reshape(40, 2)
    np.testing.assert_array_equal(log_density(model, x, executor), log_density(model, x))
    assert sum(payload is not None for payload in payloads) == 1


@pytest.mark.parametrize("kind", ["threads", "processes", "dask"])
def test_executors_change_no_draw_and_get_the_model_once(kind, tmp_path):
    model = simulator_model(Heavy(tmp_path / "log"))
    expected = values(drive(model, 50), "x")
    if kind == "dask":
        with dask_executor(2) as client, client.cluster:
            idata = drive(model, 50, executor=client.get_executor())
            with pytest.raises(TypeError, match="get_executor"):
                drive(model, executor=client)
            assert_failure_names_its_point(client.get_executor(), HoldsLock)
            assert_remote_workers_get_one_upload(client)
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


def log_density(model, x, executor=None):
    return Target(model, model.value_vars, executor=executor).log_density(np.array(x))


def test_calls_that_differ_only_in_shape_or_dtype_are_kept_apart():
    fit = wrap_py(itypes=[pt.dvector, pt.dvector], otypes=[pt.dscalar])(
        lambda first, second: np.array(-(first**2).sum() - second.sum())
    )

    def first(t, data):
        return t * float(data[0])

    ones = np.ones(2)
    with pm.Model() as model:
        x = pm.Normal("x", shape=4)
        pm.Potential("splits", fit(x[:1], x[1:]) + 2 * fit(x[:3], x[3:]))
        pm.Potential("constants", fit(x, pt.as_tensor(ones)) + fit(x, pt.as_tensor(2 * ones)))
        for dtype in ("int8", "uint8"):
            pm.Potential(dtype, black_box(first, x[0], np.array([-1]).astype(dtype)))
    x = np.arange(1.0, 5)
    np.testing.assert_allclose(log_density(model, [x]), model.compile_logp(mode=PYTHON)({"x": x}))


PYTHON = pytensor.compile.Mode("py", None)
MASKED = {
    "scalar": lambda x: black_box(np.ma.log, x),
    "array": lambda x: black_box(lambda x: np.ma.log([x, 1.0]), x).sum(),
    "vectorized": lambda x: black_box(np.ma.log, x, vectorized=True),
    "Op": wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])(lambda x: np.ma.log(x)),
}


@pytest.mark.parametrize("kind", MASKED)
def test_a_masked_result_is_nan(kind):
    with pm.Model() as model:
        pm.Potential("p", MASKED[kind](pm.Flat("x", initval=1.0)))
    np.testing.assert_allclose(log_density(model, [[-1.0], [2.0]]), [np.nan, np.log(2)])


class Scratch(Op):
    """Keeps its working value on the object, and notes how many threads are inside."""

    itypes = otypes = (pt.dscalar,)
    inside, most = set(), 0

    def __init__(self, handle):
        self.handle = handle

    def perform(self, node, inputs, outputs):
        self.value = inputs[0]
        self.inside.add(threading.get_ident())
        time.sleep(0.005)
        Scratch.most = max(Scratch.most, len(self.inside))
        self.inside.remove(threading.get_ident())
        outputs[0][0] = np.array(self.value)


@pytest.mark.parametrize("kind", ["Op", "Op with a lock", "uncopyable Op", "compiled function"])
def test_threads_share_no_working_values(kind):
    handle = {"Op with a lock": threading.Lock(), "uncopyable Op": (i for i in ())}.get(kind)
    op, t = Scratch(handle), pt.dscalar()
    compiled = pytensor.function([t], op(t), mode=PYTHON)
    with pm.Model() as model:
        x = pm.Flat("x")
        pm.Potential("p", op(x) if "Op" in kind else black_box(lambda x: compiled(x), x))
    Scratch.most = 0
    with ThreadPoolExecutor(4) as pool:
        logp = log_density(model, np.arange(40.0)[:, None], pool)
    np.testing.assert_array_equal(logp, np.arange(40))
    assert (Scratch.most > 1) == (kind != "uncopyable Op")


def test_pymcs_ode_solver_works_on_threads():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        decay = pm.ode.DifferentialEquation(
            lambda y, t, p: -p[0] * y[0], [1.0, 2.0], n_states=1, n_theta=1
        )
    with pm.Model() as model:
        pm.Potential("p", decay(y0=[1.0], theta=[pm.Flat("rate")])[1, 0])
    rates = np.linspace(0, 1, 60)
    with ThreadPoolExecutor(4) as pool:
        logp = log_density(model, rates[:, None], pool)
    np.testing.assert_allclose(logp, np.exp(-2 * rates), rtol=1e-5)


class NeedsTwo(Exception):
    """It pickles, and cannot be unpickled."""

    def __init__(self, text, code):
        super().__init__(text)


class HoldsLock(Exception):
    def __init__(self, text, code):
        super().__init__(text)
        self.lock = threading.Lock()


def assert_failure_names_its_point(executor, error):
    def solve(x):
        if x[0] > 2:
            raise error("stiff", 3)
        return 0.0

    message = rf"{error.__name__}: stiff\nat x=\[7"
    with pytest.raises(LikelihoodError, match=message) as caught:
        log_density(simulator_model(solve), [[0.0, 0], [1, 0], [7, 0], [-1, 0]], executor)
    assert "in solve" in caught.value.__cause__.__notes__[0]


@pytest.mark.parametrize("error", [NeedsTwo, HoldsLock])
def test_an_exception_that_cannot_travel_names_its_point(error):
    with ProcessPoolExecutor(1) as pool:
        assert_failure_names_its_point(pool, error)
