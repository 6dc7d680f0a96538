"""Envelopes h(φ) h(θ | φ) keep the contract of every density, and survive storage."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_rdim import Envelope, fit_envelope
from pymc_rdim.densities.conditioned import Conditioned, FixedGaussian
from pymc_rdim.exact.frames import Ellipsoid
from tests.densities.test_densities import mismatch_in_sigmas
from tests.support import SIGMAS, drive, values


def groups():
    pm.Poisson("y", pt.exp(pm.Normal("x", pm.Normal("m"), shape=3)), observed=[0, 2, 5])


def gaussian():
    pm.Normal(
        "y", pm.Normal("x", 0, pm.LogNormal("s", 0, 0.3), shape=3).cumsum(), observed=[0, 2, 1]
    )


def nearly_gaussian():
    x = pm.Normal("x", 0, pm.LogNormal("s", 0, 0.3), shape=3)
    pm.Poisson("y", pt.exp(x + x.mean()), observed=[0, 2, 5])


def counts():
    x = pm.Multinomial(
        "x", 2, pt.special.softmax(pm.Normal("m") * np.arange(2), axis=0), shape=(2, 2)
    )
    pm.Normal("y", x[0, 0] + x[1, 1], observed=1.0)


MODELS = {
    groups: "GroupEffects",
    gaussian: "Regional",
    nearly_gaussian: "Regional",
    counts: "States",
}


@pytest.fixture(scope="module", params=MODELS)
def fitted(request):
    with pm.Model() as model:
        request.param()
        envelope = fit_envelope()
    assert MODELS[request.param] in repr(envelope)
    if MODELS[request.param] == "Regional":
        split = envelope.density.conditional.parts[0].model
        assert split.is_gaussian == (request.param is gaussian)
    return model, envelope


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_draws_follow_the_density(fitted):
    density, rng = fitted[1].density, np.random.default_rng(0)
    assert mismatch_in_sigmas(density, rng) < SIGMAS
    assert mismatch_in_sigmas(density, rng, distortion=lambda x: 1.15 * x) > SIGMAS


def test_a_fixed_gaussian_keeps_the_contract():
    rng = np.random.default_rng(0)
    frame = Ellipsoid.from_root(rng.normal(size=3), rng.normal(size=(3, 3)))
    density = Conditioned(np.empty(0, int), np.arange(3), None, FixedGaussian(frame))
    assert mismatch_in_sigmas(density, rng) < SIGMAS
    assert mismatch_in_sigmas(density, rng, distortion=lambda x: 1.15 * x) > SIGMAS


def test_a_saved_one_gives_the_same_draws_with_no_new_fit(fitted, tmp_path):
    model, envelope = fitted
    envelope.save(tmp_path / "fit.npz")
    loaded = Envelope.load(tmp_path / "fit.npz")
    assert np.isfinite(loaded.sample(5, 0)["x"]).all()
    first, second = (drive(model, 30, envelope=e, chains=1) for e in (envelope, loaded))
    np.testing.assert_allclose(values(first, "x"), values(second, "x"))
    assert values(second, "rdim_log_c")[0, 0] == envelope.log_c
