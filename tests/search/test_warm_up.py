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
        x = pm.Normal("x", shape=SIZE)
        pm.Normal("y", x[0] ** 2 + (x[1] - x[0] ** 3) ** 2, 0.01, observed=1.0)
        pm.Potential("gap", -1e4 * pm.math.exp(-10 * x[0] ** 2))
    rng = np.random.default_rng(0)
    x = rng.normal(size=(32, SIZE))
    x[:, :2] = rng.choice([-1, 1], (32, 1))
    monkeypatch.setattr(warm_up, "LEAST_GRADIENTS", np.inf)
    assert contender_for(model, x).warmed(rng).time > HOPELESS_TIME
    assert len(windows) < warm_up.MOST_WINDOWS / 2


@pytest.mark.parametrize("has_cliff", [True, False])
def test_the_step_is_cut_only_after_divergences(windows, has_cliff):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        x = pm.Normal("x", shape=SIZE)
        pm.Potential("cliff", -pm.math.exp(200 * (x[0] - (1.5 if has_cliff else 50))))
    x = rng.normal(size=(32, SIZE)).clip(max=1.4)
    warmed = contender_for(model, x).warmed(rng)
    assert warmed.has_diverged == has_cliff
    assert (warmed.move.step_size < windows[-1].step_size) == has_cliff
