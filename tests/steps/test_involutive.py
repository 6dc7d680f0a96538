import moves
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.graph.traversal import toposort
from scipy import stats

from benchmarks.judging import smallest_ess
from pymc_rdim import InvolutiveMH, InvolutiveRandomWalk, ModelError, black_box, diagnose
from pymc_rdim.backend.graph import prepare
from pymc_rdim.backend.program import Program
from pymc_rdim.calls.evaluator import Evaluator
from pymc_rdim.exact.kernels import involutive
from pymc_rdim.involutions.jacobian import log_jacobian
from tests.support import (
    ALPHA,
    Recorder,
    assert_mean,
    invariance_p_value,
    normal_model,
    run,
    simulator_model,
    values,
)

COUNT = 40_000


def exact_reversible_jump(rng):
    two = (rng.random(COUNT) < moves.probability_of_two_means()).astype("int64")
    sums = np.where(two[:, None], np.bincount(moves.GROUP, moves.Y), [moves.Y.sum(), 0])
    precision = 0.25 + np.where(two[:, None], [4, 4], [8, 0])
    return {"two": two, "mean": rng.normal(sums / precision, precision**-0.5)}


EXACT = {
    "scaling": lambda rng: {"x": rng.gamma(3, 0.5, COUNT)},
    "mode_jump": lambda rng: {
        "x": np.where(
            rng.random(COUNT) < 0.3, rng.normal(-10, 0.5, COUNT), rng.normal(10, 2, COUNT)
        )
    },
    "langevin": lambda rng: {"x": rng.multivariate_normal([0, 0], moves.COVARIANCE, COUNT)},
    "reversible_jump": exact_reversible_jump,
}
FAULTS = {
    "jacobian dropped": lambda new, drawn, jacobian: new - drawn,
    "q(z') in the denominator": lambda new, drawn, jacobian: jacobian,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        *((name, None) for name in EXACT),
        *((name, "jacobian dropped") for name in ("scaling", "mode_jump", "reversible_jump")),
        *(
            (name, "q(z') in the denominator")
            for name in ("scaling", "langevin", "reversible_jump")
        ),
    ],
)
def test_invariance_of_each_shipped_move(name, fault, monkeypatch):
    if fault:
        monkeypatch.setattr(involutive, "log_correction", FAULTS[fault])
    model, move = getattr(moves, name)()
    step = InvolutiveMH(model=model, rng=1, **move)
    exact = {
        key: draws[: COUNT // 4] for key, draws in EXACT[name](np.random.default_rng(0)).items()
    }
    assert (invariance_p_value(step, exact, transitions=5) > ALPHA) == (fault is None)


@pytest.mark.parametrize("is_correct", [True, False])
def test_invariance_of_the_walk_on_reals_and_integers(is_correct, monkeypatch):
    if not is_correct:
        monkeypatch.setattr(involutive, "random_walk", lambda x, z: (x + pt.maximum(z, -1), -z))
    with pm.Model():
        pm.Normal("x", pm.Poisson("k", 5), 2)
        step = InvolutiveRandomWalk(cov=[[9, 8], [8, 16]], rng=1)
    rng = np.random.default_rng(0)
    k = rng.poisson(5, 4000)
    assert (
        invariance_p_value(step, {"k": k, "x": rng.normal(k, 2)}, transitions=5) > ALPHA
    ) == is_correct


ROTATION = np.random.default_rng(0).normal(size=(5, 5))
MAPS = {
    "constant": (lambda x, z: (pt.dot(ROTATION, x) + z, -2 * z), False),
    "elementwise": (lambda x, z: (x * pt.exp(z), pt.sinh(z) + x**2), False),
    "triangular": (lambda x, z: (x * pt.exp(z[0]), -z), False),
    "permuted": (lambda x, z: (z[::-1] ** 3, pt.exp(x)), False),
    "coupled on one branch": (
        lambda x, z: (pt.switch(x[0] > 1, x + pt.roll(x, 1) ** 2, x), z),
        True,
    ),
    "dense": (lambda x, z: (x * (1 + x @ z), z + x.sum()), True),
}


@pytest.mark.parametrize("name", MAPS)
def test_the_jacobian_matches_finite_differences(name):
    function, is_dense = MAPS[name]
    inputs = [pt.vector(shape=(5,)), pt.vector(shape=(5,))]
    outputs = prepare(function(*inputs), {})
    graph = log_jacobian(inputs, outputs)
    assert any("det" in str(node.op).lower() for node in toposort([graph])) == is_dense
    forward, derived = (Program(inputs, graphs, Evaluator()) for graphs in (outputs, [graph]))
    for point in np.random.default_rng(1).normal(0.5, 1, (6, 10)):
        up, down = (
            np.hstack(forward(np.split(point + h * np.eye(10), 2, axis=1))) for h in (1e-6, -1e-6)
        )
        expected = np.linalg.slogdet((up - down) / 2e-6)[1]
        assert derived(np.split(point[None], 2, axis=1))[0][0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("involution", "options", "message"),
    [
        (lambda s, z: ({"x": s["x"] + z}, z), {}, r"not an involution: from x=.*, z=.*twice gives"),
        (lambda s, z: ({"x": z}, z), {}, r"singular at x="),
        (
            lambda s, z: ({"x": pt.stack([s["x"], z])}, -z),
            {},
            r"shape of 'x' from \(\) to \(2,\), at x=",
        ),
        (lambda s, z: ({"x": s["x"].astype("int64")}, -z), {}, "dtype of 'x'"),
        (lambda s, z: ({"x": s["w"]}, -z), {}, r"keys are \['x'\]"),
        (lambda s, z: s["x"] + z, {}, r"must return \(new_state, new_z\)"),
        (
            lambda s, z: ({"x": s["x"] * pt.exp(z)}, -z),
            {"log_jac_det": 0},
            "log_jac_det is 0 at x=",
        ),
        (lambda s, z: ({"x": black_box(np.add, s["x"], z, shape=())}, -z), {}, "Pass log_jac_det"),
    ],
)
def test_bad_moves_are_refused(involution, options, message):
    with normal_model()[0], pytest.raises(ModelError, match=message):
        InvolutiveMH(involution=involution, auxiliary=pm.Normal.dist(), **options)


def test_a_map_that_reverses_in_part_stays_exact():
    def involution(state, z):
        return {"x": state["x"] + z * pt.switch(state["x"] > 1, 2, 1)}, -z

    with pm.Model():
        pm.Normal("x")
        step = InvolutiveMH(
            involution=involution, auxiliary=pm.Normal.dist(), log_jac_det=lambda state, z: 0, rng=1
        )
        idata = run(step)
    assert (
        invariance_p_value(step, {"x": np.random.default_rng(0).normal(size=6000)}, transitions=10)
        > ALPHA
    )
    irreversible = values(idata, "involutive_irreversible")
    assert (
        irreversible.mean() > 0.02 and not values(idata, "involutive_accepted")[irreversible].any()
    )


def test_a_discrete_auxiliary_moves_a_discrete_variable():
    with pm.Model():
        pm.Poisson("k", 3)
        step = InvolutiveMH(
            involution=lambda s, up: ({"k": s["k"] + 2 * up - 1}, 1 - up),
            auxiliary=pm.Bernoulli.dist(0.7),
        )
        assert_mean(values(run(step, 4000), "k"), 3)


def test_one_evaluation_a_step_and_none_outside_the_prior():
    likelihood = Recorder()
    with pm.Model():
        pm.Potential(
            "p", black_box(likelihood, pm.Uniform("x", 0, 5, default_transform=None), shape=())
        )
        step = InvolutiveRandomWalk(scaling=0.5)
        run(step, 500, tune=0, chains=1)
    assert 350 < len(likelihood.seen) < 500
    assert min(likelihood.seen) >= 0


def test_the_cache_follows_other_steps():
    with pm.Model():
        a = pm.Normal("a")
        b = pm.Normal("b", a, 0.7)
        idata = run([InvolutiveRandomWalk([a]), pm.Slice([b])], 3000)
    assert_mean(values(idata, "a") * values(idata, "b"), 1)


def test_the_walk_learns_scale_and_correlation_then_freezes():
    covariance = np.array([[1e-6, 0.99], [0.99, 1e6]])
    with pm.Model():
        pm.MvNormal("y", pm.Flat("x", shape=2), covariance, observed=[3.0, 2e4])
        idata = run(InvolutiveRandomWalk(), 4000)
    assert_mean(values(idata, "x")[..., 1], 2e4)
    assert 8000 / smallest_ess(idata, ["x"]) < 5 * 2
    assert not np.ptp(values(idata, "involutive_scaling"), axis=1).any()


def test_the_walk_weighs_separate_modes():
    model, _ = moves.mode_jump()
    assert_mean(values(run(InvolutiveRandomWalk(model=model), 4000, model=model), "x") > 0, 0.7)


def test_a_fixed_scale_accepts_at_its_known_rate():
    with pm.Model():
        pm.Normal("x")
        idata = run(InvolutiveRandomWalk(scaling=5), 4000)
        assert not diagnose(run(InvolutiveRandomWalk(scaling=5000))).ok
    assert_mean(values(idata, "involutive_acceptance_probability"), 2 / np.pi * np.arctan(2 / 5))


@pytest.mark.parametrize(
    "options",
    [
        {"scaling": -1},
        {"scaling": [1, 2, 3]},
        {"cov": np.eye(3)},
        {"cov": [[1, 2], [2, 1]]},
        {"cov": [1, np.nan]},
    ],
)
def test_bad_scales_are_refused(options):
    with simulator_model(stats.norm.logpdf), pytest.raises(ValueError, match=next(iter(options))):
        InvolutiveRandomWalk(**options)
