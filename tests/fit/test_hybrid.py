"""The hybrid chain as the fit sets it up, on small models that would not otherwise need one."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

from pymc_rdim import Envelope
from pymc_rdim.fit.hybrid import LocalMoves
from pymc_rdim.search.start import Start
from tests.support import assert_mean, posterior_of


def hybrid_draws(model):
    """Return each value variable's draws and the statistics, in the shape (1, draw, ...)."""
    posterior, rng = posterior_of(model), np.random.default_rng(0)
    with np.errstate(all="ignore"):
        envelope = Envelope.of(LocalMoves(posterior, Start.of(posterior)).carrying(None, rng))
        draws = envelope.chain(posterior, rng, 256).run(3000)
    assert envelope.is_hybrid
    space = posterior.space
    draws |= dict(zip(space.names, space.split(draws.pop("x")), strict=True))
    return {name: column[None] for name, column in draws.items()}


def test_counts_whose_trials_seldom_have_the_right_total():
    rng = np.random.default_rng(0)
    shares = rng.dirichlet(np.full(6, 5.0))
    y = rng.normal(rng.multinomial(100, shares), 2)
    with pm.Model() as model:
        pm.Normal("y", pm.Multinomial("z", 100, shares), 2, observed=y)
    counts = np.arange(101)
    each = stats.poisson.pmf(counts, 100 * shares[:, None]) * stats.norm.pdf(y[:, None], counts, 2)
    rest = each[1]
    for masses in each[2:]:
        rest = np.convolve(rest, masses)
    first = each[0] * rest[100 - counts]
    mean = first @ counts / first.sum()
    draws = hybrid_draws(model)
    assert (draws["z"].sum(axis=-1) == 100).all()
    assert_mean(draws["z"][..., 0], mean)
    assert_mean((draws["z"][..., 0] - mean) ** 2, first @ (counts - mean) ** 2 / first.sum())


@pytest.mark.slow
def test_an_orthant_that_few_trials_fall_in():
    with pm.Model() as model:
        pm.Exponential("z", 1, shape=16, default_transform=None)
    draws = hybrid_draws(model)
    assert draws["rdim_n_trials"].mean() > 4
    assert_mean(draws["z"].mean(axis=-1), 1)
    assert_mean((draws["z"] > 3).mean(axis=-1), np.exp(-3))


@pytest.mark.slow
def test_an_order_that_a_potential_imposes():
    with pm.Model() as model:
        z = pm.Normal("z", shape=12, initval=np.linspace(-1, 1, 12))
        pm.Potential("order", pt.switch((pt.diff(z) > 0).all(), 0, -np.inf))
    # The least of twelve uniforms has the mean 1 / 13.
    assert_mean(stats.norm.cdf(hybrid_draws(model)["z"][..., 0]), 1 / 13)


@pytest.mark.parametrize(
    ("mu", "kappa", "initval"),
    [(3.0, 10.0, None), (-3.1, np.float64(200), 0.0), (np.array([3.0, -2.8, 0.0]), 1.0, None)],
    ids=["near the cut", "narrow, and started opposite", "three wide ones"],
)
def test_an_angle_is_not_cut(mu, kappa, initval):
    with pm.Model() as model:
        pm.Laplace("z", 0, 1, shape=3)
        pm.VonMises("angle", mu=mu, kappa=kappa, initval=initval)
    offsets = hybrid_draws(model)["angle_circular__"] - mu
    for offset in np.moveaxis(np.atleast_3d(offsets), 2, 0):
        assert_mean(np.sin(offset), 0)
        assert_mean(np.cos(offset), stats.vonmises(kappa).expect(np.cos).real)
