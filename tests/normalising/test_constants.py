"""Every distribution's constant, as a prior and as an observation, against its own integral."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from pymc.distributions import transforms
from scipy import sparse, stats

from pymc_rdim.errors import ModelError
from pymc_rdim.model.initial import initial_point
from pymc_rdim.model.priors.laws import fixed_value
from pymc_rdim.model.target import Target
from pymc_rdim.model.variables import value_variables
from pymc_rdim.normalising.constants import Gap
from pymc_rdim.normalising.known import known_constant

pytestmark = pytest.mark.filterwarnings("ignore")

IS_PYMC5 = pm.__version__.startswith("5")
PAIR = np.array([[0, 1], [1, 0]])
COV = np.array([[1.0, 0.4], [0.4, 0.8]])
NORMAL = pm.Normal.dist


def make(name, *args, **kwargs):
    return lambda **more: getattr(pm, name)("x", *args, **kwargs, **more)


def derived(fn):
    return make("CustomDist", dist=fn)


def car(weights):
    return lambda **more: pm.CAR("x", np.zeros(2), weights, 0.5, pm.Gamma("tau", 3, 2), **more)


SCALARS = {
    "AsymmetricLaplace": (1.5, 0.2, 1.3),
    "Beta": (2, 3),
    "Cauchy": (0.2, 1.3),
    "ChiSquared": (3,),
    "Exponential": (1.3,),
    "Gamma": (2, 3),
    "Gumbel": (0.2, 1.3),
    "HalfCauchy": (1.3,),
    "HalfNormal": (1.3,),
    "HalfStudentT": (3, 1.3),
    "Interpolated": (np.array([0.0, 1, 2]), np.array([0.0, 3, 0])),
    "InverseGamma": (2, 3),
    "Kumaraswamy": (2, 3),
    "Laplace": (0.2, 1.3),
    "LogNormal": (0.2, 0.7),
    "Logistic": (0.2, 1.3),
    "LogitNormal": (0.2, 0.7),
    "Lognormal": (0.2, 0.7),
    "Moyal": (0.2, 1.3),
    "Normal": (0.2, 1.3),
    "NormalMixture": ([0.3, 0.7], [0, 1], [1, 2]),
    "Pareto": (2, 1.3),
    "Rice": (1, 1.3),
    "SkewNormal": (2, 0.2, 1.3),
    "SkewStudentT": (2, 3),
    "StudentT": (3,),
    "Triangular": (0, 2, 0.5),
    "TruncatedNormal": (0.2, 1.3),
    "Uniform": (0, 2),
    "VonMises": (0.2, 1.3),
    "Wald": (1, 1.3),
    "Weibull": (2, 1.3),
    "Bernoulli": (0.3,),
    "BetaBinomial": (2, 3, 5),
    "Binomial": (5, 0.3),
    "Categorical": ([0.2, 0.3, 0.5],),
    "DiracDelta": (np.int64(2),),
    "DiscreteUniform": (-2, 3),
    "DiscreteWeibull": (0.4, 1.3),
    "Geometric": (0.6,),
    "HurdleNegativeBinomial": (0.4, 2, 9),
    "HurdlePoisson": (0.4, 2),
    "HyperGeometric": (10, 4, 5),
    "NegativeBinomial": (2, 9),
    "OrderedLogistic": (0.2, np.array([-1.0, 1])),
    "OrderedProbit": (0.2, np.array([-1.0, 1])),
    "Poisson": (2,),
    "ZeroInflatedBinomial": (0.4, 5, 0.3),
    "ZeroInflatedNegativeBinomial": (0.4, 2, 9),
    "ZeroInflatedPoisson": (0.4, 2),
}
# Each has at most three coordinates, so that it can be integrated on a grid.
INTEGRABLE = {name: make(name, *args) for name, args in SCALARS.items()} | {
    "AR": make("AR", [0.5], 1.3, init_dist=NORMAL(), shape=2),
    "CAR": car(3 * PAIR),
    "Censored": make("Censored", pm.Poisson.dist(2), np.int64(1), np.int64(3)),
    "CustomDist": derived(lambda size: 2 * pt.log(pm.Gamma.dist(2, 3, size=size)) + 1),
    "Dirichlet": make("Dirichlet", [2, 3, 4]),
    "DirichletMultinomial": make("DirichletMultinomial", 4, [2, 3]),
    "EulerMaruyama": make(
        "EulerMaruyama", 0.5, lambda x, a: (-a * x, 1.3), (0.5,), init_dist=NORMAL(), shape=2
    ),
    "ExGaussian": make("ExGaussian", 0.2, 1.3, nu=0.7),
    "GARCH11": make("GARCH11", 1.0, 0.2, 0.3, 1.3, shape=2),
    "GaussianRandomWalk": make("GaussianRandomWalk", 0.2, 1.3, init_dist=NORMAL(), shape=2),
    "ICAR": make("ICAR", PAIR, 1.3, 0.7),
    "KroneckerNormal": make("KroneckerNormal", np.zeros(2), [COV, 2 * np.eye(1)], sigma=0.5),
    "LKJCholeskyCov": make("LKJCholeskyCov", 2.0, 2, pm.LogNormal.dist(0, 0.4), compute_corr=False),
    "LKJCorr": make("LKJCorr", 2, 3.0),
    "MatrixNormal": make("MatrixNormal", np.zeros((2, 1)), rowcov=COV, colcov=2 * np.eye(1)),
    "Mixture": make("Mixture", [0.3, 0.7], [pm.Gamma.dist(2, 3), pm.LogNormal.dist()]),
    "Multinomial": make("Multinomial", 4, [0.3, 0.7]),
    "MvGaussianRandomWalk": make(
        "MvGaussianRandomWalk", [0.2], cov=[[1.3]], init_dist=pm.MvNormal.dist([0], [[1]]), steps=1
    ),
    "MvNormal": make("MvNormal", np.zeros(2), tau=COV),
    "MvStudentT": make("MvStudentT", 5, mu=np.zeros(2), scale=COV),
    "MvStudentTRandomWalk": make(
        "MvStudentTRandomWalk",
        nu=5,
        mu=[0.2],
        scale=[[1.3]],
        init_dist=pm.MvNormal.dist([0], [[1]]),
        steps=1,
    ),
    "OrderedMultinomial": make("OrderedMultinomial", 0.2, np.array([0.5]), 4),
    "RandomWalk": make(
        "RandomWalk", init_dist=NORMAL(), innovation_dist=pm.Logistic.dist(), steps=1
    ),
    "StickBreakingWeights": make("StickBreakingWeights", 2.0, 2),
    "Truncated": make("Truncated", pm.Gamma.dist(2, 3), 0.5, 2),
    "Wishart": make("Wishart", 6, COV / 6),
    "ZeroSumNormal": make("ZeroSumNormal", 1.3, shape=(2, 3), n_zerosum_axes=2),
}
WITH_ATOMS = {
    "HurdleGamma": make("HurdleGamma", 0.4, 2, 3),
    "HurdleLogNormal": make("HurdleLogNormal", 0.4, 0.2, 0.7),
    "censored normal": make("Censored", NORMAL(), 0, None),
    "clipped": derived(lambda size: pt.clip(NORMAL(size=size), 0, np.inf)),
    "mixture of censored": make(
        "Mixture", [0.3, 0.7], [pm.Censored.dist(NORMAL(m), 0, None) for m in (0, 1)]
    ),
}
WITH_GAPS = {
    "Flat": (make("Flat"), Gap.IMPROPER, Gap.UNKNOWN),
    "HalfFlat": (make("HalfFlat"), Gap.IMPROPER, Gap.UNKNOWN),
    "DensityDist": (make("DensityDist", logp=lambda x: -(x**2)), Gap.HANDWRITTEN, Gap.HANDWRITTEN),
    "PolyaGamma": (make("PolyaGamma"), Gap.UNKNOWN, Gap.UNKNOWN),
    "Simulator": (make("Simulator", lambda rng, m, size: m, 0.0), Gap.UNKNOWN, Gap.UNKNOWN),
}
# Base classes, and a function that only calls other distributions.
NOT_DISTRIBUTIONS = {"Continuous", "Discrete", "Distribution", "SymbolicRandomVariable"} | {
    "WishartBartlett"
}


def test_no_distribution_is_left_out():
    covered = {*INTEGRABLE, *WITH_ATOMS, *WITH_GAPS, *NOT_DISTRIBUTIONS}
    assert set(pm.distributions.__all__) <= covered


def constant_of(build, shape=None, **options):
    """Return what is known of the last variable that ``build`` makes."""
    with pm.Model() as model:
        build(**options)
    point = {value.name: np.zeros(shape or ()) for value in model.value_vars}
    return known_constant(model, model.basic_RVs[-1], point)


def integrate(target):
    """Return the log integral of a target: a sum, or the trapezoid rule after x = sinh(u)."""
    size = target.space.size
    if target.space.is_integer.all():
        axis = np.arange(-5.0, 40)
        log_widths = np.zeros(len(axis))
    elif target.space.angles:
        axis = np.linspace(-np.pi, np.pi, 100, endpoint=False)
        log_widths = np.full(100, np.log(2 * np.pi / 100))
    else:
        count, reach = {1: (40_000, 14), 2: (150, 4.5), 3: (40, 2.7)}[size]
        u = np.linspace(-reach, reach, count)
        axis, log_widths = np.sinh(u), np.log(np.cosh(u) * (u[1] - u[0]))
    index = np.indices([len(axis)] * size).reshape(size, -1).T
    with np.errstate(all="ignore"):
        terms = np.fmax(target.log_density(axis[index]), -np.inf) + log_widths[index].sum(axis=1)
    return np.logaddexp.reduce(terms)


def assert_known(build, **options):
    """Check a prior's constant against its integral, and return both it and its target."""
    with pm.Model() as model:
        build(**options)
    rv, point = model.free_RVs[-1], initial_point(model)
    target = Target(model, value_variables(model, rv), point, factors=[rv])
    constant = known_constant(model, rv, point)
    assert not isinstance(constant, Gap)
    # The rule's error is half a cell at each jump of the density.
    assert constant == pytest.approx(integrate(target), abs=1e-3)
    return constant, target


