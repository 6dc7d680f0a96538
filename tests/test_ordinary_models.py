"""Small, ordinary models must be right without a search, a fit or a chain that they do not need."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_rdim import diagnose, fit_envelope
from pymc_rdim.exact.tuner import fit_frame
from pymc_rdim.normalising import prior_mass
from pymc_rdim.search import findings
from tests.support import SIGMAS, assert_evidence, assert_mean, drive, posterior_of, values


def repeated_counts(prior_rate=0.3):
    rng = np.random.default_rng(28)
    y = rng.binomial(rng.poisson(4, (40, 1)), 0.4, (40, 3))
    with pm.Model() as model:
        density = pm.Gamma("density", 2, prior_rate)
        present = pm.Poisson("present", density, shape=40, initval=y.max(1) + 1)
        pm.Binomial("y", present[:, None], pm.Beta("p", 1, 1), observed=y)
    return model


def test_counts_with_no_upper_bound_are_summed_out():
    # Known by quadrature, with the counts summed out.
    idata = drive(repeated_counts())
    assert "states summed out" in diagnose(idata).method
    assert_mean(values(idata, "density"), 4.545)
    assert_evidence(idata, -200.655, 0.001)


def test_counts_are_not_cut_off_where_they_have_mass():
    with pm.Model() as model:
        pm.Poisson("count", pm.Gamma("rate", 400, 8), shape=16, initval=np.zeros(16, int))
    idata = drive(model, 300)
    assert "states summed out" not in diagnose(idata).method
    assert_mean(values(idata, "count").mean(axis=-1), 50)


def test_a_prior_that_a_transform_restricts_is_integrated_with_no_fit(monkeypatch):
    monkeypatch.setattr(prior_mass, "_fitted_sampler", None)
    with pm.Model() as model:
        ordered = pm.distributions.transforms.ordered
        pm.Normal("cuts", [0, 1], pm.Exponential("sigma", 1), transform=ordered, initval=[0, 1])
    stored = drive(model, 10).sample_stats
    known = np.log(stats.expon.expect(lambda sigma: stats.norm.cdf(1 / sigma / np.sqrt(2))))
    error = stored["rdim_log_prior_mass"].max() - known
    assert abs(error) < SIGMAS * stored["rdim_constants_mcse"].max() < 0.05


@pytest.mark.slow
def test_rounding_in_a_funnels_neck_is_not_taken_for_ruggedness(monkeypatch):
    def smooth(survey, rng):
        assert not survey.rugged.any()

    monkeypatch.setattr(findings, "SEARCHERS", (*findings.SEARCHERS[:3], smooth))
    y = np.random.default_rng(0).normal(0, [1, 1, 0.2], (4, 3))
    with pm.Model():
        root, _, _ = pm.LKJCholeskyCov("root", n=3, eta=2, sd_dist=pm.HalfCauchy.dist(2.5))
        pm.Normal("y", pm.MvNormal("steps", np.zeros(3), chol=root, shape=(4, 3)), 0.3, observed=y)
        assert fit_envelope().density.kind == "latent"


def test_a_frame_survives_gradients_that_overflow():
    with pm.Model() as model:
        pm.Normal("x", shape=3)
    x = np.random.default_rng(0).normal(size=(48, 3))
    gradients = -x * np.r_[1e200, np.ones(47)][:, None]
    with np.errstate(all="ignore"):
        frame = fit_frame(posterior_of(model), x, gradients)
    assert np.isfinite(frame.stretch(x)).all()
