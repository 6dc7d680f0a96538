"""The user's code is called only where the prior allows, and no more often than the budget."""

from contextlib import suppress

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py

import pymc_rdim
from pymc_rdim import BudgetError, black_box
from pymc_rdim.backend import program
from pymc_rdim.model.structure import Pieces, splits
from pymc_rdim.model.target import Target
from tests.support import drive

SUBJECTS = 6
Y = np.sin(np.arange(70.0))


class Counted:
    """Wraps functions, which must never see a number that is not positive, and counts calls."""

    def __init__(self):
        self.calls = self.forbidden = 0

    def __call__(self, function):
        def counted(value):
            self.calls += 1
            self.forbidden += np.any(value <= 0)
            return function(value)

        return counted


def rate(**options):
    return pm.Gamma("rate", 2, 2, default_transform=None, **options)


def walk():
    return pm.GaussianRandomWalk("x", sigma=0.3, init_dist=pm.Normal.dist(), shape=70)


def gaussian_field(counted):
    pm.Normal("y", black_box(counted(np.sqrt), rate()) + walk(), 1, observed=Y)


def field_of_counts(counted):
    dispersion = wrap_py([pt.dscalar], [pt.dscalar])(counted(lambda r: np.array(5 + r)))
    pm.NegativeBinomial("y", pt.exp(walk()), dispersion(rate()), observed=np.rint(2 + Y))


def groups(counted):
    effects = pm.StudentT("effects", 4, shape=70)
    pm.StudentT("y", 4, mu=effects + black_box(counted(np.log), rate()), observed=Y)


def states(counted):
    means = black_box(counted(lambda r: np.array([-r, r])), rate())
    pm.Normal("y", means[pm.Bernoulli("z", 0.5, shape=70)], 0.5, observed=Y)


def population(counted):
    curves = black_box(counted(np.sqrt), rate(shape=SUBJECTS), signature="()->()")
    pm.Normal("y", curves, 0.3, observed=1 + Y[:SUBJECTS] / 2)


def deterministic(counted):
    r = rate(shape=3)
    pm.Potential("p", black_box(counted(lambda r: -r.sum()), r))
    pm.Deterministic("d", black_box(counted(np.sqrt), 2 * r, shape=3))


def inside_a_prior(counted):
    centre = black_box(counted(lambda r: np.array([-r, r])), rate())
    pm.NormalMixture("x", [0.5, 0.5], centre, 1, shape=3)


@pytest.mark.parametrize(
    "make, budget",
    [
        (gaussian_field, 300),
        (field_of_counts, 300),
        (groups, 300),
        (states, 300),
        (population, 1500),
        (deterministic, 5000),
        (inside_a_prior, 150),
    ],
)
def test_calls_never_pass_the_budget(make, budget):
    counted = Counted()
    with pm.Model(), suppress(BudgetError):
        make(counted)
        drive(max_evaluations=budget)
    per_point = SUBJECTS if make is population else 1
    assert 0 < counted.calls <= per_point * budget + 1
    assert not counted.forbidden


@pytest.mark.filterwarnings("ignore:Numba will use object mode")
def test_pymcs_own_function_is_held_to_the_budget_too(monkeypatch):
    monkeypatch.setattr(program, "with_batch_ops", None)
    counted = Counted()
    target = target_of(gaussian_field, counted)
    target.budget, x = 7, np.ones((4, 71)) * [[1], [-1], [2], [2]]
    with pytest.raises(BudgetError):
        for evaluate in (target.log_density, Pieces(target), target.in_pymc.log_density):
            evaluate(x)
    assert counted.calls - 1 <= target.evaluations <= 7
    assert not counted.forbidden


def target_of(make, counted):
    with pm.Model() as model:
        make(counted)
    return Target(model, model.value_vars)


def test_a_split_pays_once_for_each_new_argument():
    counted = Counted()
    target = target_of(gaussian_field, counted)
    (split,), before = splits(target, 40), counted.calls
    rates, latent = np.array([[2.0], [3], [2], [-1]]), np.random.default_rng(0).random((4, 70))
    for _ in range(2):
        slopes = split.slopes(rates, latent, None)
        assert target.evaluations == counted.calls - before == 2
    np.testing.assert_array_equal(np.isnan(slopes).all(axis=1), [False, False, False, True])


def test_one_impossible_element_leaves_the_other_pieces_finite():
    counted = Counted()
    pieces = Pieces(target_of(population, counted))(np.array([[-1.0, 1, 1, 1, 1, 1]]))
    assert np.count_nonzero(~np.isfinite(pieces)) == 1
    assert not counted.forbidden


def test_an_involutive_step_asks_the_prior_first():
    counted = Counted()
    with pm.Model():
        population(counted)
        step = pymc_rdim.InvolutiveRandomWalk(scaling=0.5)
        pm.sample(50, tune=0, chains=1, step=step, progressbar=False, random_seed=0)
    assert counted.calls > SUBJECTS and not counted.forbidden
