"""The constant, the pool, the stacking and the audit, each against a known answer."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_rdim.budgets import POOR_MASS
from pymc_rdim.densities.pool import Pool
from pymc_rdim.densities.stacking import stack
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.learning.audit import audit, plan_from_pool
from pymc_rdim.learning.forecast import Pricing, Visits, choose_constant
from tests.support import SIGMAS, posterior_of


def normal(mean, scale, size=1):
    return StudentT(np.full(size, float(mean)), scale * np.eye(size), 1e7)


def posterior_with(prior):
    with pm.Model() as model:
        prior()
    return posterior_of(model)


def forecast(log_ratios, mass, trial_seconds, draw_seconds, log_c=None):
    visits = Visits(np.empty((len(mass), 0)), log_ratios, mass)
    return choose_constant(visits, 0.0, Pricing(trial_seconds, draw_seconds), log_c)


def test_a_forecast_predicts_a_chain_with_two_weights():
    """π/h is 1/2 on a fifth of the posterior, and 4/3 on the rest."""
    log_ratios, mass = np.log([0.5, 4 / 3]), np.array([0.2, 0.8])
    dominating = forecast(log_ratios, mass, 1e-6, 1e-6, log_c=np.log(2))
    assert dominating.trials == pytest.approx(2)
    assert dominating.autocorrelation_time == pytest.approx(1)
    # The ratios are binned 5% wide.
    clipped = forecast(log_ratios, mass, 1e-6, 1e-6, log_c=0.0)
    assert clipped.trials == pytest.approx(1 / (0.4 * 0.5 + 0.6), rel=0.03)
    assert clipped.autocorrelation_time == pytest.approx(
        0.2 + 0.8 * (2 / (0.75 / 0.8) - 1), rel=0.03
    )
    assert clipped.trials_per_ess == pytest.approx(mass @ np.exp(log_ratios), rel=0.03)


def test_the_constant_falls_as_trials_grow_dear():
    log_ratios = np.random.default_rng(0).normal(0.5, 1, 5000)
    cheap, dear = (forecast(log_ratios, np.ones(5000), s, 1e-4) for s in (1e-7, 1e-3))
    assert cheap.trials > 3 * dear.trials
    assert cheap.autocorrelation_time < dear.autocorrelation_time < 1.45
    far = forecast(np.r_[log_ratios, [12.0] * 100], np.ones(5100), 1e-3, 1e-4)
    assert far.unreached_mass == pytest.approx(100 / 5100, abs=0.002)


@pytest.mark.parametrize("seed", range(3))
def test_the_pool_weighs_proposals_that_each_miss_half(seed):
    pool = Pool(posterior_with(lambda: pm.Normal("x")), np.random.default_rng(seed))
    efficiencies = [pool.add(normal(mean, 0.7), 4000) for mean in (-1.5, 1.5, 0)]
    assert max(efficiencies[:2]) < 0.1 < 0.4 < pool.size / 12_000
    error = np.sqrt(1 / pool.size - 1 / 12_000)
    assert abs(pool.log_evidence) < SIGMAS * error
    trained, _ = pool.training(12_000)
    assert not np.isin(pool.x[pool.validation()[0]], trained).any()


def test_stacking_finds_the_mixture_and_drops_the_useless():
    rng = np.random.default_rng(0)
    parts = [normal(-4, 1), normal(4, 1), normal(0, 30)]
    x = rng.normal(np.where(rng.random(8000) < 0.8, -4, 4))[:, None]
    logp = np.logaddexp(
        np.log(0.8) + parts[0].log_density(x), np.log(0.2) + parts[1].log_density(x)
    )
    stacked = stack(parts, x, logp, np.ones(len(x)), most=5)
    assert stacked.components == tuple(parts[:2])
    assert stacked.weights[0] == pytest.approx(0.8, abs=SIGMAS * np.sqrt(0.16 / 8000))


@pytest.mark.parametrize("seed", range(3))
def test_walkers_drift_into_a_tail_that_no_trial_reaches(seed):
    posterior, rng = posterior_with(lambda: pm.Cauchy("x", 0, 1)), np.random.default_rng(seed)
    audits = []
    for density in (normal(0, 2), StudentT(np.zeros(1), np.eye(1), 1.0)):
        pool = Pool(posterior, rng)
        pool.add(density, 300)
        plan = plan_from_pool(posterior, pool, normal(0, 2), is_thorough=True, rng=rng)
        audits.append(audit(posterior, density.proposal(posterior), 1.0, plan, rng))
    # Past |x| = 7.1, π exceeds ten times c·h. Walkers are still on their way there.
    missing = 2 * stats.cauchy.sf(7.1)
    assert POOR_MASS < audits[0].visits.unreached_mass(1.0) < 2 * missing
    assert audits[1].visits.unreached_mass(1.0) == len(audits[1].outliers) == 0
