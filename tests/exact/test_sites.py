"""A scan leaves its target unchanged, even if its sites are not independent as it was told."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

from pymc_rdim.exact import sites as module
from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.moves import LocalMove, Walkers
from pymc_rdim.exact.sites import Sites, find_sites
from tests.support import ALPHA, posterior_of

COUNT, SIZE, RHO, SHARES = 6000, 6, 0.8, [0.6, 0.3, 0.1]


@pytest.fixture(scope="module")
def posterior():
    """A mean, then a chain around it, then labels that index a table."""
    with pm.Model() as model:
        x = pm.Flat("x", shape=SIZE) - pm.Normal("mean")
        pm.Potential("first", -(x[0] ** 2) / 2)
        pm.Potential("links", -((x[1:] - RHO * x[:-1]) ** 2) / 2 / (1 - RHO**2))
        labels = pm.Categorical("labels", np.ones(3) / 3, shape=4)
        pm.Potential("table", pt.constant(np.log(SHARES))[labels])
    return posterior_of(model)


def exact(rng):
    lags = np.abs(np.subtract.outer(range(SIZE), range(SIZE)))
    mean, x = rng.normal(size=(COUNT, 1)), rng.multivariate_normal([0] * SIZE, RHO**lags, COUNT)
    labels = rng.choice(3, (COUNT, 4), p=SHARES) + rng.uniform(-0.5, 0.5, (COUNT, 4))
    return np.hstack([x + mean, mean, labels])


def scan_of(posterior, rng):
    population = exact(rng)[:64]
    frame = Ellipsoid.upright(population.mean(axis=0), population.std(axis=0))
    return LocalMove(population, frame, 0.5, sites=find_sites(posterior, population, frame, rng))


@pytest.fixture(autouse=True)
def quietly():
    with np.errstate(all="ignore"):
        yield


def test_a_chain_is_stepped_in_two_halves_and_labels_all_at_once(posterior):
    move = scan_of(posterior, np.random.default_rng(0))
    found = [sites.members.ravel().tolist() for sites in move.sites]
    assert found == [[0, 2, 4], [1, 3, 5], [7, 8, 9, 10]]
    assert move.lone_coordinates.tolist() == [SIZE]


def test_steps_of_independent_sites_need_no_correction_of_the_whole(posterior):
    rng = np.random.default_rng(0)
    move, x = scan_of(posterior, rng), exact(rng)[:200]
    for sites in move.sites:
        y, correction = sites.propose(posterior, move.population, move.frame, x, rng)
        assert (y != x)[:, sites.members].mean() > 0.5
        change = posterior.log_density(y) - posterior.log_density(x)
        np.testing.assert_allclose(change + correction, 0, atol=1e-8)


@pytest.mark.parametrize("kind", ["true sites", "false sites", "false sites that are believed"])
def test_invariance(posterior, kind, monkeypatch):
    rng = np.random.default_rng(0)
    move = scan_of(posterior, rng)
    if kind != "true sites":
        even, odd, labels = move.sites
        owner = np.where(even.owner >= 0, 2 * even.owner, np.where(odd.owner >= 0, 1, -1))
        move = replace(move, sites=(Sites(np.arange(SIZE)[:, None], owner), labels))
    if is_broken := kind.endswith("believed"):
        right = module.Sites.propose
        monkeypatch.setattr(module.Sites, "propose", lambda *a: (right(*a)[0], np.inf))
    start = exact(rng)
    ends = move.run(posterior, Walkers.at(posterior, start), 6, rng).x
    assert (ends != start).mean(axis=0).min() > 0.3
    pairs = (np.column_stack([x, posterior.log_density(x)]) for x in (ends, exact(rng)))
    pvalue = stats.ks_2samp(*pairs, method="asymp").pvalue.min()
    assert ((posterior.size + 1) * pvalue > ALPHA) != is_broken
