"""What parts a lead from the draws, and the posterior beyond it."""

import numpy as np
import pymc as pm
import pytest

from pymc_rdim.check.territory import Territory
from pymc_rdim.exact.moves import Walkers
from tests.support import posterior_of


@pytest.fixture(scope="module")
def territory():
    """Draws of a count, a heavy tail, and the left one of two modes."""
    with pm.Model() as model:
        pm.Poisson("count", 2)
        pm.StudentT("tail", 2)
        pm.NormalMixture("modes", [0.9, 0.1], [-3, 3], 0.3)
    posterior, rng = posterior_of(model), np.random.default_rng(0)
    x = np.column_stack([rng.poisson(2, 256), rng.standard_t(2, 256), rng.normal(-3, 0.3, 256)])
    draws = Walkers.at(posterior, posterior.space.dequantised(x, rng))
    return Territory(posterior, draws.take(slice(128)), draws.take(slice(128, None)))


def is_possible(barrier, territory, rows):
    return np.isfinite(barrier.beyond(territory.posterior).log_density(np.array(rows))).tolist()


def test_a_second_mode_lies_across_a_valley_and_a_tail_does_not(territory):
    assert territory.valley(np.array([2, 200.0, -3])) is None
    valley = territory.valley(np.array([2, 0, 3.0]))
    assert is_possible(valley, territory, [[2, 0, -2.0], [2, 0, 2.0]]) == [False, True]


def test_a_rare_integer_keeps_its_own_value_and_those_beyond(territory):
    assert territory.rare_integer(np.array([3.2, 200, 3])) is None
    rare = territory.rare_integer(np.array([9.3, 0, -3]))
    rows = [[count, 0, -3] for count in (8.4, 8.6, 12)]
    assert is_possible(rare, territory, rows) == [False, True, True]