@pytest.mark.parametrize("name", INTEGRABLE)
def test_a_distribution_as_a_prior_and_as_an_observation(name):
    build = INTEGRABLE[name]
    if name == "Wishart" and IS_PYMC5:
        # It has no transform there, so it can only be observed.
        assert constant_of(build) is Gap.UNKNOWN
        assert constant_of(build, observed=COV) == 0
        logp = fixed_value(pm.logp(pm.Wishart.dist(6, COV / 6), COV))
        assert logp == pytest.approx(stats.wishart(6, COV / 6).logpdf(COV))
        return
    constant, target = assert_known(build)
    rv = target.model.free_RVs[-1]
    value = pt.as_tensor(target.point[target.variables[0].name])
    if transform := target.model.rvs_to_transforms[rv]:
        value = transform.backward(value, *rv.owner.inputs)
    assert constant_of(build, observed=fixed_value(value)) == constant


BOUNDED = "Beta Exponential HalfNormal Kumaraswamy LogitNormal Pareto Rice Truncated VonMises Wald"


@pytest.mark.parametrize("name", BOUNDED.split())
def test_without_its_transform_a_density_keeps_to_its_support(name):
    assert assert_known(INTEGRABLE[name], default_transform=None)[0] == 0


@pytest.mark.parametrize("name", WITH_GAPS)
def test_a_distribution_that_is_not_known_to_be_normalised(name):
    build, as_prior, as_observation = WITH_GAPS[name]
    assert constant_of(build) is as_prior
    assert constant_of(build, observed=1.0) is as_observation


