"""Models that PyMC evaluates without trouble, and that a batch can get wrong."""

import tracemalloc

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.sparse
from pytensor.ifelse import ifelse
from scipy import stats

import pymc_rdim
from pymc_rdim.model.priors.rough_prior import rough_prior
from pymc_rdim.model.recorded import Recorded
from pymc_rdim.model.target import Target

TABLE = np.log([0.3, 0.7])


def log_density(model, rows):
    target = Target(model, model.value_vars)
    with np.errstate(all="ignore"):
        logp = target.log_density(np.array(rows, dtype=float))
    assert target.fault is None
    return logp


def test_a_determinant_does_not_underflow():
    with pm.Model() as model:
        pm.Potential("p", pt.linalg.slogdet(pm.Flat("s") * (np.eye(120) + 0.2))[1])
    logp, gradient = Target(model, model.value_vars).value_and_gradient(np.array([[1e-4]]))
    np.testing.assert_allclose([logp[0], gradient[0, 0]], [120 * np.log(1e-4) + np.log(25), 1.2e6])


def test_complex_numbers_keep_their_imaginary_part():
    with pm.Model() as model:
        z = 3 + 1j * pm.Flat("x")
        pm.Potential("p", pt.abs(z) + pt.imag(z))
    np.testing.assert_allclose(log_density(model, [[4], [0]]), [9, 3])


def test_a_branch_runs_only_on_its_own_rows():
    with pm.Model() as model:
        k, v = pm.DiscreteUniform("k", 0, 9), pm.Flat("v", shape=2)
        pm.Potential("p", ifelse(k < 2, v[k], -v[0]))
    logp = log_density(model, [[7, 5, 6], [1, 5, 6], [2, 4, 6], [0, 3, 6]])
    np.testing.assert_allclose(logp + np.log(10), [-5, 6, -4, 3], rtol=1e-6)


@pytest.mark.parametrize("is_constant", [True, False])
def test_car_sums_a_scalar(is_constant):
    with pm.Model() as model:
        tau = 2.0 if is_constant else pm.Flat("tau", initval=1.0)
        pm.CAR("x", np.zeros(2), 1 - np.eye(2), alpha=0.5, tau=tau)
    rows = np.array([[2.0, 0, 0], [2, 1, 1]])[:, is_constant:]
    np.testing.assert_allclose(log_density(model, rows), np.log(3) / 2 - np.arange(2), rtol=1e-6)


def test_sparse_data_can_change():
    matrix = pytensor.shared(scipy.sparse.csr_matrix(np.eye(2)))
    with pm.Model() as model:
        pm.Potential("p", pytensor.sparse.structured_dot(matrix, pm.Flat("b", shape=(2, 1))))
    target = Target(model, model.value_vars)
    assert not target.is_stale()
    matrix.set_value(scipy.sparse.csr_matrix(1 - np.eye(2)))
    assert target.is_stale()


@pytest.mark.parametrize("name", ["1|group_sigma", "poly(x, 2)", "half", "floatX"])
def test_any_name(name):
    with pm.Model() as model:
        pm.Normal(name)
    np.testing.assert_allclose(log_density(model, [[1]]), stats.norm.logpdf(1))


def test_nested_deterministics_with_dims_are_batched(caplog):
    from pymc import dims

    with pm.Model(coords={"a": range(3)}) as model:
        inner = dims.Deterministic("inner", 2 * dims.Normal("b", dims="a"))
        dims.Normal("c", dims.Deterministic("outer", inner + 1), dims="a")
    target = Target(model, model.value_vars)
    np.testing.assert_allclose(Recorded(target)(np.arange(6.0)[None])["outer"], [[1, 3, 5]])
    assert "PyMC's own function" not in caplog.text


TABLES = {
    "plain": (lambda k: pt.as_tensor(TABLE)[k], 0),
    "offset": (lambda k: pt.as_tensor(TABLE)[k + 1], -1),
    "switched": (lambda k: pt.switch(pt.eq(k, 0), TABLE[0], pt.as_tensor(TABLE[1:])[k - 1]), 0),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_prior_has_no_mass_outside_its_table(name):
    logp, first = TABLES[name]
    with pm.Model() as model:
        pm.CustomDist("k", logp=logp, dtype="int64", initval=first)
    found = log_density(model, first + np.arange(-2, 4)[:, None])
    np.testing.assert_allclose(np.exp(found), [0, 0, 0.3, 0.7, 0, 0])


@pytest.mark.parametrize(
    "step", [pymc_rdim.RejectionIndependenceMH, pymc_rdim.InvolutiveRandomWalk]
)
def test_a_markov_chain_prior_is_sampled(step):
    from arviz_stats.base import array_stats

    moves = pt.log(np.array([[0.9, 0.1], [0.4, 0.6]]))

    def logp(k, like):
        return pt.as_tensor(TABLE)[k[0]] + moves[k[:-1], k[1:]].sum()

    with pm.Model():
        pm.CustomDist(
            "k", np.zeros(2), logp=logp, signature="(n)->(n)", dtype="int64", initval=[0, 0]
        )
        options = {"progressbar": False, "compute_convergence_checks": False, "random_seed": 0}
        k = pm.sample(2000, chains=2, cores=1, step=step(), **options).posterior["k"].to_numpy()
    assert set(k.ravel()) == {0, 1}
    last = k[..., 1].astype(float)
    assert abs(last.mean() - 0.45) < 4 * 0.5 / np.sqrt(array_stats.ess(last, method="mean"))


def test_a_long_prior_is_scanned_in_bounded_memory():
    with pm.Model() as model:
        pm.ZeroSumNormal("x", sigma=3, shape=20_000)
        pm.Normal("z", np.arange(20_000.0), 2, initval=np.zeros(20_000))
    target = Target(model, model.value_vars)
    tracemalloc.start()
    with np.errstate(all="ignore"):
        prior = rough_prior(target, target.space.flatten(target.point))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # Every probe of x at once would take 800 MB.
    assert peak < 200e6
    assert 2 < prior.scale[5000] < 5
    assert abs(prior.centre[20_010] - 10) < 2
