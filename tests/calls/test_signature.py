"""One black box that broadcasts over subjects."""

from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pymc as pm
import pytest

from pymc_rdim import LikelihoodError, ModelError, RejectionIndependenceMH, black_box
from pymc_rdim.model.target import Target
from tests.support import assert_mean, drive, run, values

TIMES, DOSES = np.array([0.0, 1.0, 2.0]), np.array([1.0, 2.0])
Y = np.array([[0.5, 1.0, 2.0], [-1.0, 0.0, 0.5]])


class Line:
    def __init__(self):
        self.seen = []

    def __call__(self, own, dose):
        self.seen += list(np.c_[np.reshape(own, (-1, 2)), np.ravel(dose)])
        return np.asarray(dose)[..., None] * (own[..., :1] + own[..., 1:] * TIMES)


def population(solve, doses=DOSES, **options):
    with pm.Model() as model:
        own = pm.Normal("own", shape=(2, 2))
        curves = black_box(solve, own, doses, **{"signature": "(k), () -> (t)"} | options)
        pm.Normal("y", pm.Deterministic("curves", curves), observed=Y)
    return model


def log_density(model, x):
    return Target(model, model.value_vars).log_density(np.array(x, float))


def test_the_posterior_is_right_however_the_calls_are_made(tmp_path):
    idata = drive(population(Line()), 200)
    design = DOSES[1] * np.c_[np.ones(3), TIMES]
    known = np.linalg.solve(design.T @ design + np.eye(2), design.T @ Y[1])
    assert_mean(values(idata, "own")[..., 1, 1], known[1])
    with ProcessPoolExecutor(2) as pool:
        model, path = population(Line(), vectorized=True, shape=3), tmp_path / "run.db"
        batched = drive(model, 200, executor=pool, checkpoint=path)
    resumed = drive(population(solve := Line()), 200, checkpoint=path)
    for other in (batched, resumed):
        np.testing.assert_allclose(values(other, "curves"), values(idata, "curves"))
    assert len(solve.seen) < 0.02 * idata.sample_stats.attrs["evaluations"]


def test_each_element_is_one_remembered_call():
    model = population(solve := Line(), shape=3)
    assert model["curves"].type.shape == (2, 3)
    log_density(model, [[0, 1, 2, 3], [0, 1, 4, 5], [6, 7, 4, 5]])
    assert sorted(map(list, solve.seen)) == [[0, 1, 1], [2, 3, 2], [4, 5, 2], [6, 7, 1]]


def test_pymcs_trace_repeats_no_call():
    with population(solve := Line()):
        step = RejectionIndependenceMH()
        solve.seen.clear()
        idata = run(step, 200, tune=20, chains=1)
    assert len(solve.seen) - len(np.unique(solve.seen, axis=0)) < 20
    own = values(idata, "own")[0, -1]
    np.testing.assert_allclose(values(idata, "curves")[0, -1], Line()(own, DOSES))


@pytest.mark.parametrize("signature", ["(k),(k)->()", "(2),(2)->()"])
def test_several_axes_broadcast_as_in_numpy(signature):
    data = np.arange(6.0).reshape(3, 1, 2)
    with pm.Model() as model:
        dots = black_box(
            np.dot, pm.Flat("x", shape=(4, 2)), pm.Data("d", data), signature=signature
        )
        pm.Potential("p", dots * np.arange(12).reshape(3, 4))
    x = np.random.default_rng(0).normal(size=(5, 4, 2))
    known = (np.vecdot(x[:, None], data) * np.arange(12).reshape(3, 4)).sum(axis=(1, 2))
    np.testing.assert_allclose(log_density(model, x.reshape(5, 8)), known)


def test_a_failure_names_its_point():
    model = population(lambda own, dose: np.full(3, 1 / int(own[0] != 7)))
    with pytest.raises(LikelihoodError, match=r"own=\[\[?4"):
        log_density(model, [[0, 1, 2, 3], [4, 5, 7, 3], [0, 0, 0, 0], [1, 1, 1, 1]])


@pytest.mark.parametrize(
    "options",
    [
        {"signature": "(k)->(t)"},
        {"signature": "(k),()->(t),(t)"},
        {"signature": "k,->t"},
        {"signature": "(a,b,c),()->(t)"},
        {"signature": "(3),()->(t)"},
        {"signature": "(k),()->(t,u)"},
        {"shape": (2, 3)},
        {"doses": np.ones(3)},
    ],
)
def test_what_does_not_fit_the_signature_is_refused(options):
    with pytest.raises(ModelError, match="signature="):
        population(Line(), **options)