@pytest.mark.parametrize("name", WITH_ATOMS)
def test_a_point_mass_can_be_observed_but_not_sampled(name):
    build = WITH_ATOMS[name]
    assert constant_of(build, observed=0.0) == 0
    with pm.Model() as model:
        x = build()
    grid = np.linspace(1e-9, 60, 60_001)
    density = np.exp(fixed_value(pm.logp(x, np.r_[0, grid])))
    assert density[0] + np.trapezoid(density[1:], grid) == pytest.approx(1, abs=1e-4)
    with pytest.raises(ModelError, match="'x' is continuous but has a point mass"):
        value_variables(model, None)
    with pm.Model() as model:
        build(observed=np.array([1, np.nan]))
    with pytest.raises(ModelError, match="'x_unobserved' is continuous but has a point mass"):
        value_variables(model, None)


def walk(step):
    def dist(size):
        def advance(x):
            new = step(NORMAL(x))
            return new, pm.pytensorf.collect_default_updates([new], inputs=[x])

        return pytensor.scan(advance, outputs_info=[pt.zeros(())], n_steps=2)[0]

    return make("CustomDist", dist=dist, signature="->(t)")


SPIKE = make("Mixture", [0.5, 0.5], [pm.DiracDelta.dist(0.0), NORMAL()])
HIDDEN_ATOMS = {
    "spike and slab": SPIKE,
    "point": make("DiracDelta", 0.5),
    "start of a walk": make("GaussianRandomWalk", init_dist=pm.DiracDelta.dist(0.0), steps=2),
    "start of an AR": make("AR", [0.5], init_dist=pm.Censored.dist(NORMAL(), 0, 1), steps=2),
    "scales": make("LKJCholeskyCov", 2, 2, pm.Censored.dist(pm.HalfNormal.dist(), 1, None)),
    "rounded": derived(lambda size: pt.round(NORMAL(size=size))),
    "rectified": derived(lambda size: pt.exp(pt.maximum(NORMAL(size=size), 0))),
    "switched": derived(lambda size: pt.switch((x := NORMAL(size=size)) > 0, x, pt.zeros_like(x))),
    "scaled count": derived(lambda size: pm.Poisson.dist(2, size=size) + 0.5),
    "stacked": derived(lambda size: pt.stack([NORMAL(), 1.0])),
    "joined": derived(lambda size: pt.concatenate([pt.zeros(1), NORMAL(size=2)])),
    "in a scan": walk(lambda x: pt.clip(x, 0, 1)),
}


