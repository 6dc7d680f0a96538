"""Every kind of local move leaves its target unchanged, and a broken one is seen not to."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_rdim.exact import moves
from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.kernels import hamiltonian
from pymc_rdim.exact.settings import LocalMove
from pymc_rdim.fit.hybrid import dispersed, fit_frame
from pymc_rdim.model.posterior import as_problem
from pymc_rdim.model.target import Target
from tests.support import ALPHA

COUNT = 10_000


@pytest.fixture(scope="module")
def problem():
    with pm.Model() as model:
        pm.Logistic("x", pm.Poisson("k", 2), 1, shape=2)
    return as_problem(Target(model, model.value_vars))


def exact(rng):
    k = rng.poisson(2, (COUNT, 1))
    return np.hstack([k + rng.uniform(-0.5, 0.5, k.shape), rng.logistic(k, 1, (COUNT, 2))])


@pytest.mark.parametrize("is_correct", [True, False])
@pytest.mark.parametrize("kind", ["difference", "crank-nicolson", "shift", "rescale", "trajectory"])
def test_invariance(problem, kind, is_correct, monkeypatch):
    rng = np.random.default_rng(0)
    move = LocalMove(exact(rng)[:50], Ellipsoid.from_root(np.ones(3), np.eye(3) + 0.5), 1.0)
    if kind == "trajectory":
        move = replace(move, step_size=0.5, duration=2.0)
    else:
        shares = np.array(["difference", "crank-nicolson", "shift", "rescale"]) == kind
        monkeypatch.setattr(moves, "SHARES", [shares.astype(float)] * 2)
    if not is_correct:
        offer, is_symmetric = moves.offer, kind in ("difference", "shift")

        def broken(problem, walkers, new, correction, rng, power):
            return offer(problem, walkers, new, np.full(len(new), 1.0 * is_symmetric), rng, power)

        monkeypatch.setattr(moves, "offer", broken)
    start = exact(rng)
    walkers = moves.Walkers(start, problem.log_density(start))
    with np.errstate(all="ignore"):
        for _ in range(12):
            walkers, _ = moves.sweep(problem, move, walkers, rng)
    assert (walkers.x != start).any(axis=1).mean() > 0.9
    other = exact(rng)
    pairs = (np.column_stack([x, problem.log_density(x)]) for x in (walkers.x, other))
    assert (4 * stats.ks_2samp(*pairs, method="asymp").pvalue.min() > ALPHA) == is_correct


def test_a_trajectory_is_its_own_inverse():
    z, v = np.random.default_rng(0).normal(size=(2, 5, 3))
    step = np.full((5, 1), 0.3)
    there = hamiltonian.leapfrog(lambda z: -(z**3), z, v, step, 7)
    assert np.abs(there[0] - z).max() > 0.5
    np.testing.assert_allclose(hamiltonian.leapfrog(lambda z: -(z**3), *there, step, 7), (z, v))


def test_draws_and_gradients_give_a_normals_frame_exactly(problem):
    rng = np.random.default_rng(0)
    root = rng.normal(size=(3, 3))
    x = 0.1 * rng.normal(size=(40, 3)) @ rng.normal(size=(3, 3))
    found = fit_frame(problem, x, -x @ np.linalg.inv(root @ root.T)).stretch(np.eye(3))
    np.testing.assert_allclose(found.T @ found, root @ root.T, rtol=1e-3)


@pytest.mark.parametrize("exposure", [1.0, 1e5])
def test_walkers_start_apart_but_not_far_below_the_mass(exposure):
    with pm.Model() as model:
        log_rate = pm.Normal("level", 0, 10) + pm.Normal("effects", shape=300)
        pm.Poisson("y", exposure * pm.math.exp(log_rate), observed=np.full(300, 2))
    walkers = dispersed(as_problem(Target(model, model.value_vars)), np.random.default_rng(0))
    assert walkers.logp.min() > -15 * 300
    assert np.median(walkers.x.std(axis=0)) > 0.3
