"""The evidence's divisor where parameters can be invalid, or PyMC derives a wrong density."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.distributions import transforms
from scipy import integrate, stats

from pymc_rdim import log_marginal_likelihood
from pymc_rdim.exact.target.rough_prior import Independent
from pymc_rdim.model.target import Target
from pymc_rdim.normalising import prior_mass as module
from pymc_rdim.normalising.constants import Gap
from tests.support import assert_evidence, drive

pytestmark = pytest.mark.filterwarnings("ignore")

NORMAL, PHI = pm.Normal.dist, stats.norm.cdf
TIMES = np.linspace(0, 5, 12)[:, None]


def mass_of(build, **options):
    """Return the divisor of a model, with a cloud around its initial point as the posterior."""
    with pm.Model(**options) as model, np.errstate(all="ignore"):
        build()
        target = Target(model, model.value_vars)
        start = target.space.flatten(target.point)
        cloud = Independent(start, np.full(len(start), 0.3), np.zeros(len(start), bool))
        return module.prior_mass(target, cloud)


def scaled_by(scale):
    return lambda: pm.Normal("x", 0, scale(), shape=3)


def walk(step):
    def dist(scale, size):
        def advance(x, scale):
            new = step(x, scale)
            return new, pm.pytensorf.collect_default_updates([new], inputs=[x, scale])

        return pytensor.scan(advance, outputs_info=[pt.ones(())], non_sequences=[scale], n_steps=2)[
            0
        ]

    return lambda: pm.CustomDist(
        "x", pm.LogNormal("s", 0, 0.1), dist=dist, signature="()->(t)", initval=np.ones(2)
    )


def correlated():
    chol, *_ = pm.LKJCholeskyCov("c", n=3, eta=2, sd_dist=pm.Exponential.dist(1.0))
    pm.MvNormal("x", pm.Normal("m", shape=3), chol=chol, shape=(50, 3))


def proportions():
    mean, count = pm.Uniform("m"), pm.Gamma("k", 2, 1)
    pm.Beta("x", mean * count, (1 - mean) * count, shape=4)


PROVED = {
    "half normal": scaled_by(lambda: pm.HalfNormal("s")),
    "uniform": scaled_by(lambda: pm.Uniform("s", 0, 100)),
    "exp": scaled_by(lambda: pt.exp(pm.Normal("s", 0, 1000) / 2)),
    "softplus": scaled_by(lambda: pt.softplus(pm.Normal("s"))),
    "norm": scaled_by(lambda: pt.sqrt((pm.Normal("s", shape=200) ** 2).sum())),
    "chosen": scaled_by(lambda: pm.HalfNormal("s", shape=2)[pm.Bernoulli("k", 0.5)]),
    "precision": lambda: pm.StudentT("x", pm.Gamma("n", 2, 1), lam=pm.Gamma("t", 1, 1)),
    "gamma": lambda: pm.Gamma("x", mu=pm.LogNormal("m"), sigma=pm.HalfNormal("s")),
    "proportions": proportions,
    "sigmoid": lambda: pm.Bernoulli("x", logit_p=pm.Normal("a", shape=200)),
    "softmax": lambda: pm.Categorical("x", logit_p=pm.Normal("a", shape=(99, 3))),
    "dirichlet": lambda: pm.Categorical("x", pm.Dirichlet("p", np.ones(3)), shape=5),
    "mixture": lambda: pm.NormalMixture(
        "x", pm.Dirichlet("w", np.ones(2)), pm.Normal("m", shape=2), pm.HalfNormal("s")
    ),
    "random walk": lambda: pm.GaussianRandomWalk(
        "x", pm.Normal("m"), pm.HalfNormal("s"), init_dist=NORMAL(), steps=200
    ),
    "autoregression": lambda: pm.AR(
        "x", pm.Normal("r", shape=1), pm.HalfNormal("s"), init_dist=NORMAL(), shape=200
    ),
    "zero sum": lambda: pm.ZeroSumNormal("x", pm.HalfNormal("s"), shape=4),
    "truncated": lambda: pm.Truncated("x", pm.Gamma.dist(2, pm.HalfNormal("s")), 1, 3),
    "scan": walk(lambda x, scale: NORMAL(x / 2, scale)),
    "diffusion": lambda: pm.EulerMaruyama(
        "x", 0.1, lambda x, s: (-x, s), (pm.HalfNormal("s"),), init_dist=NORMAL(), shape=200
    ),
    "trials": lambda: pm.Binomial("x", pm.Poisson("n", 4, shape=200), pm.Beta("p", 1, 1)),
    "occupancy": lambda: pm.Poisson("x", pm.Bernoulli("z", 0.5, shape=200) * pm.HalfNormal("m")),
    "overdispersed": lambda: pm.NegativeBinomial(
        "x", mu=pt.exp(pm.Normal("m", shape=200)), alpha=pm.HalfNormal("a")
    ),
    "standardised": lambda: pm.Normal("x", ((z := pm.Normal("z", shape=200)) - z.mean()) / z.std()),
    "floored": scaled_by(lambda: pm.Normal("s").clip(0.01, 9)),
    "correlated": correlated,
    "likelihood": lambda: pm.Normal("y", 0, pm.Normal("s", 1, 1), observed=[1.0]),
    "missing data": lambda: pm.Normal("y", 0, pm.Normal("s", 1, 1), observed=[1.0, np.nan]),
}


@pytest.mark.parametrize("name", PROVED)
def test_an_ordinary_prior_is_settled_without_evaluating_it(name, monkeypatch):
    monkeypatch.delattr(module, "Validity")
    monkeypatch.delattr(module, "_fitted_sampler")
    mass = mass_of(PROVED[name])
    assert (mass.mcse, mass.gaps) == (0, {})


def process():
    kernel = pm.HalfCauchy("a", 1) ** 2 * pm.gp.cov.Matern52(1, pm.Gamma("l", 2, 1))
    pm.gp.Latent(cov_func=kernel).prior("x", TIMES, reparameterize=False)


def below_a_process():
    kernel = pm.gp.cov.ExpQuad(1, pm.Gamma("l", 2, 1))
    field = pm.gp.Latent(cov_func=kernel).prior("f", np.linspace(0, 5, 130)[:, None])
    pm.Normal("x", field, pm.HalfNormal("s"))


SCREENED = {
    "process": process,
    "ordered cutpoints": lambda: pm.OrderedLogistic(
        "x",
        0.0,
        pm.Normal("c", shape=3, transform=transforms.ordered, initval=[-1, 0, 1]),
        compute_p=False,
    ),
    "far from zero": scaled_by(lambda: pm.Normal("s", 8, 1)),
    "below a process": below_a_process,
    "upper end": lambda: pm.Uniform("x", 0, pm.HalfNormal("u")),
}


@pytest.mark.parametrize("name", SCREENED)
def test_parameters_that_are_seen_to_be_valid_need_no_fit(name, monkeypatch):
    monkeypatch.delattr(module, "_fitted_sampler")
    mass = mass_of(SCREENED[name])
    assert mass.log_mass == pytest.approx(-np.log(6) if name == "ordered cutpoints" else 0)
    assert mass.mcse < 0.005


def two_below():
    scale = pm.Normal("s", 1, 1)
    pm.Normal("x", pm.Normal("m", 0, scale), scale, shape=500)


LOSSES = {
    "scale": (scaled_by(lambda: pm.Normal("s", 1, 1)), PHI(1)),
    "two below": (two_below, PHI(1)),
    "far above": (scaled_by(lambda: pm.Normal("s", pm.Normal("m", 9, 9), 0.01)), PHI(1)),
    "zero count": (scaled_by(lambda: pm.Poisson("s", 2)), 1 - np.exp(-2)),
    "rectified": (scaled_by(lambda: pt.maximum(pm.Normal("s", 1, 1), 0) ** 2), PHI(1)),
    "undefined mean": (lambda: pm.Normal("x", pt.log(pm.Normal("s", 1, 1))), PHI(1)),
    "over one": (lambda: pm.Bernoulli("x", pm.Exponential("p", 2)), 1 - np.exp(-2)),
    "crossed ends": (
        lambda: pm.TruncatedNormal("x", 0, 1, lower=0, upper=pm.Normal("u", initval=1.0)),
        1 / 2,
    ),
    "cutpoints": (
        lambda: pm.OrderedLogistic(
            "x", 0.0, pm.Normal("c", shape=3, initval=[-1, 0, 1.0]), compute_p=False
        ),
        1 / 6,
    ),
    "correlation": (
        lambda: pm.MvNormal("x", 0, np.eye(2) + pm.Normal("r") * (1 - np.eye(2))),
        2 * PHI(1) - 1,
    ),
    "one component": (
        lambda: pm.Mixture("x", [0.5, 0.5], [NORMAL(), NORMAL(0, pm.Uniform("s", -1, 3))]),
        7 / 8,
    ),
    "handwritten": (
        lambda: pm.CustomDist(
            "x",
            pm.Normal("s", 1, 1),
            logp=lambda x, s: pt.switch(s > 0, pm.logp(NORMAL(), x), -np.inf),
        ),
        PHI(1),
    ),
    "masked": (
        lambda: pm.Normal("x", pt.switch(pm.Bernoulli("k", 0.4), pt.sqrt(pm.Normal("s", 1, 1)), 0)),
        0.6 + 0.4 * PHI(1),
    ),
    "nothing left": (
        lambda: pm.Truncated("x", pm.Poisson.dist(pm.Binomial("m", 2, 0.5)), lower=1),
        3 / 4,
    ),
    "past a hurdle": (lambda: pm.HurdlePoisson("x", 0.5, pm.Normal("m", 1, 1)), (1 + PHI(1)) / 2),
    "empty component": (
        lambda: pm.HurdlePoisson("x", 0.5, pm.Binomial("m", 2, 0.5), initval=0),
        7 / 8,  # When the mean is zero, the half that is past the hurdle is lost.
    ),
    "no width": (lambda: pm.Mixture("x", [0.25, 0.75], [NORMAL(0, 0), NORMAL()]), 3 / 4),
    "own past": (walk(lambda x, scale: NORMAL(pt.sqrt(x), 1 + 0 * scale)), PHI(1)),
    "folded vector": (
        lambda: pm.CustomDist(
            "x",
            dist=lambda size: pt.abs(pm.MvNormal.dist(np.zeros(3), np.eye(3))),
            signature="->(n)",
            initval=np.ones(3),
        ),
        1 / 4,
    ),
    "fractional end": (
        lambda: pm.Truncated("x", pm.DiscreteWeibull.dist(0.8, 1.0), 1, 3.9, initval=1),
        (0.8 - 0.8**4) / (0.8 - 0.8**4.9),
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_lost_mass_is_measured(name):
    build, kept = LOSSES[name]
    mass = mass_of(build)
    assert abs(mass.log_mass - np.log(kept)) < 4.5 * mass.mcse + 1e-9 < 0.1


def observed(dist, data, **options):
    return lambda: pm.CustomDist("y", pm.Normal("m"), dist=dist, observed=data, **options)


def censored(m, size):
    return pm.Censored.dist(NORMAL(m), 0, None, size=size)


MISDERIVED = {
    "rounded to tenths": observed(lambda m, size: pt.round(NORMAL(m, size=size)) / 10, [0.1]),
    "scaled censoring": observed(lambda m, size: 10 * censored(m, size), [0.0]),
    "exp of a clip": observed(lambda m, size: pt.exp(NORMAL(m, size=size).clip(0, 1)), [np.e]),
    "scaled hurdle": observed(lambda m, size: 2 * pm.HurdleGamma.dist(0.4, 2, 3, size=size), [0.0]),
    "folded walk": observed(lambda m, size: abs(NORMAL(m, size=size).cumsum()), [1.0, 2.0]),
    "fractional censoring": lambda: pm.Censored(
        "y", pm.Poisson.dist(pm.HalfNormal("m")), None, 3.5, observed=[3.5]
    ),
}


@pytest.mark.parametrize("name", MISDERIVED)
def test_a_likelihood_that_pymc_derives_wrongly_is_named(name):
    assert mass_of(MISDERIVED[name]).gaps == {"y": Gap.UNKNOWN}


SOUND = {
    "rounded after scaling": observed(
        lambda m, size: pt.round(NORMAL(10 * m, 10, size=size)), [1.0]
    ),
    "censored": observed(censored, [0.0]),
    "folded": observed(lambda m, size: abs(NORMAL(m, size=size)), [1.0, 2.0]),
    "whole ends": lambda: pm.Truncated(
        "y", pm.Poisson.dist(pm.HalfNormal("m")), 1.0, 4.0, observed=[3]
    ),
    "censored count": lambda: pm.Censored(
        "y", pm.Poisson.dist(pm.HalfNormal("m")), None, 3, observed=[3]
    ),
    "whole free end": lambda: pm.Truncated(
        "y", pm.Poisson.dist(2), upper=2.0 + pm.Poisson("n", 2), observed=[1]
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_its_sound_neighbour_is_not(name):
    assert mass_of(SOUND[name]).log_mass == 0


@pytest.mark.parametrize("data", [None, [1]])
def test_without_checks_invalid_parameters_are_named_and_valid_ones_pass(data):
    def categories(weights):
        return lambda: pm.Categorical("x", weights(), observed=data)

    raw = categories(lambda: pm.Gamma("p", 5, 1, shape=3))
    assert mass_of(raw, check_bounds=False).gaps == {"x": Gap.UNKNOWN}
    shares = categories(lambda: (p := pm.Gamma("p", 5, 1, shape=3)) / p.sum())
    assert mass_of(shares, check_bounds=False).log_mass == 0


def test_fixed_weights_that_no_check_stops_are_named():
    def build():
        pm.NormalMixture("x", pm.Data("w", [1.0, 1.0]), [0, 1], 1)

    assert mass_of(build, check_bounds=False).gaps == {"x": Gap.UNKNOWN}


@pytest.mark.parametrize("is_latent", [False, True])
def test_only_a_priors_parameters_condition_the_prior(is_latent):
    with pm.Model():
        scale = pm.Normal("s", 1, 1)
        pm.Normal("y", 0, scale, observed=1.5)
        if is_latent:
            pm.Poisson("k", scale)
        idata = drive()
    joint, _ = integrate.quad(lambda s: stats.norm.pdf(s, 1) * stats.norm.pdf(1.5, 0, s), 0, 12)
    assert_evidence(idata, np.log(joint / (PHI(1) if is_latent else 1)))


def test_a_wrong_density_makes_the_evidence_unreliable():
    with pm.Model():
        MISDERIVED["scaled censoring"]()
        (reason,) = log_marginal_likelihood(drive(draws=200)).reasons
    assert "'y' is not known to be normalised" in reason
