"""Likelihoods that are only estimated, without bias."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_rdim
from pymc_rdim import black_box
from pymc_rdim.errors import ModelError
from pymc_rdim.fit.given import with_constant
from pymc_rdim.model.target import Target
from pymc_rdim.runs.fitted import fit_target
from tests.support import ALPHA, SIGMAS, assert_mean, drive, run, values

LOG_EVIDENCE = stats.norm.logpdf(1, 0, 1.25**0.5)


def estimate(x, rng):
    """Estimate N(1; x, 0.5), with more noise on one side, so that any bias moves the posterior."""
    sd = 1.3 * special.expit(4 * (x - 0.8))
    return -2 * (x - 1) ** 2 - np.log(np.pi / 2) / 2 + sd * rng.standard_normal() - sd**2 / 2


def noisy_model(fn=estimate, use=lambda result: result + 0, **options):
    """Return a model whose posterior is N(0.8, 0.2)."""
    with pm.Model() as model:
        result = black_box(fn, pm.Normal("x"), noisy=True, **options)
        pm.Potential("likelihood", use(pm.Deterministic("estimate", result)))
    return model


def assert_evidence(idata, known):
    evidence = pymc_rdim.log_marginal_likelihood(idata)
    assert abs(evidence.estimate - known) < SIGMAS * evidence.mcse < 0.2


@pytest.fixture(scope="module")
def fitted():
    model = noisy_model()
    return fit_target(Target(model, model.value_vars), np.random.default_rng(0), progressbar=False)


def test_the_posterior_and_evidence_are_exact_and_the_state_keeps_its_estimate(fitted):
    idata = drive(fitted.target.model, envelope=fitted.envelope)
    x = values(idata, "x")
    assert_mean(x, 0.8)
    assert_mean((x - 0.8) ** 2, 0.2)
    assert_evidence(idata, LOG_EVIDENCE)
    assert np.allclose(values(idata, "lp"), values(idata, "estimate") + stats.norm.logpdf(x))
    assert 0.2 < values(idata, "rdim_noise").mean() < 1.3
    assert fitted.target.fault is None and not fitted.envelope.is_hybrid


@pytest.mark.parametrize("is_broken", [False, True], ids=["kept", "estimated again"])
def test_the_chain_leaves_the_posterior_invariant(fitted, is_broken):
    posterior, rng = fitted.posterior, np.random.default_rng(1)
    # A state's estimate is size-biased: of many points that are alike, a luckier one is likelier.
    x = rng.normal(0.8, 0.2**0.5, (2000, 1, 1)) + 1e-9 * rng.random((2000, 16, 1))
    logp = posterior.log_density(x.reshape(-1, 1)).reshape(2000, 16)
    starts = x[np.arange(2000), (logp + rng.gumbel(size=logp.shape)).argmax(axis=1)]
    # Under a low c, the outer test does all the work.
    envelope = with_constant(fitted.envelope, LOG_EVIDENCE - 4)
    chain, ends = envelope.chain(posterior, rng, 256), []
    for state in starts:
        for _ in range(4):
            chain.restart(state + 1e-9 * rng.random() * is_broken)
            (state,) = chain.run(1)["x"]
        ends.append(state[0])
    assert np.mean(np.abs(ends - starts[:, 0]) > 1e-6) > 0.5
    assert (stats.ttest_1samp(ends, 0.8).pvalue < ALPHA) == is_broken


def test_an_integer_gets_a_new_estimate_in_each_trial():
    def noisy_count(k, rng):
        return -0.5 * k + rng.standard_normal() - 0.5

    with pm.Model() as model:
        pm.Potential("y", black_box(noisy_count, pm.DiscreteUniform("k", 0, 3), noisy=True))
    idata, masses = drive(model, 500), np.exp(-0.5 * np.arange(4)) / 4
    assert_mean(values(idata, "k"), np.arange(4) @ masses / masses.sum())
    assert_evidence(idata, np.log(masses.sum()))
    assert abs(values(idata, "rdim_noise").mean() - 1) < SIGMAS / np.sqrt(2 * 124)


@pytest.mark.parametrize("vectorized", [False, True])
def test_calls_with_the_same_arguments_are_independent(vectorized):
    def draw(x, rng):
        return [r.standard_normal() for r in rng] if vectorized else rng.standard_normal()

    with pm.Model() as model:
        x, options = pm.Normal("x"), {"noisy": True, "vectorized": vectorized}
        each = black_box(draw, x * np.ones(2), signature="()->()", **options)
        pm.Potential("y", each.sum() + black_box(draw, x, **options))
        pm.Potential("z", black_box(draw, x, **options))
    logp = Target(model, model.value_vars).log_density(1e-9 * np.arange(1000.0)[:, None])
    assert abs(logp.var() / 4 - 1) < SIGMAS * np.sqrt(2 / 1000)


def test_draws_are_the_same_on_workers_and_after_a_resume(fitted, tmp_path):
    options = {"envelope": fitted.envelope, "chains": 2}
    whole = drive(noisy_model(), 60, **options)
    with ThreadPoolExecutor(2) as pool:
        drive(noisy_model(), 30, executor=pool, checkpoint=tmp_path / "run.db", **options)
    resumed = drive(noisy_model(), 60, checkpoint=tmp_path / "run.db", **options)
    for name in ("x", "estimate"):
        assert np.array_equal(values(whole, name), values(resumed, name))


def test_a_reused_step_does_not_take_noise_for_a_change(fitted):
    with fitted.target.model:
        step = pymc_rdim.RejectionIndependenceMH(envelope=fitted.envelope)
        built = step._unchecked
        idata = [run(step, 50, tune=10) for _ in range(2)][1]
    assert step._unchecked is built
    assert values(idata, "rdim_noise")[0, 0] == built.noise
    kept = values(idata, "lp") - stats.norm.logpdf(values(idata, "x"))
    assert np.allclose(kept, values(idata, "estimate"))


@pytest.mark.parametrize(
    "use",
    [
        pt.exp,
        lambda r: r / 2,
        lambda r: 2 * r,
        lambda r: 1 - r,
        lambda r: r + r,
        lambda r: r + np.zeros(3),
        lambda r: pt.switch(r > -3, 0, -np.inf),
    ],
)
def test_a_biased_use_is_refused(use):
    with pytest.raises(ModelError, match=r"black_box\(estimate\).*'likelihood'.*bias"):
        drive(noisy_model(use=use))


def test_a_logp_may_add_the_estimate():
    def logp(value, x):
        return pt.switch(x > -9, 1 * black_box(estimate, x, shape=(), noisy=True) - value, -np.inf)

    with pm.Model() as model:
        pm.CustomDist("y", pm.Normal("x"), logp=logp, observed=0.0)
    assert_evidence(drive(model, 200), LOG_EVIDENCE)


def test_steps_that_would_not_keep_the_estimate_are_refused():
    with noisy_model() as model:
        with pytest.raises(ModelError, match=r"black_box\(estimate\) is noisy, so an involutive"):
            pymc_rdim.InvolutiveRandomWalk()
        pm.Normal("other")
        with pytest.raises(ModelError, match="a step on some of the variables"):
            pymc_rdim.RejectionIndependenceMH([model["x"]])


def test_a_function_must_declare_its_noise_and_draw_it_from_rng():
    own = np.random.default_rng(0)
    with pytest.raises(TypeError, match="keyword rng"):
        noisy_model(lambda x: 0.0)
    with pytest.raises(ModelError, match="from its rng"):
        drive(noisy_model(lambda x, rng: estimate(x, own)))
    with pm.Model(), pytest.raises(ModelError, match="noisy=True"):
        pm.Potential("y", black_box(lambda x: estimate(x, own), pm.Normal("x")))
        drive()
