"""The climb, and the search on landscapes that hide their mass."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from benchmarks.hard_cases import sinusoid
from pymc_rdim import Envelope, fit_envelope
from pymc_rdim.budgets import Allowance
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.target.rough_prior import RoughPrior
from pymc_rdim.exact.target.space import Space
from pymc_rdim.search.findings import _surveyed, search
from pymc_rdim.search.peaks import rugged
from pymc_rdim.search.peaks.climb import climb
from pymc_rdim.search.probes import first_probes
from pymc_rdim.search.start import Start, Status
from tests.support import assert_evidence, assert_mean, drive, posterior_of, values

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def posterior_from(log_density, size, **fields):
    space = Space(("x",), ((size,),), ("float64",))
    none = np.zeros(size, bool)
    prior = RoughPrior(np.zeros(size), np.full(size, 5.0), boxed=none, unbounded=none)
    return Posterior(log_density, space, prior, np.zeros(size), 1e-2, **fields)


def surveyed(posterior, **hints):
    start, rng = replace(Start.of(posterior), **hints), np.random.default_rng(0)
    return _surveyed(posterior, start, first_probes(posterior, start.points, rng), rng)


def climbed(log_density, start, **options):
    x = np.array([start], dtype=float)
    return climb(
        posterior_from(log_density, len(start)), x, log_density(x), np.eye(len(start)), **options
    )


def test_a_climb_finds_the_peak_and_covariance_of_an_ill_conditioned_gaussian():
    mean, root = np.array([3.0, -2, 1]), np.array([[1e-3, 0, 0], [1, 1e-2, 0], [-2, 1, 3]])
    whitener = np.linalg.inv(root)
    ends = climbed(lambda x: -0.5 * (((x - mean) @ whitener.T) ** 2).sum(axis=1), [0, 0, 0])
    assert ends.regular[0]
    assert np.abs(whitener @ (ends.x[0] - mean)).max() < 0.2
    np.testing.assert_allclose(np.linalg.svd(whitener @ ends.frame[0])[1], 1, rtol=0.01)


def test_a_climb_that_ends_at_a_wall_is_not_regular():
    ends = climbed(lambda x: np.where(x[:, 0] < 1, x[:, 0] - x[:, 1] ** 2, -np.inf), [-2, 1])
    assert 0 < ends.x[0, 0] < 1
    assert not ends.regular[0]


def test_a_climb_stops_in_a_known_mode():
    ends = climbed(lambda x: -(x**4).sum(axis=1), [4, 3], is_known=lambda x, logp: logp > -5)
    assert ends.merged[0]


def test_a_smooth_posterior_is_not_taken_for_rugged():
    calls = []

    def log_density(x):
        calls.append(len(x))
        return stats.t.logpdf(x - 1, 3, scale=0.1).sum(axis=1)

    survey = surveyed(posterior_from(log_density, 4, runs_user_code=True))
    assert not survey.rugged.any()
    assert sum(calls) < rugged.FIRST_SCAN.least / 2


def test_a_search_says_when_its_budget_ends_first(monkeypatch):
    posterior = replace(posterior_of(sinusoid(np.random.default_rng(1)).model), cost=1e-2)
    done = search(posterior, Start.of(posterior), np.random.default_rng(0)).report
    monkeypatch.setattr(rugged, "ALL_SCANS", Allowance(0, 5000, 5000))
    cut = search(posterior, Start.of(posterior), np.random.default_rng(0)).report
    assert (done.status, cut.status) == (Status.COMPLETE, Status.UNFINISHED)
    assert 0 < done.unseen_mass < 0.03 < cut.unseen_mass


def test_a_narrow_peak_on_a_wide_one():
    with pm.Model():
        x = pm.Normal("x", 0, 3, shape=5)
        parts = [pm.MvNormal.dist(x, width**2 * np.eye(5)) for width in (1, 0.01)]
        pm.Mixture("y", [0.5, 0.5], parts, observed=np.ones(5))
        idata = drive()
    masses = [stats.norm.pdf(1, 0, np.hypot(3, width)) ** 5 / 2 for width in (1, 0.01)]
    assert_mean(np.abs(values(idata, "x") - 1).max(axis=-1) < 0.05, masses[1] / sum(masses))
    assert_evidence(idata, np.log(sum(masses)))


def test_spikes_of_several_integers():
    with pm.Model():
        pm.ZeroInflatedPoisson("k", 0.7, [1000, 300])
        pm.Normal("x")
        zero = values(drive(), "k") == 0
    assert_mean(zero[..., 0], 0.3)
    assert_mean(zero.all(axis=-1), 0.09)


@pytest.mark.parametrize("unit", [1e-15, 1e12])
def test_modes_at_any_scale(unit):
    with pm.Model():
        x = pm.Normal("x", 0, 2 * unit, shape=2)
        pm.Normal("y", (x / unit - 0.5) ** 2, 0.2, observed=[4.0, 4.0])
        idata = drive()
    grid = np.linspace(-4, 4, 8001)
    density = stats.norm.pdf(grid, 0, 2) * stats.norm.pdf((grid - 0.5) ** 2, 4, 0.2)
    assert_mean(values(idata, "x")[..., 0] < 0, density[grid < 0].sum() / density.sum())


def test_every_labelling_of_a_mixture_with_weights_is_drawn(tmp_path):
    centres, counts = np.array([-12.0, -6, 0, 6, 12]), np.array([5, 10, 15, 10, 5])
    y = np.repeat(centres, counts) + 0.2 * np.random.default_rng(0).normal(size=45)
    with pm.Model():
        weights, mu = pm.Dirichlet("w", np.ones(5)), pm.Normal("mu", 0, 10, shape=5)
        pm.NormalMixture("y", w=weights, mu=mu, sigma=0.2, observed=y)
        fit_envelope(rng=1, progressbar=False).save(tmp_path / "fit")
        idata = drive(envelope=Envelope.load(tmp_path / "fit"))
    # The clusters are so far apart that each labelling's evidence is conjugate.
    groups = np.split(y, np.cumsum(counts)[:-1])
    known = sum(
        stats.multivariate_normal(cov=100 + 0.04 * np.eye(len(g))).logpdf(g) for g in groups
    )
    known += stats.dirichlet_multinomial.logpmf(counts, np.ones(5), 45)
    known -= stats.multinomial.logpmf(counts, 45, np.full(5, 0.2)) - 45 * np.log(0.2)
    assert_evidence(idata, known + np.log(120))
    orders = values(idata, "mu").argsort(axis=-1)
    assert len(np.unique(orders.reshape(-1, 5), axis=0)) == 120
    assert_mean(np.take_along_axis(values(idata, "w"), orders, -1)[..., 2], 16 / 50)


def test_a_phase_whose_ends_meet_is_one_mode():
    with pm.Model():
        phase = pm.Uniform("phase", 0, 2 * np.pi)
        pm.Potential("pull", 30 * pm.math.cos(phase) + 20 * pm.math.cos(pm.Normal("x", 0, 0.1)))
        envelope = fit_envelope(rng=1, progressbar=False)
        assert envelope.report.modes == 1
        assert_mean(values(drive(envelope=envelope), "phase") < np.pi, 0.5)


def test_a_partial_hint_is_completed_by_the_search():
    def log_density(x):
        needle = 25 - ((x[:, 0] - 3) / 1e-4) ** 2 - ((x[:, 1] + 4) / 0.1) ** 2
        return np.logaddexp(-0.5 * ((x / 2) ** 2).sum(axis=1), needle)

    def highest(**hints):
        return surveyed(replace(posterior_from(log_density, 2), cost=1e-5), **hints).peaks[0].logp

    assert highest() < 1
    assert highest(partial_hints=(np.array([3, np.nan]),)) > 24
