"""A step remembers nothing of the user's code from one call to pm.sample to the next."""

import logging
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytest

from pymc_rdim import InvolutiveRandomWalk, RejectionIndependenceMH, black_box
from tests.support import Recorder, assert_mean, drive, run, simulator_model, values


@pytest.mark.parametrize("cores", [1, 2])
@pytest.mark.parametrize("kind", [RejectionIndependenceMH, InvolutiveRandomWalk])
def test_a_changed_function_is_fitted_again(kind, cores):
    with simulator_model(likelihood := Recorder()):
        step = kind(compile_kwargs={"mode": "FAST_COMPILE"})
        run(step, 20, tune=20, cores=cores)
        likelihood.centre = 30.0
        idata = run(step, 300, tune=200, cores=cores)
    assert_mean(values(idata, "x")[..., 0], 27)


def test_an_executors_workers_get_the_changed_function():
    with simulator_model(likelihood := Recorder()), ProcessPoolExecutor(1) as pool:
        step = RejectionIndependenceMH(executor=pool)
        likelihood.centre = 30.0
        assert_mean(values(run(step, 200, tune=20), "x")[..., 0], 27)


def test_forked_workers_get_the_new_fit_without_the_executor():
    with simulator_model(likelihood := Recorder()), ThreadPoolExecutor(2) as pool:
        step = RejectionIndependenceMH(executor=pool)
        likelihood.centre = 30.0
        assert_mean(values(run(step, 200, tune=20, cores=2), "x")[..., 0], 27)


def test_an_unchanged_function_is_not_fitted_again_but_its_calls_are_forgotten():
    with pm.Model():
        likelihood = Recorder()
        pm.Potential("p", black_box(likelihood, pm.DiscreteUniform("k", -30, 30)))
        step = RejectionIndependenceMH()
        density, calls = step.envelope.density, []
        for _ in range(2):
            likelihood.seen.clear()
            idata = run(step, 200, tune=20, chains=3)
            calls.append(np.array(likelihood.seen))
    assert step.envelope.density is density
    assert set(values(idata, "k").ravel()) <= set(calls[1])
    # The chains of one call do share what they learn.
    assert np.unique(calls[1], return_counts=True)[1].max() <= 3


def test_a_function_may_change_between_the_model_and_the_run():
    model = simulator_model(likelihood := Recorder())
    likelihood.centre = 3.0
    assert_mean(values(drive(model, 200), "x")[..., 0], 2.7)


def test_pymcs_logger_is_left_alone():
    assert not logging.getLogger("pymc.stats.convergence").filters
