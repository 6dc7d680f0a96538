"""Levels, owners of terms and the pattern of Q may all move with φ, and are read across it."""

import itertools

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

from pymc_rdim.fit.fit import best_candidate
from pymc_rdim.reductions import independent_groups, latent_fields, marginal, summed_states
from pymc_rdim.reductions.groups import terms
from pymc_rdim.search.start import Start
from tests.support import assert_evidence, assert_mean, drive, posterior_of, values

# Each case returns its model, a grid of its variable "n", and the log of the joint mass on it.
TOPS = np.arange(1, 9)


def hidden_levels(states, pmf, top=lambda: pm.DiscreteUniform("n", 1, 8)):
    """Twenty noisy states, drawn under n = 7. A fit starts at n = 4 or so."""
    rng, levels = np.random.default_rng(0), np.arange(-8, 9)
    y = rng.normal(rng.choice(levels, 20, p=pmf(levels, 7)), 0.5)
    with pm.Model() as model:
        pm.Normal("y", states(top()), 0.5, observed=y)
    each = pmf(levels, TOPS[:, None]) @ stats.norm.pdf(y, levels[:, None], 0.5)
    return model, TOPS, np.log(each).sum(axis=1) - np.log(8)


def binomial_with_unknown_n():
    return hidden_levels(
        lambda n: pm.Binomial("z", n, 0.7, shape=20), lambda z, n: stats.binom.pmf(z, n, 0.7)
    )


def beta_binomial_with_unknown_n():
    return hidden_levels(
        lambda n: pm.BetaBinomial("z", n=n, alpha=2, beta=1, shape=(4, 5)).ravel(),
        lambda z, n: stats.betabinom.pmf(z, n, 2, 1),
    )


def variable_upper_bound():
    return hidden_levels(
        lambda n: pm.DiscreteUniform("z", 0, n, shape=20),
        lambda z, n: stats.randint.pmf(z, 0, n + 1),
    )


def variable_lower_bound():
    return hidden_levels(
        lambda n: pm.DiscreteUniform("z", -n, 0, shape=20),
        lambda z, n: stats.randint.pmf(z, -n, 1),
    )


def bound_that_is_the_floor_of_a_real():
    return hidden_levels(
        lambda n: pm.DiscreteUniform("z", 0, n, shape=20),
        lambda z, n: stats.randint.pmf(z, 0, n + 1),
        top=lambda: pm.Deterministic("n", pt.floor(pm.Uniform("reach", 1, 9))),
    )


def categories_that_are_masked():
    return hidden_levels(
        lambda n: pm.Categorical("z", pt.le(np.arange(9), n) / (n + 1), shape=20),
        lambda z, n: stats.randint.pmf(z, 0, n + 1),
    )


def unknown_total(y):
    shares, totals, y = np.array([0.5, 0.3, 0.2]), np.arange(30), np.array(y)
    with pm.Model() as model:
        counts = pm.Multinomial("c", pm.Poisson("n", 4.0), shares, shape=y.shape)
        pm.Poisson("y", 0.5 + 2 * counts, observed=y)
    cells = np.array(list(itertools.product(totals, repeat=3)))
    chances = stats.multinomial.pmf(cells, cells.sum(axis=1), shares)
    log_joint = stats.poisson.logpmf(totals, 4)
    for row in np.atleast_2d(y):
        likelihoods = stats.poisson.pmf(row, 0.5 + 2 * cells).prod(axis=1)
        log_joint += np.log(np.bincount(cells.sum(axis=1), chances * likelihoods)[totals])
    return model, totals, log_joint


def multinomial_with_unknown_total():
    return unknown_total([9, 5, 4])


def rows_that_share_an_unknown_total():
    return unknown_total([[5, 3, 4], [7, 2, 1], [4, 6, 2]])


def labels_that_may_be_tied(lag):
    rng, every = np.random.default_rng(0), np.array(list(itertools.product([0, 1], repeat=16)))
    shift = np.eye(16, k=lag)
    y = rng.normal(rng.integers(2, size=16) @ (2 * np.eye(16) + 0.7 * shift), 0.6)
    with pm.Model() as model:
        z, n = pm.Bernoulli("z", 0.5, shape=16), pm.Bernoulli("n", 0.3)
        pm.Normal("y", 2 * z + 0.7 * n * (z @ shift), 0.6, observed=y)
    means = [every @ (2 * np.eye(16) + 0.7 * n * shift) for n in (0, 1)]
    log_sums = special.logsumexp(stats.norm.logpdf(y, means, 0.6).sum(axis=2), axis=1)
    return model, np.arange(2), log_sums + np.log([0.7, 0.3]) - 16 * np.log(2)


def labels_tied_to_their_neighbours():
    return labels_that_may_be_tied(1)


def labels_tied_further_apart():
    return labels_that_may_be_tied(3)


def linear(prior, grid, log_prior, design, truth, noise):
    """Forty normal effects, seen through a matrix that depends on n, in NumPy or PyTensor."""
    rng = np.random.default_rng(0)
    y = rng.normal(design(np, truth) @ rng.normal(size=40), noise)
    with pm.Model() as model:
        pm.Normal("y", design(pt, prior()) @ pm.Normal("x", shape=40), noise, observed=y)
    covariances = (design(np, n) @ design(np, n).T + noise**2 * np.eye(40) for n in grid)
    likelihoods = [stats.multivariate_normal.logpdf(y, cov=cov) for cov in covariances]
    return model, grid, log_prior + likelihoods


