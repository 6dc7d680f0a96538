"""The warm-up of local moves: when it ends, and what it hands over."""

import numpy as np
import pymc as pm
import pytest

from pymc_rdim.budgets import HOPELESS_TIME
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.search.walkers import warm_up
from pymc_rdim.search.walkers.warm_up import Contender
from tests.support import posterior_of

SIZE = 16


@pytest.fixture(autouse=True)
def windows(monkeypatch):
    """The move of each window that is run."""
    moves, run_window = [], warm_up._Warming.run_window

    def counted(self, rng):
        x = run_window(self, rng)
        moves.append(self.move)
        return x

    monkeypatch.setattr(warm_up._Warming, "run_window", counted)
    with np.errstate(all="ignore"):
        yield moves


def contender_for(model, x):
    posterior = posterior_of(model)
    return Contender(posterior, Walkers.at(posterior, x))


def test_one_that_is_losing_stops_and_later_goes_on_where_it_was(windows):
    with pm.Model() as model:
        pm.Logistic("x", shape=SIZE)
    x = np.random.default_rng(0).logistic(size=(32, SIZE))
    whole = contender_for(model, x).warmed(np.random.default_rng(1))
    windows.clear()
    contender, rng = contender_for(model, x), np.random.default_rng(1)
    assert contender.warmed(rng, limit=0.1).price > 0.1 and len(windows) == 2
    np.testing.assert_array_equal(contender.warmed(rng).walkers.x, whole.walkers.x)


def test_walkers_in_separate_modes_are_given_up_before_the_budget_ends(windows, monkeypatch):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", 0, 10, shape=SIZE).sum() ** 2, 1, observed=1e4)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(32, SIZE))
    x += rng.choice([-100, 100], (32, 1)) / SIZE - x.mean(axis=1, keepdims=True)
    monkeypatch.setattr(warm_up, "LEAST_GRADIENTS", np.inf)
    assert contender_for(model, x).warmed(rng).time > HOPELESS_TIME
    assert len(windows) < warm_up.MOST_WINDOWS / 2


@pytest.mark.parametrize("has_neck", [True, False])
def test_the_step_is_cut_only_after_divergences(windows, has_neck):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        log_scale = pm.Normal("log_scale", 0, 3)
        pm.Normal("x", 0, pm.math.exp(log_scale * has_neck), shape=SIZE)
    first = rng.normal(0, 3, (32, 1))
    x = np.hstack([first, np.exp(first * has_neck) * rng.normal(size=(32, SIZE))])
    warmed = contender_for(model, x).warmed(rng)
    assert warmed.has_diverged == has_neck
    assert (warmed.move.step_size < windows[-1].step_size) == has_neck
