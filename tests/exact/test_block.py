"""A block follows the other variables wherever they go."""

from unittest.mock import Mock

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

from pymc_rdim import RejectionIndependenceMH
from pymc_rdim.reductions.states.density import States
from tests.support import ALPHA, SIGMAS, assert_mean, invariance_p_value, run, values


def test_no_trial_is_drawn_under_bounds_that_have_moved():
    envelope = stats.halfcauchy()
    envelope.rvs = Mock(wraps=envelope.rvs)
    with pm.Model():
        x = pm.Uniform("x", 0, pm.LogNormal("top"))
        step = RejectionIndependenceMH([x], envelope=envelope, rng=1)
    step.stop_tuning()
    for log_top in np.linspace(-1, 1, 20):
        envelope.rvs.reset_mock()
        step.step({"top_log__": np.array(log_top), "x_interval__": np.array(0.0)})
        assert envelope.rvs.called


@pytest.mark.slow
def test_modes_that_appear_only_where_the_others_really_are():
    with pm.Model():
        a, x = pm.Normal("a", 0, 5), pm.Normal("x", 0, 3, shape=2)
        pm.Normal("seen", a, 0.1, observed=9.0)
        pm.Normal("y", x**2 - a, 0.3, observed=np.zeros(2))
        idata = run([RejectionIndependenceMH([x]), pm.Slice([a])], tune=600)
    for chain in values(idata, "x"):
        assert_mean(chain[None, :, 0] > 0, 0.5)
        assert_mean(chain[None, :, 0] * chain[None, :, 1] > 0, 0.5)


@pytest.mark.parametrize("is_drawn_ahead", [False, True])
def test_a_block_of_labels_is_drawn_under_the_others_present_values(is_drawn_ahead, monkeypatch):
    if is_drawn_ahead:
        monkeypatch.setattr(States, "reads_model", False)
    rng = np.random.default_rng(0)
    y = rng.normal(rng.choice([0, 2.0], 30))
    with pm.Model():
        labels = pm.Bernoulli("k", 0.5, shape=30)
        pm.Normal("y", pm.Normal("shift", 2, 1) * labels, 1, observed=y)
        step = RejectionIndependenceMH([labels], rng=1)
    assert "States" in repr(step.envelope)
    step.stop_tuning()
    scores, moved = [], []
    for shift in [1.0, 3.0] * 400:
        p = special.expit(shift * y - shift**2 / 2)
        exact = (rng.random(30) < p).astype("int64")
        ends = step.step({"shift": np.array(shift), "k": exact})[0]["k"]
        scores.append((ends - p).sum() / np.sqrt(p @ (1 - p)))
        moved.append((ends != exact).any())
    assert np.mean(moved) > 0.2
    # Exact draws went in, so each score is standard.
    worst = np.abs(np.reshape(scores, (400, 2)).sum(axis=0)).max() / np.sqrt(400)
    assert (worst > SIGMAS) == is_drawn_ahead


def correlated_normals(rng, b):
    root = np.linalg.cholesky(0.6 ** np.abs(np.subtract.outer(range(6), range(6))))
    pm.MvNormal("a", pm.Normal("b") * np.arange(6), chol=root)
    return {"a": b[:, None] * np.arange(6) + rng.normal(size=(len(b), 6)) @ root.T}


def groups_under_a_scale(rng, b):
    pm.Logistic("a", 0, pm.math.exp(pm.Normal("b") / 2), shape=30)
    return {"a": rng.logistic(0, np.exp(b / 2)[:, None], (len(b), 30))}


def a_walk_with_drift(rng, b):
    pm.GaussianRandomWalk("a", pm.Normal("b") / 5, 1, init_dist=pm.Normal.dist(), shape=30)
    steps = rng.normal(b[:, None] / 5 * (np.arange(30) > 0))
    return {"a": steps.cumsum(axis=1)}


def reals_and_counts(rng, b):
    pm.Poisson("k", pm.math.exp(pm.Normal("a", pm.Normal("b") / 2, 0.5, shape=2)))
    a = rng.normal(b[:, None] / 2, 0.5, (len(b), 2))
    return {"a": a, "k": rng.poisson(np.exp(a))}


@pytest.mark.parametrize(
    "block",
    [
        correlated_normals,
        groups_under_a_scale,
        pytest.param(a_walk_with_drift, marks=pytest.mark.slow),
        reals_and_counts,
    ],
)
def test_a_tuned_block_of_many_coordinates_is_invariant(block):
    rng = np.random.default_rng(0)
    b = rng.normal(size=1000)
    with pm.Model() as model:
        own = block(rng, b)
        step = RejectionIndependenceMH([model[name] for name in own], rng=1)
    exact = {"b": b} | own
    for i in range(120):
        step.step({name: draws[-i, ...].copy() for name, draws in exact.items()})
    assert invariance_p_value(step, exact, transitions=2) > ALPHA
