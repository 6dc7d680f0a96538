"""A gradient is right, or is said to be missing; a split is offered only if it has one."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

import pymc_rdim
from pymc_rdim.backend import gradient as backend_gradient
from pymc_rdim.backend import program
from pymc_rdim.backend.arrays import operations
from pymc_rdim.model.structure import GraphSplit, Pieces, splits
from pymc_rdim.model.target import Target
from tests.support import assert_evidence, drive

FALLBACK = "PyMC's own function is used"


def target_of(make):
    with pm.Model() as model:
        make()
    return Target(model, model.value_vars)


def assert_matches_differences(target, step=1e-5):
    x = np.random.default_rng(0).normal(0, 0.5, (2, target.space.size))
    shifts = step * np.eye(target.space.size)
    with np.errstate(all="ignore"):
        differences = [target.log_density(x + h) - target.log_density(x - h) for h in shifts]
        gradient = target.value_and_gradient(x)[1]
    np.testing.assert_allclose(gradient, np.transpose(differences) / (2 * step), 1e-4, 1e-6)


def positive():
    return pm.LogNormal("m"), pm.LogNormal("a")


SPECIAL = {
    "hurdle": lambda: pm.HurdleNegativeBinomial("y", 0.6, *positive(), observed=[0, 1, 3, 0, 2]),
    "truncated beta": lambda: pm.Truncated(
        "y", pm.Beta.dist(*positive()), 0.1, 0.8, observed=[0.2, 0.7]
    ),
    "hypergeometric": lambda: pm.Potential("p", pt.hyp2f1(1 + pm.Normal("x") ** 2, 2, 3, 0.3)),
}


@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions_whose_derivatives_are_loops(name, caplog):
    assert_matches_differences(target_of(SPECIAL[name]))
    assert FALLBACK not in caplog.text


def broken(*args):
    raise AttributeError("a fault of the back end")


# Only the gradient of sin needs cos.
FAULTS = {
    "building": lambda patch: patch.setattr(backend_gradient, "_without_broadcasts", broken),
    "running": lambda patch: patch.setitem(operations._SCALAR, "Cos", broken),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_pytensors_gradient_takes_over_from_one_that_fails(fault, monkeypatch, caplog):
    FAULTS[fault](monkeypatch)
    target = target_of(lambda: pm.Normal("y", pt.sin(pm.Normal("x", shape=2)), observed=[1, 0]))
    assert_matches_differences(target)
    assert caplog.text.count(FALLBACK) == 1


class Doubled(Op):
    """An Op of the user's, with a gradient of its own, that is undefined below zero."""

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        assert np.all(inputs[0] >= 0)
        outputs[0][0] = np.array(2 * inputs[0])

    def L_op(self, inputs, outputs, cotangents):
        return [2 * cotangents[0]]


class Unwritten(Doubled):
    def perform(self, node, inputs, outputs):
        raise NotImplementedError


class WithUnwrittenGradient(Doubled):
    def L_op(self, inputs, outputs, cotangents):
        return [Unwritten()(cotangents[0])]


class WithoutGradient(Op):
    make_node, perform = Doubled.make_node, Doubled.perform


def test_a_users_gradient_is_used_and_counted_where_the_prior_allows():
    with pm.Model() as model:
        x, k = pm.Exponential("x", 1, default_transform=None), pm.Bernoulli("k", 0.5)
        pm.Potential("p", -(Doubled()(x) ** 2) * (1 + k))
    target = Target(model, model.value_vars)
    assert target.has_gradient
    before = target.evaluations
    logp, gradient = target.value_and_gradient(np.array([[2.0, 1], [-1, 0], [np.nan, 0], [1, 5]]))
    np.testing.assert_allclose(logp, [np.log(0.5) - 34, -np.inf, -np.inf, -np.inf])
    np.testing.assert_allclose(gradient, [[-33, 0], [0, 0], [0, 0], [0, 0]])
    assert target.evaluations == before + 1


OPAQUE = {
    "black box": lambda x: pymc_rdim.black_box(np.cos, x),
    "wrap_py": lambda x: wrap_py([pt.dvector], [pt.dvector])(lambda x: np.cos(x))(x),
    "Op": lambda x: WithoutGradient()(x**2),
}


@pytest.mark.parametrize("name", OPAQUE)
def test_code_without_a_gradient_gives_none_and_no_split(name, caplog):
    target = target_of(lambda: pm.Normal("y", OPAQUE[name](pm.Normal("x", shape=61))))
    assert target.value_and_gradient(np.zeros((1, 61))) is None
    assert splits(target, 40) == []
    assert FALLBACK not in caplog.text


@pytest.mark.filterwarnings("ignore:Numba will use object mode")
def test_a_gradient_that_nobody_can_run_is_none():
    target = target_of(lambda: pm.Potential("p", -WithUnwrittenGradient()(pm.HalfNormal("x"))))
    assert target.value_and_gradient(np.zeros((1, 1))) is None


def field():
    level = pymc_rdim.black_box(np.tanh, pm.Normal("r"))
    walk = pm.GaussianRandomWalk("x", sigma=0.3, init_dist=pm.Normal.dist(), shape=40)
    exposure = pm.Data("exposure", np.linspace(1, 2, 40))
    pm.Poisson("y", exposure * pt.exp(level + walk), observed=pm.Data("n", np.arange(40) % 3))


def test_a_field_that_needs_paths_is_not_offered_without_the_whole_gradient():
    assert splits(target_of(field), 40) == []


@pytest.mark.filterwarnings("ignore:Numba will use object mode")
@pytest.mark.parametrize("fallback", ["none", "of the target", "of these programs"])
def test_splits_and_pieces_agree_with_the_density(fallback, monkeypatch):
    target = target_of(field)
    x = np.random.default_rng(0).normal(0, 0.3, (3, 41))
    logp, step = target.log_density(x), 1e-6 * np.eye(41)[7]
    slope = (target.log_density(x + step) - target.log_density(x - step)) / 2e-6
    if fallback == "of the target":
        target.fall_back("This is a test.")
    elif fallback == "of these programs":
        monkeypatch.setattr(program, "with_batch_ops", None)
    np.testing.assert_allclose(Pieces(target)(x).sum(axis=1), logp, rtol=1e-6)
    split = GraphSplit(target, np.array([0]))
    slopes = split.slopes(x[:, :1], x[:, 1:], lambda u: split.scores(x[:, :1], u))
    np.testing.assert_allclose(slopes[:, 6], slope, rtol=1e-5)


def test_a_black_box_of_many_coordinates_is_sampled():
    with pm.Model():
        x = pm.Normal("x", 0, 2, shape=61)
        pm.Potential("y", pymc_rdim.black_box(lambda x: -((x - 1) ** 2).sum(), x))
        assert_evidence(drive(draws=200), -61 * (np.log(3) + 1 / 9))
