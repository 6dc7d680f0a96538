"""However low c is, the outer test still sees the weights."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_rdim import RejectionIndependenceMH
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.exact.block import BlockChain, BlockEnvelope, Warp
from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.kernels import rejection
from pymc_rdim.exact.moves import LocalMove
from tests.support import (
    ALPHA,
    SIGMAS,
    drive,
    error_in_sigmas,
    invariance_p_value,
    posterior_of,
    values,
)

ASKEW = stats.norm(-1, 1.5)


def with_c_merged_in(current, proposed, log_c):
    """Both weights round to −log c, so every trial is accepted."""
    log_c = max(log_c, -1e300)
    return np.minimum(0, np.maximum(0, proposed - log_c) - np.maximum(0, current - log_c))


@pytest.fixture(params=[True, False], ids=["apart", "merged"])
def is_correct(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(rejection, "log_acceptance", with_c_merged_in)
    return request.param


@pytest.mark.parametrize("log_c", [-1e20, -1e300])
@pytest.mark.parametrize("is_hybrid", [False, True])
def test_the_users_constant_in_the_driver(log_c, is_hybrid, is_correct):
    with pm.Model():
        pm.Normal("x")
        envelope = RejectionIndependenceMH(envelope=ASKEW, log_c=log_c).envelope
        if is_hybrid:
            population = np.random.default_rng(0).normal(size=(64, 1))
            move = LocalMove(population, Ellipsoid.upright(np.zeros(1), np.ones(1)), stride=0.1)
            envelope = replace(envelope, move=move)
        idata = drive(envelope=envelope, log_c=log_c)
    assert (values(idata, "rdim_log_c") == log_c).all()
    assert (error_in_sigmas(values(idata, "x"), 0) < SIGMAS) == is_correct


@pytest.mark.parametrize("is_block", [False, True])
def test_the_users_constant_in_the_step(is_block, is_correct):
    rng = np.random.default_rng(0)
    exact = {"b": rng.normal(0, 0.3, 1000)} if is_block else {}
    exact["a"] = rng.normal(exact.get("b", 0), size=1000)
    with pm.Model():
        a = pm.Normal("a", pm.Normal("b", 0, 0.3) if is_block else 0)
        step = RejectionIndependenceMH([a], envelope=ASKEW, log_c=-1e300, rng=1)
    assert (invariance_p_value(step, exact) > ALPHA) == is_correct


def test_a_block_whose_anchors_all_have_zero_density(is_correct):
    with pm.Model() as model:
        pm.Exponential("x", 1, default_transform=None)
    rng, zero, one = np.random.default_rng(0), np.zeros(1), np.ones(1)
    envelope = BlockEnvelope(StudentT(3 * one, 2 * np.eye(1), 4.0), -np.ones((4, 1)), 0.0, None)
    chain, warp = BlockChain(posterior_of(model), envelope, rng, None), Warp(zero, one, zero, one)
    with np.errstate(all="ignore"):
        ends, rows = zip(
            *(chain.update(x, warp) for x in rng.exponential(1, (1000, 1))), strict=True
        )
    assert {row["rdim_log_c"] for row in rows} == {-np.inf}
    assert np.mean([row["rdim_accepted"] for row in rows]) > 0.2
    assert (stats.kstest(np.ravel(ends), "expon").pvalue > ALPHA) == is_correct
