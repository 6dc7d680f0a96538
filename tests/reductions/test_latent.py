"""Models with many coordinates, at default settings, against exact answers."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

from benchmarks import latent_cases
from benchmarks.judging import smallest_ess
from pymc_rdim import RejectionIndependenceMH, diagnose, log_marginal_likelihood
from pymc_rdim.reductions.latent import reduction as latent
from pymc_rdim.search.start import Start
from tests.support import SIGMAS, assert_evidence, assert_mean, drive, posterior_of, run, values

slow = pytest.mark.slow


def assert_sound(idata, model, least_ess):
    assert diagnose(idata).ok
    assert smallest_ess(idata, [rv.name for rv in model.free_RVs if rv.size.eval() < 5]) > least_ess


@pytest.mark.parametrize("centred", [True, pytest.param(False, marks=slow)])
@pytest.mark.parametrize("name", latent_cases.LINEAR_GAUSSIAN)
def test_linear_gaussian_models_of_a_thousand_coordinates(name, centred):
    model, log_evidence, mean_scale = latent_cases.LINEAR_GAUSSIAN[name](1000, centred)
    idata = drive(model, 250)
    assert_evidence(idata, log_evidence)
    assert_mean(values(idata, "scale"), mean_scale)
    assert smallest_ess(idata, ["scale"]) > 500
    assert not values(idata, "rdim_path_length").any()


def test_a_regression_on_three_hundred_columns_is_made_diagonal():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(400, 300)) / 10
    y = rng.normal(design @ rng.normal(size=300))
    with pm.Model():
        pm.Normal("y", design @ pm.Normal("b", shape=300), pm.HalfNormal("scale"), observed=y)
        step = RejectionIndependenceMH()
        idata = run(step)
    spectrum, axes = np.linalg.eigh(design @ design.T)
    grid, width = np.linspace(0.3, 2, 400, retstep=True)
    log_joint = stats.norm.logpdf(y @ axes, 0, np.sqrt(spectrum + grid[:, None] ** 2)).sum(axis=1)
    assert_evidence(
        idata, special.logsumexp(log_joint + stats.halfnorm.logpdf(grid)) + np.log(width)
    )
    assert step.envelope.density.conditional.parts[0].layout.floats == 300


@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=slow)])
def test_a_latent_gaussian_process_keeps_its_long_length_scales(seed):
    x = np.linspace(0, 10, 25)
    y = np.sin(x) + 0.2 * np.random.default_rng(0).normal(size=25)
    with pm.Model():
        kernel = pm.HalfNormal("a") ** 2 * pm.gp.cov.ExpQuad(1, pm.Uniform("length", 0.5, 3))
        pm.Normal("y", pm.gp.Latent(cov_func=kernel).prior("f", x[:, None]), 0.2, observed=y)
        idata = drive(random_seed=seed)
    heights, lengths = np.arange(0.01, 5, 0.02), np.arange(0.51, 3, 0.02)
    spectrum, axes = np.linalg.eigh(
        np.exp(-((x[:, None] - x) ** 2) / 2 / lengths[:, None, None] ** 2)
    )
    scales = np.sqrt(heights[:, None, None] ** 2 * spectrum + 0.04 + 1e-6)
    log_joint = (
        stats.norm.logpdf(y @ axes, 0, scales).sum(axis=2) + stats.halfnorm.logpdf(heights)[:, None]
    )
    assert_mean(values(idata, "length") > 2.2, special.softmax(log_joint)[:, lengths > 2.2].sum())
    assert_evidence(idata, special.logsumexp(log_joint) + np.log(0.02**2 / 2.5))


@pytest.mark.parametrize("seed", range(3))
def test_twenty_cauchy_tails(seed):
    with pm.Model():
        pm.Cauchy("x", 0, 1, shape=20)
        idata = drive(random_seed=seed)
    beyond = 1 - (1 - 2 * stats.cauchy.sf(400)) ** 20
    assert_mean(np.abs(values(idata, "x")).max(axis=-1) > 400, beyond)
    assert_evidence(idata, 0)


def coupled_groups(likelihood, prior_scale):
    """Independent groups, spelled so that only the latent Gaussian can take them."""
    with pm.Model() as model:
        turn = np.linalg.qr(np.random.default_rng(0).normal(size=(40, 40)))[0]
        likelihood(turn @ pm.Normal("x", 0, prior_scale(), shape=40))
    return model


def by_quadrature(log_likelihood, log_prior, grid):
    """Return the log evidence and the posterior on a grid, given log p(y | φ, z) at normal z."""
    z, weights = np.polynomial.hermite_e.hermegauss(120)
    terms = log_likelihood(grid[:, None, None], z)
    log_joint = special.logsumexp(terms, axis=2, b=weights / weights.sum()).sum(axis=1) + log_prior(
        grid
    )
    return special.logsumexp(log_joint) + np.log(grid[1] - grid[0]), special.softmax(log_joint)


@slow
def test_sparse_counts_take_annealed_trials_and_local_steps():
    y = np.random.default_rng(1).poisson(np.exp(np.random.default_rng(2).normal(0, 1.8, 40)))
    model = coupled_groups(
        lambda eta: pm.Poisson("y", pt.exp(eta), observed=y.clip(max=8)),
        lambda: pm.HalfNormal("s", 2),
    )
    idata, grid = drive(model), np.arange(0.01, 4, 0.02)
    log_evidence, posterior = by_quadrature(
        lambda s, z: stats.poisson.logpmf(y.clip(max=8)[:, None], np.exp(s * z)),
        stats.halfnorm(0, 2).logpdf,
        grid,
    )
    assert np.isfinite(values(idata, "rdim_walk_acceptance")).all()
    for level in (0.05, 0.5, 0.97):
        index = posterior.cumsum().searchsorted(level)
        assert_mean(values(idata, "s") < grid[index] + 0.01, posterior.cumsum()[index])
    assert_evidence(idata, log_evidence)
    assert_sound(idata, model, 1000)


def test_quadratics_follow_a_dispersion_parameter():
    rng = np.random.default_rng(0)
    y = rng.negative_binomial(4, 4 / (4 + np.exp(2 + rng.normal(0, 0.4, 40))), (25, 40))
    model = coupled_groups(
        lambda eta: pm.NegativeBinomial(
            "y", mu=pt.exp(2 + eta), alpha=pm.Gamma("a", 2, 0.2), observed=y
        ),
        lambda: 0.4,
    )
    idata, grid = drive(model, 500), np.arange(2.5, 7, 0.05)

    def log_likelihood(a, z):
        return sum(stats.nbinom.logpmf(row[:, None], a, a / (a + np.exp(2 + 0.4 * z))) for row in y)

    log_evidence, posterior = by_quadrature(log_likelihood, stats.gamma(2, scale=5).logpdf, grid)
    assert_mean(values(idata, "a"), posterior @ grid)
    assert_evidence(idata, log_evidence)
    assert values(idata, "rdim_n_trials").mean() < 4 and not values(idata, "rdim_path_length").any()


@slow
@pytest.mark.parametrize(("size", "centred"), [(10, True), (40, False)])
def test_horseshoes(size, centred):
    y = np.random.default_rng(0).normal(size=size)
    y[:3] += [5, -3.5, 7]
    with pm.Model() as model:
        scale = pm.HalfCauchy("tau", 0.3) * pm.HalfCauchy("lam", 1, shape=size)
        b = pm.Normal("b", 0, scale) if centred else scale * pm.Normal("z", shape=size)
        pm.Normal("y", b, 1, observed=y)
        idata = drive()
    grid = np.exp(np.arange(-12, 12, 0.05))
    local, shared = (stats.halfcauchy(0, s).pdf(grid) * grid * 0.05 for s in (1, 0.3))
    each = stats.norm.pdf(y[:, None, None], 0, np.hypot(1, np.outer(grid, grid))) @ local
    joint = each.prod(axis=0) * shared
    assert_mean(np.log(values(idata, "tau")), joint @ np.log(grid) / joint.sum())
    assert_evidence(idata, np.log(joint.sum()))
    assert_sound(idata, model, 1000)


@slow
def test_hazards_under_vague_gamma_priors():
    rng = np.random.default_rng(1)
    exposure = rng.uniform(0, 3, (2, 30)) * (rng.random((2, 30)) < 0.8)
    deaths = rng.poisson(exposure * [[0.2], [0.4]])
    with pm.Model() as model:
        risk = pt.exp(pm.Normal("effect", 0, 1000) * np.array([[0], [1]]))
        pm.Poisson("y", exposure * risk * pm.Gamma("hazard", 0.01, 0.01, shape=30), observed=deaths)
        idata = drive()
    grid = np.linspace(-4, 5, 900)
    rates = 0.01 + exposure[0] + np.exp(grid)[:, None] * exposure[1]
    log_posterior = grid * deaths[1].sum() - np.log(rates) @ (0.01 + deaths.sum(axis=0))
    assert_mean(values(idata, "effect"), special.softmax(log_posterior) @ grid)
    assert_sound(idata, model, 1000)


def test_hidden_states_match_the_forward_algorithm():
    rng = np.random.default_rng(2)
    y = rng.normal(2 * (np.cumsum(rng.random(120) < 0.1) % 2), 0.8)
    with pm.Model():
        switch, state = pm.Beta("switch", 2, 8), pm.Bernoulli("state", 0.5, shape=120)
        moves = pt.switch(pt.neq(state[1:], state[:-1]), switch, 1 - switch)
        # Guarded both ways round, as pymc-extras' DiscreteMarkovChain comes to be.
        total = pt.switch(switch < 1, pt.log(2 * moves).sum(), -np.inf)
        pm.Potential("chain", pt.switch(pt.isnan(total), -np.inf, total))
        pm.Normal("y", 2 * state, 0.8, observed=y)
        idata = drive()
    grid = np.arange(0.001, 0.6, 0.002)[:, None]
    emissions = stats.norm.pdf(y[:, None], [0, 2], 0.8)
    forward = 0.002 * stats.beta.pdf(grid, 2, 8) * emissions[0] / 2
    for emission in emissions[1:]:
        forward = ((1 - grid) * forward + grid * forward[:, ::-1]) * emission
    assert_evidence(idata, np.log(forward.sum()))
    assert_mean(values(idata, "switch"), (grid * forward).sum() / forward.sum())
    assert_mean(values(idata, "state")[..., -1], forward[:, 1].sum() / forward.sum())


def test_one_hot_labels():
    rates = 4.0 * np.arange(1, 6)
    y = np.random.default_rng(0).poisson(rates[np.random.default_rng(1).integers(5, size=10)])
    with pm.Model():
        pm.Poisson("y", pm.Multinomial("z", 1, np.ones(5) / 5, shape=(10, 5)) @ rates, observed=y)
        idata = drive()
    joint = stats.poisson.pmf(y[:, None], rates) / 5
    assert_evidence(idata, np.log(joint.sum(axis=1)).sum())
    assert_mean(values(idata, "z")[..., 0, 2], joint[0, 2] / joint[0].sum())


@slow
def test_local_moves_carry_a_posterior_that_no_envelope_fits():
    """Three hundred heavy tails, mixed so that neither groups nor a Gaussian fit them."""
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(300, 300)))[0]
    with pm.Model():
        x = pm.Flat("x", shape=300)
        pm.Potential("shape", pm.logp(pm.StudentT.dist(3), turn @ x))
        idata = drive()
    assert np.isnan(values(idata, "rdim_unreached_mass")).all()
    beyond = np.abs(values(idata, "x") @ turn.T) > 3
    assert_mean(beyond.mean(axis=-1), 2 * stats.t(3).sf(3))
    assert smallest_ess(idata, ["x"]) > 0.15 * 4000
    assert "rdim_lead_x" not in idata.sample_stats


@slow
def test_a_field_that_no_envelope_fits_has_its_evidence_annealed():
    with pm.Model():
        x = pm.Laplace("x", 0, 1, shape=300)
        pm.Potential("chain", -pt.abs(pt.diff(x)).sum())
        idata = drive(draws=250)
    assert_mean(values(idata, "x").mean(axis=-1), 0)
    # Under a density that is homogeneous of degree one, its exponent follows a gamma law.
    assert_mean(-values(idata, "lp") - 300 * np.log(2), 300)
    evidence = log_marginal_likelihood(idata)
    # By a forward pass on a grid.
    assert evidence.reliable and abs(evidence.estimate + 253.335) < SIGMAS * evidence.mcse


@pytest.mark.parametrize(("effort", "is_fitted"), [(1.0, True), (0.0, False)])
def test_a_marginal_that_costs_too_much_is_left_to_local_moves(effort, is_fitted):
    model, rng = latent_cases.temporal(40, centred=True)[0], np.random.default_rng(0)
    posterior = posterior_of(model)
    with np.errstate(all="ignore"):
        option = latent.latent_fields(posterior, replace(Start.of(posterior), effort=effort), rng)[
            0
        ]
        assert (option.prepare() is not None) == is_fitted
