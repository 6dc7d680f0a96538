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


@pytest.mark.parametrize("is_correct", [True, False])
def test_paired_steps_leave_counts_with_a_fixed_total_invariant(is_correct, monkeypatch):
    shares, rng = [0.6, 0.3, 0.1], np.random.default_rng(0)
    with pm.Model() as model:
        pm.Multinomial("z", 6, shares)
    keep_only("count", monkeypatch)
    if not is_correct:
        misweigh(1.0, monkeypatch)
    posterior, counts = posterior_of(model), rng.multinomial(6, shares, COUNT)
    start = moves.Walkers.at(posterior, posterior.space.dequantised(counts, rng))
    move = LocalMove(start.x[:50], Ellipsoid.upright(np.zeros(3), np.ones(3)), 1.0)
    ends = np.rint(move.run(posterior, start, 20, rng).x)
    assert (ends.sum(axis=1) == 6).all() and (ends != counts).any(axis=1).mean() > 0.7
    pvalue = stats.ttest_1samp(ends, 6 * np.array(shares)).pvalue.min()
    assert (3 * pvalue > ALPHA) == is_correct


@pytest.mark.parametrize(
    ("duration", "is_correct"),
    [(0.0, True), (1.0, True), (0.0, False)],
    ids=["steps", "trajectories", "every step wrapped"],
)
def test_a_von_mises_is_invariant_across_the_cut(duration, is_correct, monkeypatch):
    law, rng = stats.vonmises(1.0), np.random.default_rng(0)
    with pm.Model() as model:
        pm.VonMises("angle", mu=3.0, kappa=1.0)
    posterior = posterior_of(model).centred_on(np.zeros(1))
    if not is_correct:
        # A step around a fixed centre differs from turn to turn, so wrapping it breaks its balance.
        right = moves.metropolis
        monkeypatch.setattr(
            moves, "metropolis", lambda p, old, new, *rest: right(p, old, p.wrapped(new), *rest)
        )
    start = posterior.wrapped(3 + law.rvs((COUNT, 1), random_state=rng))
    frame = Ellipsoid.upright(np.array([2.0]), np.ones(1))
    move = LocalMove(start[:50], frame, 0.3, 0.3, duration)
    ends = move.run(posterior, moves.Walkers.at(posterior, start), 12, rng).x
    assert (np.abs(ends) <= np.pi).all()
    assert np.mean(ends[start > 2.5] < -2) > 0.1
    offsets = posterior.wrapped(ends - 3).ravel()
    assert (stats.kstest(offsets, law.cdf).pvalue > ALPHA) == is_correct
