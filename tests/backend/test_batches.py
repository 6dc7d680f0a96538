"""The batched log density equals PyMC's own, row by row, and no distribution makes it loop."""

import tracemalloc

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor import ifelse
from pytensor.scan.utils import until

from pymc_rdim.model.target import Target

U = np.array([0.2, 0.5, 0.9])
K = np.array([0, 1, 3])
I3 = np.eye(3)
RING = np.ones((3, 3)) - I3


def distributions(m, s, p):
    """Return (class, parameters, observed) for a real m, a positive s and a probability p."""
    simplex, covariance = pt.special.softmax(m * U, axis=0), s * I3 + p
    location_scale = (
        "Normal",
        "Cauchy",
        "Laplace",
        "Logistic",
        "LogNormal",
        "Gumbel",
        "Moyal",
        "LogitNormal",
        "VonMises",
    )
    two_positive = (
        "Beta",
        "Kumaraswamy",
        "Gamma",
        "InverseGamma",
        "Weibull",
        "Wald",
        "Rice",
        "HalfStudentT",
    )
    one_positive = ("HalfNormal", "HalfCauchy", "Exponential", "ChiSquared")
    return [
        *((name, (m, s), U) for name in location_scale),
        *((name, (s, s + p), U) for name in two_positive),
        *((name, (s,), U) for name in one_positive),
        ("Uniform", (-s, 1 + s), U),
        ("Triangular", (-s, 1 + s, p), U),
        ("Pareto", (s, p / 10), U),
        ("TruncatedNormal", {"mu": m, "sigma": s, "lower": 0, "upper": 1 + p}, U),
        ("StudentT", {"nu": 1 + s, "mu": m, "sigma": p}, U),
        ("SkewNormal", {"mu": m, "sigma": s, "alpha": p}, U),
        ("SkewStudentT", {"a": s, "b": 1 + p, "mu": m, "sigma": 1}, U),
        ("ExGaussian", {"mu": m, "sigma": s, "nu": p}, U),
        ("AsymmetricLaplace", {"kappa": s, "mu": m, "b": p}, U),
        ("Bernoulli", {"logit_p": m * U}, K > 0),
        ("Binomial", {"n": 5, "logit_p": m * U}, K),
        ("BetaBinomial", {"n": 5, "alpha": s, "beta": p}, K),
        ("Poisson", (pt.exp(m * U),), K),
        ("NegativeBinomial", {"mu": s, "alpha": p}, K),
        ("Geometric", (p,), K + 1),
        ("DiscreteWeibull", (p, s), K),
        ("Categorical", {"logit_p": m * U}, K % 3),
        ("OrderedLogistic", {"eta": m * U, "cutpoints": pt.stack([-s, p])}, K % 3),
        ("OrderedProbit", {"eta": m * U, "cutpoints": pt.stack([-s, p])}, K % 3),
        ("ZeroInflatedPoisson", (p, s), K),
        ("ZeroInflatedBinomial", (p, 5, p), K),
        ("ZeroInflatedNegativeBinomial", (p, s, s), K),
        ("HurdlePoisson", (p, s), K),
        ("HurdleGamma", (p, s, s), K / 2),
        ("HurdleLogNormal", (p, m, s), K / 2),
        ("NormalMixture", {"w": simplex, "mu": m * U, "sigma": s}, U),
        ("Censored", {"dist": pm.Normal.dist(m, s), "lower": 0.2, "upper": 0.9}, U),
        ("Truncated", {"dist": pm.Gamma.dist(s, p), "lower": 0.1, "upper": 2}, U),
        ("MvNormal", {"mu": m * U, "cov": covariance}, [U, -U]),
        ("MvNormal", {"mu": m * U, "tau": covariance}, U),
        ("MvNormal", {"mu": m * U, "chol": pt.tril(covariance)}, U),
        ("MvStudentT", {"nu": s, "mu": m * U, "scale": covariance}, U),
        ("MatrixNormal", {"mu": m * I3, "rowcov": covariance, "colcov": I3}, RING),
        ("Dirichlet", (s * U,), U / U.sum()),
        ("Multinomial", (4, simplex), K),
        ("DirichletMultinomial", (4, s * U), K),
        ("StickBreakingWeights", (s, 2), U / U.sum()),
        ("ZeroSumNormal", {"sigma": s}, U - U.mean()),
        ("GaussianRandomWalk", {"mu": m, "sigma": s, "init_dist": pm.Normal.dist()}, U),
        ("AR", {"rho": pt.stack([p]), "sigma": s, "init_dist": pm.Normal.dist()}, U),
        ("GARCH11", {"omega": s, "alpha_1": p / 2, "beta_1": p / 3, "initial_vol": 1.0}, U),
    ]


def hyperparameters():
    return pm.Normal("m"), pm.Exponential("s", 1), pm.Beta("p", 2, 2)