LAGS = np.subtract.outer(np.arange(40), np.arange(40))


def kernel_of_unknown_width(shape=lambda m, r: m.maximum(0, 1 - r)):
    grid = np.arange(1.005, 12, 0.01)
    return linear(
        lambda: pm.LogNormal("n", np.log(2.5), 0.7),
        grid,
        stats.lognorm(0.7, scale=2.5).logpdf(grid) + np.log(0.01),
        lambda m, width: shape(m, np.abs(LAGS) / width),
        truth=5,
        noise=0.1,
    )


def epanechnikov_kernel():
    return kernel_of_unknown_width(lambda m, r: m.where(r < 1, 1 - r**2, 0))


def integer_lag(longest=8, truth=7):
    return linear(
        lambda: pm.DiscreteUniform("n", 1, longest),
        np.arange(1, longest + 1),
        np.full(longest, -np.log(longest)),
        lambda m, lag: np.eye(40) + 0.6 * m.isclose(1.0 * LAGS, 1.0 * lag),
        truth=truth,
        noise=0.3,
    )


def one_lag_of_twenty():
    return integer_lag(20, 17)


def groups_tied_by_a_switch():
    return linear(
        lambda: pm.Bernoulli("n", 0.3),
        np.arange(2),
        np.log([0.7, 0.3]),
        lambda m, is_on: np.eye(40) + 0.4 * is_on * (LAGS == 1),
        truth=1,
        noise=0.3,
    )


def groups_tied_past_a_threshold():
    grid = np.arange(-5.99, 6, 0.02)
    return linear(
        lambda: pm.Normal("n"),
        grid,
        stats.norm.logpdf(grid) + np.log(0.02),
        lambda m, pull: np.eye(40) + m.maximum(0, pull - 0.5) * (LAGS == 1),
        truth=1.2,
        noise=0.3,
    )


@pytest.mark.parametrize(
    "case",
    [
        binomial_with_unknown_n,
        beta_binomial_with_unknown_n,
        variable_upper_bound,
        variable_lower_bound,
        bound_that_is_the_floor_of_a_real,
        categories_that_are_masked,
        multinomial_with_unknown_total,
        labels_tied_to_their_neighbours,
        labels_tied_further_apart,
        kernel_of_unknown_width,
        pytest.param(epanechnikov_kernel, marks=pytest.mark.slow),
        integer_lag,
        one_lag_of_twenty,
        groups_tied_by_a_switch,
        groups_tied_past_a_threshold,
    ],
)
def test_the_posterior_and_evidence_are_right(case):
    model, grid, log_joint = case()
    idata, masses = drive(model), special.softmax(log_joint)
    assert_evidence(idata, special.logsumexp(log_joint))
    assert_mean(values(idata, "n"), masses @ grid)


@pytest.mark.parametrize(
    "case", [variable_upper_bound, variable_lower_bound, categories_that_are_masked]
)
def test_states_that_never_come_near_their_bound_are_still_summed_under_it(case):
    model, grid, log_joint = case()
    posterior = posterior_of(model)
    with np.errstate(all="ignore"):
        (option,) = summed_states(posterior, Start.of(posterior), np.random.default_rng(0))
        found = option.prepare().inner.log_density(1.0 * grid[:, None])
    np.testing.assert_allclose(found, log_joint, rtol=1e-6)


def evidence_through(reductions, model):
    """Return the log of the mean weight of the first reduction's trials, or None if it has none."""
    posterior, rng = posterior_of(model), np.random.default_rng(0)
    with np.errstate(all="ignore"):
        for option in reductions(posterior, Start.of(posterior), rng):
            if (reduction := option.prepare()) is None:
                continue
            inner = best_candidate(reduction.inner, reduction.start, rng)
            if (lift := reduction.lift(inner, rng)) is not None:
                x, log_h = lift.proposal.draw(rng, 1000)
                return special.logsumexp(posterior.log_density(x) - log_h, b=1 / 1000)
    return None


@pytest.mark.parametrize("read_across", ["both", "the fit", "neither"])
@pytest.mark.parametrize(
    ("reductions", "case"),
    [
        (summed_states, rows_that_share_an_unknown_total),
        (latent_fields, integer_lag),
        (summed_states, multinomial_with_unknown_total),
        (independent_groups, groups_tied_past_a_threshold),
        pytest.param(latent_fields, kernel_of_unknown_width, marks=pytest.mark.slow),
    ],
)
def test_a_reduction_is_right_or_declines_unless_it_reads_only_the_start(
    reductions, case, read_across, monkeypatch
):
    starts = []

    def only_the_start(posterior, x, hyperparameters, rng):
        starts.append(x[None, hyperparameters])
        return x[None]

    if read_across != "both":
        monkeypatch.setattr(marginal, "across_the_prior", only_the_start)
        monkeypatch.setattr(terms, "across_the_prior", only_the_start)
    if read_across == "neither":
        monkeypatch.setattr(marginal, "across_the_fit", lambda *_: starts[-1])
    model, _, log_joint = case()
    found = evidence_through(reductions, model)
    is_wrong = found is not None and abs(found - special.logsumexp(log_joint)) > 0.5
    assert is_wrong == (read_across == "neither")
