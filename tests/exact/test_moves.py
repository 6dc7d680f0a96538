"""Every kind of local move leaves its target unchanged, and a broken one is seen not to."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_rdim.exact import moves
from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.kernels import hamiltonian
from pymc_rdim.exact.moves import LocalMove
from tests.support import ALPHA, posterior_of

COUNT = 10_000


@pytest.fixture(scope="module")
def posterior():
    with pm.Model() as model:
        pm.Logistic("x", pm.Poisson("k", 2), 1, shape=2)
    return posterior_of(model)


def exact(rng):
    k = rng.poisson(2, (COUNT, 1))
    return np.hstack([k + rng.uniform(-0.5, 0.5, k.shape), rng.logistic(k, 1, (COUNT, 2))])


def keep_only(kind, monkeypatch):
    monkeypatch.setattr(moves, "STEPS", ((getattr(moves, f"_{kind}"), 1.0, 1.0),))


def misweigh(correction, monkeypatch):
    """Put a constant in place of every step's correction."""
    right = moves.metropolis

    def broken(posterior, walkers, new, _, rng):
        return right(posterior, walkers, new, correction, rng)

    monkeypatch.setattr(moves, "metropolis", broken)


@pytest.mark.parametrize("is_correct", [True, False])
@pytest.mark.parametrize("kind", ["difference", "crank_nicolson", "shift", "rescale", "trajectory"])
def test_invariance(posterior, kind, is_correct, monkeypatch):
    rng = np.random.default_rng(0)
    move = LocalMove(exact(rng)[:50], Ellipsoid.from_root(np.ones(3), np.eye(3) + 0.5), 1.0)
    if kind == "trajectory":
        move = replace(move, step_size=0.5, duration=2.0)
    else:
        keep_only(kind, monkeypatch)
    if not is_correct:
        misweigh(1.0 if kind in ("difference", "shift") else 0.0, monkeypatch)
    start = exact(rng)
    walkers = moves.Walkers(start, posterior.log_density(start))
    with np.errstate(all="ignore"):
        walkers = move.run(posterior, walkers, 12, rng)
    assert (walkers.x != start).any(axis=1).mean() > 0.9
    other = exact(rng)
    pairs = (np.column_stack([x, posterior.log_density(x)]) for x in (walkers.x, other))
    assert (4 * stats.ks_2samp(*pairs, method="asymp").pvalue.min() > ALPHA) == is_correct


def test_a_trajectory_is_its_own_inverse():
    z, v = np.random.default_rng(0).normal(size=(2, 5, 3))
    step = np.full((5, 1), 0.3)
    there = hamiltonian.leapfrog(lambda z: -(z**3), z, v, step, 7)
    assert np.abs(there[0] - z).max() > 0.5
    np.testing.assert_allclose(hamiltonian.leapfrog(lambda z: -(z**3), *there, step, 7), (z, v))