def compare_with_pymc(model, spreads=(0.5, 2.0)):
    target = Target(model, model.value_vars)
    start = target.space.flatten(target.point)
    x = start + np.repeat(spreads, 8)[:, None] * np.random.default_rng(0).normal(
        size=(8 * len(spreads), len(start))
    )
    # PyTensor's own stabilising rewrites, with no compiler.
    mode = pytensor.compile.Mode("py", "fast_run").excluding("fusion", "inplace", "numba")
    with model, pytensor.config.change_flags(cxx=""), np.errstate(all="ignore"):
        scalar = model.compile_fn(
            model.logp(), mode=mode, inputs=model.value_vars, on_unused_input="ignore"
        )
        columns = dict(zip(target.space.names, target.space.split(x), strict=True))
        expected = [
            scalar({name: column[i] for name, column in columns.items()}) for i in range(len(x))
        ]
    assert np.isfinite(expected).any()
    # PyTensor's Python linker takes logs of small integers in half precision.
    np.testing.assert_allclose(
        np.fmax(target.log_density(x), -np.inf), np.fmax(expected, -np.inf), rtol=1e-6, atol=5e-3
    )
    assert target.fault is None
    row = np.nanargmax(expected)
    written, _ = target.crosscheck.as_written(target.space.split(x[row : row + 1]))
    assert written == pytest.approx(expected[row], rel=1e-6, abs=5e-3)
    return target


with pm.Model():
    NAMES = [entry[0] for entry in distributions(*hyperparameters())]


@pytest.mark.parametrize("index", range(len(NAMES)), ids=NAMES)
def test_every_likelihood(index):
    with pm.Model() as model:
        name, parameters, observed = distributions(*hyperparameters())[index]
        args, kwargs = ((), parameters) if isinstance(parameters, dict) else (parameters, {})
        getattr(pm, name)("y", *args, **kwargs, observed=np.array(observed))
    assert not compare_with_pymc(model).looped


PRIORS = {
    "ordered": lambda: pm.Normal(
        "x", shape=3, transform=pm.distributions.transforms.ordered, initval=U
    ),
    "dirichlet": lambda: pm.Dirichlet("x", np.ones((2, 3))),
    "zero sum": lambda: pm.ZeroSumNormal("x", shape=(3, 4), n_zerosum_axes=2),
    "lkj cholesky": lambda: pm.MvNormal(
        "x", chol=pm.LKJCholeskyCov("c", n=3, eta=2, sd_dist=pm.Exponential.dist(1))[0]
    ),
    "dependent bounds": lambda: pm.Uniform("x", 0, pm.Exponential("top", 1)),
    "category as index": lambda: pm.Normal(
        "x", pm.Normal("mu", shape=3)[pm.Bernoulli("k", 0.4, shape=4)]
    ),
    "latent gp": lambda: pm.gp.Latent(cov_func=pm.gp.cov.Matern52(1, pm.Gamma("ls", 5, 5))).prior(
        "f", U[:, None]
    ),
    "unchecked scale": lambda: pm.Normal("y", 0, pm.Normal("s", 0.5), observed=U),
    "indefinite covariance": lambda: pm.MvNormal("y", cov=I3 + pm.Normal("r") * RING, observed=U),
    "solve": lambda: pm.Normal(
        "y", pt.linalg.solve(3 * I3 + pm.Normal("a", shape=(3, 3)), U), observed=U
    ),
}


@pytest.mark.parametrize("name", PRIORS)
def test_structured_priors_and_bad_rows(name):
    with pm.Model() as model:
        PRIORS[name]()
    if name == "category as index":
        assert not compare_with_pymc(model, spreads=(0.2,)).looped
    else:
        assert not compare_with_pymc(model).looped


STABILITY = {
    "logistic": (lambda m: pm.Bernoulli("y", pm.math.sigmoid(m), observed=[0, 1]), -900.0),
    "logistic, many": (
        lambda m: pm.Bernoulli("y", logit_p=m * np.ones(400), observed=[0, 1] * 200),
        -180_000.0,
    ),
    "log-sum-exp": (
        lambda m: pm.Potential("y", pt.log(pt.exp(m * np.array([1, 0.5])).sum())),
        900.0,
    ),
    "softmax": (lambda m: pm.Categorical("y", logit_p=m * np.array([1.0, 0]), observed=1), -900.0),
    "log1p of exp": (lambda m: pm.Potential("y", pt.log1p(pt.exp(m))), 900.0),
}


@pytest.mark.parametrize("name", STABILITY)
def test_extreme_rows_do_not_overflow(name):
    with pm.Model() as model:
        STABILITY[name][0](pm.Flat("m"))
    assert Target(model, model.value_vars).log_density(np.array([[900.0], [0.0]]))[
        0
    ] == pytest.approx(STABILITY[name][1])


def two_lags(a):
    def step(shock, older, old, weight):
        return weight * old - 0.2 * older + shock, old**2

    start = {"initial": pt.stack([a, 2 * a]), "taps": [-2, -1]}
    path, squares = pytensor.scan(
        step, [pt.as_tensor(U)], [start, None], [pt.tanh(a)], return_updates=False
    )
    return path + squares


def until_large(a):
    step = lambda x: (1.5 * x, until(x > 5))  # noqa: E731
    return pytensor.scan(step, outputs_info=[1 + a**2], n_steps=20, return_updates=False)[-1]


