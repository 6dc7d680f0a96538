"""One call to the user's code for each subject."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

from pymc_rdim import Envelope, black_box, log_marginal_likelihood
from pymc_rdim.exact.proposals import Path
from pymc_rdim.model.target import Target
from pymc_rdim.reductions import emulated_calls, latent_fields
from pymc_rdim.reductions.emulator.density import Emulated, Emulator
from pymc_rdim.runs.fitted import fit_target
from tests.support import SIGMAS, assert_mean, drive, error_in_sigmas, values

SUBJECTS, TIMES, SD = 25, np.array([0.5, 1.0, 2.0]), 0.3
DOSES = np.linspace(2, 4, SUBJECTS)


def decay(log_rate, dose):
    return dose[..., None] / (1 + np.exp(log_rate)[..., None] * TIMES)


_rng = np.random.default_rng(0)
Y = _rng.normal(decay(_rng.normal(0.3, 0.5, SUBJECTS), DOSES), SD)


def log_likelihood(log_rate, dose, y):
    return (-0.5 * ((y - decay(log_rate, dose)) / SD) ** 2 - np.log(SD * 2.5066283)).sum(axis=-1)


def population(spelling="broadcast"):
    with pm.Model() as model:
        mean = pm.Normal("mean")
        if spelling == "looped":
            own, order = pm.Normal("own", mean, 0.5, shape=SUBJECTS), np.roll(range(SUBJECTS), 3)
            curves = pt.stack([black_box(decay, own[j], DOSES[j]) for j in order])
            pm.Normal("y", curves, SD, observed=Y[order])
            return model
        own = mean + 0.5 * pm.Normal("z", shape=SUBJECTS)
        if spelling == "likelihood":
            options = {"signature": "(),(),(t)->()", "vectorized": True}
            pm.Potential("y", black_box(log_likelihood, own, DOSES, Y, **options))
        else:
            curves = black_box(decay, own, DOSES, signature="(),()->(t)", vectorized=True)
            pm.Normal("y", curves, SD, observed=Y)
    return model


@pytest.fixture(scope="module")
def known():
    """Return the posterior mean of ``mean`` and the log evidence, by quadrature."""
    grid, step = np.linspace(-4, 4, 401, retstep=True)
    likelihoods = np.exp(log_likelihood(grid[:, None], DOSES, Y))
    logp = np.log(stats.norm.pdf(grid, grid[:, None], 0.5) @ likelihoods * step).sum(axis=1)
    logp += stats.norm.logpdf(grid)
    return special.softmax(logp) @ grid, special.logsumexp(logp, b=step)


@pytest.fixture(scope="module")
def fitted():
    """Return a fit whose trials can take a path, as independent groups' cannot."""
    model = population()
    with mock.patch("pymc_rdim.fit.fit.REDUCTIONS", (emulated_calls, latent_fields)):
        return fit_target(
            Target(model, model.value_vars), np.random.default_rng(0), progressbar=False
        )


@pytest.mark.parametrize("spelling", ["looped", "likelihood"])
def test_a_population_takes_few_calls_and_is_exact(spelling, known):
    idata = drive(population(spelling), 150)
    evidence = log_marginal_likelihood(idata)
    assert_mean(values(idata, "mean"), known[0])
    assert abs(evidence.estimate - known[1]) < SIGMAS * evidence.mcse < 0.2
    assert idata.sample_stats.attrs["evaluations"] < 5000


@pytest.mark.parametrize("is_broken", [False, True], ids=["true weights", "emulated weights"])
def test_a_wrong_emulator_does_not_move_the_posterior(fitted, known, is_broken):
    density = fitted.envelope.density
    wrong = replace(density.emulator, centre=density.emulator.centre + 0.05)
    envelope = replace(fitted.envelope, density=Emulated(density.base, wrong), path=Path(3, 1.0))
    envelope = envelope.bound(fitted.posterior)
    posterior = envelope.density.model if is_broken else fitted.posterior
    with np.errstate(all="ignore"):
        draws = envelope.chain(posterior, np.random.default_rng(1), 256).run(1000)
    assert (error_in_sigmas(draws["x"][None, :, 0], known[0]) > SIGMAS) == is_broken


def test_paths_reach_where_the_emulated_density_is_zero(fitted, known):
    density = fitted.envelope.density
    model = density.model

    def wall(x):
        return np.where(x[:, 0] > known[0], -np.inf, 0)

    def differentiated(x):
        logp, gradient = model.value_and_gradient(x)
        return logp + wall(x), gradient

    walled = replace(
        model, evaluate=lambda x: model.evaluate(x) + wall(x), differentiate=differentiated
    )
    trials = replace(density, model=walled).proposal(fitted.posterior, Path(3, 1.0))
    with np.errstate(all="ignore"):
        x, log_h = trials.draw(np.random.default_rng(2), 1000)
    assert_mean(np.exp(fitted.posterior.log_density(x) - log_h - known[1])[None], 1)


def test_the_envelope_is_saved_and_a_run_resumes(fitted, tmp_path):
    fitted.envelope.save(tmp_path / "envelope.npz")
    whole = drive(population(), 20, chains=1, envelope=fitted.envelope)
    options = {"envelope": Envelope.load(tmp_path / "envelope.npz"), "checkpoint": tmp_path / "db"}
    drive(population(), 10, chains=1, **options)
    resumed = drive(population(), 20, chains=1, **options)
    assert np.allclose(values(whole, "z"), values(resumed, "z"))
    assert resumed.sample_stats.attrs["evaluations"] == whole.sample_stats.attrs["evaluations"]


def test_an_emulators_gradient_is_right_within_its_reach_and_beyond():
    rng = np.random.default_rng(3)
    centre, whitener, coefficients, arguments, slopes, direction = (
        rng.normal(size=(4, *shape))
        for shape in [(2, 1), (2, 2), (3, 10), (2, 50), (3, 50), (2, 1)]
    )
    emulator = Emulator(3, centre, whitener, coefficients / 50, 0.3, rng.random((4, 3, 1)) < 0.5)
    ahead, behind = (emulator(3 * arguments + step * direction) for step in (1e-6, -1e-6))
    found = (emulator.pulled_back(3 * arguments, slopes) * direction).sum(axis=1)
    assert np.allclose(found, ((ahead - behind) * slopes).sum(axis=1) / 2e-6, 1e-5, 1e-6)