@pytest.mark.parametrize("name", HIDDEN_ATOMS)
def test_a_point_mass_is_found_at_any_depth(name):
    with pm.Model() as model:
        HIDDEN_ATOMS[name]()
        other = pm.Normal("other")
    with pytest.raises(ModelError, match="'x' is continuous but has a point mass"):
        value_variables(model, None)
    assert len(value_variables(model, other)) == 1


def test_a_point_mass_in_a_parameter_is_no_point_mass():
    with pm.Model() as model:
        count, level = pm.Poisson("count", 2), pm.Normal("level")
        pm.CustomDist("x", count, level, dist=lambda k, m, size: k + pt.clip(m, 0, 1) + NORMAL())
        pm.Censored("open", NORMAL(level), None, None)
    assert len(value_variables(model, None)) == 4


ORDERED = {"transform": transforms.ordered, "initval": [2, 3]}
VARIANTS = {
    "second log": make("HalfNormal", 2, transform=transforms.log, initval=2),
    "log on a normal": make("Normal", [0.5, -1], transform=transforms.log, initval=[1, 1]),
    "narrower interval": make("Uniform", 0, 4, default_transform=transforms.Interval(1, 2.5)),
    "upper bound": make("Normal", transform=transforms.Interval(None, 1)),
    "ordered": make("Gamma", 4, 2, shape=2, **ORDERED),
    "ordered, unlike": make("Normal", [1, -0.5], [1, 0.7], **ORDERED),
    "ordered, unlike bounds": make("Uniform", [0, 1], 4, **ORDERED),
    "ordered, truncated": make("Truncated", pm.Gamma.dist([2, 5], 1), 1, 9, **ORDERED),
    "ordered, positive": make(
        "Normal", [1, 0.5], transform=transforms.Ordered(positive=True), initval=[1, 2]
    ),
    "descending": make(
        "Normal", [1, 0], transform=transforms.Ordered(ascending=False), initval=[2, 1]
    ),
    "wrapped": make(
        "CustomDist", dist=lambda size: pm.Gamma.dist(2, 3, size=size), transform=transforms.log
    ),
    "scan": walk(lambda x: x),
    "mixture of Dirichlets": make(
        "Mixture", [0.3, 0.7], [pm.Dirichlet.dist([2, 3]), pm.Dirichlet.dist([4, 2])]
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_transforms_and_nested_distributions(name):
    assert_known(VARIANTS[name])


class StrangersRV(type(NORMAL().owner.op)):
    """Named and built like one of PyMC's, but free to have any logp."""


def strangers(**options):
    return pm.modelcontext(None).register_rv(StrangersRV()(0, 1), "x", **options)


def handwritten():
    return pm.CustomDist.dist(logp=lambda x: -(x**2), logcdf=lambda x, **_: x)


GAPS = {
    "walk": (make("GaussianRandomWalk", init_dist=pm.Flat.dist(), steps=2), Gap.IMPROPER),
    "AR": (make("AR", [0.5], init_dist=pm.Flat.dist(), steps=2), Gap.IMPROPER),
    "mixture": (make("Mixture", [0.5, 0.5], [pm.Flat.dist(), NORMAL()]), Gap.IMPROPER),
    "scales": (make("LKJCholeskyCov", 2, 2, pm.HalfFlat.dist()), Gap.IMPROPER),
    "shifted": (derived(lambda size: 1 + pm.HalfFlat.dist(size=size)), Gap.IMPROPER),
    "islands": (make("ICAR", np.kron(np.eye(2), PAIR)), Gap.IMPROPER),
    "free ICAR scale": (lambda: pm.ICAR("x", PAIR, pm.HalfNormal("s")), Gap.VARYING),
    "truncated": (lambda: pm.Truncated("x", handwritten(), 0, 1), Gap.HANDWRITTEN),
    "component": (lambda: pm.Mixture("x", [0.5, 0.5], [handwritten(), NORMAL()]), Gap.HANDWRITTEN),
    "third party": (strangers, Gap.HANDWRITTEN),
    "log of a normal": (derived(lambda size: pt.log(NORMAL(size=size))), Gap.UNKNOWN),
    "half a count": (make("Truncated", pm.Poisson.dist(2), lower=0.5), Gap.UNKNOWN),
    "off the simplex": (make("Dirichlet", [2, 3], default_transform=None), Gap.UNKNOWN),
    "CAR component": (
        make("Mixture", [0.5, 0.5], [pm.CAR.dist(np.zeros(2), PAIR, a, 1) for a in (0.1, 0.5)]),
        Gap.UNKNOWN,
    ),
    "observed spike": (lambda: SPIKE(observed=0.0), Gap.UNKNOWN),
    "scaled": (make("Normal", observed=np.zeros(3), total_size=30), Gap.UNKNOWN),
    "ordered, unlike inside": (
        make("CustomDist", dist=lambda size: NORMAL(size=2) + np.arange(2.0), shape=2, **ORDERED),
        Gap.RESTRICTED,
    ),
    "cut below a parent": (
        lambda: pm.Normal("x", pm.Normal("m"), transform=transforms.log),
        Gap.RESTRICTED,
    ),
}


@pytest.mark.parametrize("name", GAPS)
def test_a_gap_is_found_at_any_depth(name):
    build, gap = GAPS[name]
    assert constant_of(build) is gap


def test_a_total_size_that_scales_nothing():
    assert constant_of(make("Normal", observed=np.zeros((3, 2)), total_size=3)) == 0


@pytest.mark.parametrize("missing", [False, True])
def test_each_row_of_an_observed_car_has_the_constant(missing):
    path, y = np.eye(4, k=1) + np.eye(4, k=-1), np.random.default_rng(0).normal(size=(3, 4))
    exact = stats.multivariate_normal(cov=np.linalg.inv(np.diag(path.sum(0)) - path / 2)).logpdf(y)
    excess = (fixed_value(pm.logp(pm.CAR.dist(np.zeros(4), path, 0.5, [1.0]), y)) - exact).sum()
    y[0, 0] = np.nan if missing else 0
    with pm.Model() as model:
        pm.CAR("y", np.zeros(4), path, 0.5, pm.Gamma("tau", 2, 2), observed=y)
    point = {value.name: np.zeros(()) for value in model.value_vars}
    total = sum(known_constant(model, rv, point) for rv in model.basic_RVs)
    assert total == pytest.approx(excess)


def test_sparse_weights_give_the_same_constant():
    weights = pytensor.sparse.as_sparse(sparse.csr_matrix(3.0 * PAIR))
    assert constant_of(car(weights), (2,)) == constant_of(car(3 * PAIR), (2,))


def test_a_large_icar_has_its_exact_constant():
    n = 2000
    ring = np.roll(np.eye(n, dtype=int), 1, 0) + np.roll(np.eye(n, dtype=int), -1, 0)
    eigenvalues = 2 - 2 * np.cos(2 * np.pi * np.arange(1, n) / n)
    exact = np.log(2 * np.pi * 0.7**2 / eigenvalues).sum() / 2 - np.log(n) / 2
    assert constant_of(make("ICAR", ring, 0.7), (n,)) == pytest.approx(exact)


def test_many_unlike_ordered_values():
    rates = np.array([[3.0, 1, 2, 0.5, 4, 1], [1, 1, 2, 2, 3, 3]])
    # The least of independent exponentials is each one's with odds of its rate.
    exact = np.log(rates / np.cumsum(rates[:, ::-1], axis=1)[:, ::-1]).sum()
    build = make("Exponential", rates, transform=transforms.ordered)
    assert constant_of(build, rates.shape) == pytest.approx(exact, abs=1e-4)


@pytest.mark.parametrize("means", [(3.0, 10.0), (1001.0, 1000.0)])
def test_ordered_values_far_from_zero(means):
    build = make("Normal", np.array(means), transform=transforms.ordered)
    exact = stats.norm.logcdf((means[1] - means[0]) / 2**0.5)
    assert constant_of(build, (2,)) == pytest.approx(exact, abs=1e-4)


def test_a_narrow_dtype_cuts_the_prior():
    assert constant_of(make("Poisson", 250, dtype="uint8")) == pytest.approx(
        stats.poisson(250).logcdf(255)
    )
    assert constant_of(lambda: pm.Bernoulli("x", pm.Beta("p", 1, 1), dtype="bool")) == 0


def test_named_dimensions():
    from pymc import dims
    from pymc.dims.distributions.transforms import IntervalTransform, log_transform

    with pm.Model(coords={"a": range(3), "b": range(2)}) as model:
        m, s = dims.Normal("m", dims="b"), dims.HalfNormal("s")
        dims.Normal("x", m, s, dims=("b", "a"))
        dims.Uniform("u", 0, 2)
        dims.TruncatedNormal("t", m, s, lower=0)
        dims.Dirichlet("d", dims.as_xtensor(np.ones(3), dims=("a",)), core_dims="a")
        dims.ZeroSumNormal("z", core_dims="a", dims="a")
        data = dims.as_xtensor(np.ones(2), dims=("b",))
        dims.Censored("y", dims.Normal.dist(m, s), lower=0, observed=data)
        dims.Flat("flat")
        dims.Normal("cut", m, transform=log_transform)
        dims.Uniform("narrow", 0, 2, default_transform=IntervalTransform(0, 1))
        expected = {"flat": Gap.IMPROPER, "cut": Gap.RESTRICTED, "narrow": Gap.RESTRICTED}
        if not IS_PYMC5:

            def normal(m, lengths):
                return dims.Normal.dist(m, dim_lengths=lengths)

            dims.CustomDist("derived", m, dist=normal)
            dims.CustomDist("own", m, dist=normal, logp=lambda x, m: -((x - m) ** 2))
            expected["own"] = Gap.HANDWRITTEN
        point = {value.name: np.zeros(value.ndim * (2,)) for value in value_variables(model, None)}
        found = {rv.name: known_constant(model, rv, point) for rv in model.basic_RVs}
        assert {name: constant for name, constant in found.items() if constant} == expected
        dims.Censored("atom", dims.Normal.dist(m, s), lower=0)
    with pytest.raises(ModelError, match="'atom' is continuous but has a point mass"):
        value_variables(model, None)


def correct_logp(monkeypatch, shortfall):
    """Stand in for a later PyMC, whose logp includes what is now left out."""
    logp = pm.logp
    monkeypatch.setattr(
        pm, "logp", lambda rv, x: logp(rv, x) - shortfall(*rv.owner.op.dist_params(rv.owner))
    )


def test_a_car_constant_that_pymc_supplies_is_not_counted_twice(monkeypatch):
    correct_logp(monkeypatch, lambda mu, w, *_: pt.log(2 * np.pi / w.sum(axis=-1)).sum() / 2)
    path = np.eye(4, k=1) + np.eye(4, k=-1)
    build = make("CAR", np.zeros(4), path, 0.5, [1.0])
    assert constant_of(build, (4,)) == pytest.approx(0, abs=1e-9)


def test_an_icar_constant_that_pymc_supplies_frees_its_scale(monkeypatch):
    correct_logp(monkeypatch, lambda w, sigma, _: pt.log(np.pi * sigma**2 / 2) / 2)
    constant = constant_of(lambda: pm.ICAR("x", PAIR, pm.HalfNormal("s")), (2,))
    assert constant == pytest.approx(0, abs=1e-9)