GRAPHS = {
    "scan with lags": two_lags,
    "scan of matrices": lambda a: pytensor.scan(
        lambda x, a: pt.tanh(x @ (RING + a * I3)),
        outputs_info=[a * U],
        non_sequences=[a],
        n_steps=4,
        return_updates=False,
    )[-1],
    "scan that stops": until_large,
    "ragged mask": lambda a: (a * U)[a * U > 0.1].sum(),
    "lazy branch": lambda a: ifelse(a > 0, a * U, -(a**2) * U),
    "branches of two shapes": lambda a: ifelse(
        a > 0, a * pt.vector().type.filter_variable(U), a * pt.vector().type.filter_variable(U[:2])
    ).sum(),
    "scatter": lambda a: pt.zeros(3)[np.array([0, 0, 2])].inc(a * U),
    "sort and clip": lambda a: pt.sort(pt.clip(a * (U - 0.4), -0.1, 0.3)),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_unusual_graphs(name):
    with pm.Model() as model:
        pm.Normal("y", GRAPHS[name](pm.Normal("a")), observed=U)
    looped = compare_with_pymc(model).looped
    assert not (name.startswith(("scan with", "scan of")) and looped)


@pytest.mark.parametrize("family", ["Bernoulli", "Poisson", "Normal"])
def test_large_data_is_tiled_in_bounded_memory(family):
    rng = np.random.default_rng(0)
    design, group = rng.normal(size=(100_000, 3)) / 4, rng.integers(4, size=100_000)
    with pm.Model() as model:
        eta = design @ pm.Normal("beta", shape=3) + pm.Normal("level", shape=4)[group]
        given = {
            "Bernoulli": {"logit_p": eta},
            "Poisson": {"mu": pt.exp(eta)},
            "Normal": {"mu": eta, "sigma": pt.exp(eta)},
        }
        getattr(pm, family)("y", **given[family], observed=rng.integers(2, size=100_000))
    target = Target(model, model.value_vars)
    x = rng.normal(size=(300, 7))
    target.log_density(x[:1])
    tracemalloc.start()
    logps = target.log_density(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # All rows at once would take 240 MB for each intermediate.
    assert peak < 100e6
    assert logps[5] == pytest.approx(model.compile_logp()({"beta": x[5, :3], "level": x[5, 3:]}))


@pytest.mark.parametrize("weighted", [False, True])
def test_linear_residuals_are_reduced_once(weighted):
    rng = np.random.default_rng(0)
    design, t, group = (
        rng.normal(size=(3000, 3)),
        rng.normal(2000, 1, 3000),
        rng.integers(4, size=3000),
    )
    with pm.Model() as model:
        slope, sigma = (
            pm.Normal("slope"),
            rng.uniform(1, 2, 3000) if weighted else pm.HalfNormal("sigma"),
        )
        mean = (
            design @ pm.Normal("beta", shape=3)
            - t * slope**2 / 3
            + pm.Normal("level", shape=4)[group]
            + 1
        )
        pm.Normal("y", mean, sigma, observed=t + rng.normal(size=3000))
    assert compare_with_pymc(model)._stages[-1].width < 20


def test_an_out_of_range_category_never_indexes():
    with pm.Model() as model:
        first = pm.Categorical("first", [0.5, 0.5])
        second = pm.Categorical("second", pt.as_tensor([[0.2, 0.8], [0.6, 0.4]])[first])
        pm.Potential("table", pt.log(pt.as_tensor([1.0, 2.0]))[second])
    logps = Target(model, model.value_vars).log_density(
        np.array([[0.4, 0.6], [7, 0], [0, -9], [-0.6, 0]])
    )
    np.testing.assert_allclose(logps, [np.log(0.5 * 0.8 * 2), -np.inf, -np.inf, -np.inf])


def test_rounding_error_is_not_taken_for_density():
    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Potential("swap", pm.logp(pm.Cauchy.dist(0, 1), x) - pm.logp(pm.Normal.dist(), x))
    near, far = Target(model, model.value_vars).log_density(np.array([[3.0], [1e30]]))
    assert near == pytest.approx(-np.log(10 * np.pi))
    assert not far > -100


def test_check_bounds_is_read_from_the_model():
    with pm.Model(check_bounds=False) as model:
        pm.Normal("y", 0, pm.Normal("s", 1), observed=1.0)
    with pm.Model():
        assert np.isnan(Target(model, model.value_vars).log_density(np.array([[-1.0]]))[0])


def test_the_gradient_matches_pymc():
    with pm.Model() as model:
        m, s, p = hyperparameters()
        pm.MvNormal("y", m * U, s * I3 + p, observed=U)
    x = np.array([[0.1, 0.2, 0.3], [1.0, -1.0, 2.0]])
    target = Target(model, model.value_vars)
    expected = model.compile_dlogp()(dict(zip(target.space.names, x[1], strict=True)))
    np.testing.assert_allclose(target.value_and_gradient(x)[1][1], expected)
