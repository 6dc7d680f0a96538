"""A saved envelope is used as it is only for the same model and data."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_rdim import black_box, fit_envelope
from tests.support import Recorder, assert_mean, drive, simulator_model, values


def two_roots(noise=30.0, wall=-np.inf, wrapped=False):
    """Unless the noise is small or there is a wall, half of the mass has x < 0."""
    with pm.Model() as model:
        x = pm.Normal("x", 0, 3, initval=1.0)
        pm.Normal("u", shape=2)
        pm.Normal("y", x**2, 0.2, observed=4.0)
        pm.Normal("z", x, pm.Data("noise", noise), observed=0.0 if noise > 1 else 2.0)
        if wrapped:
            pm.Potential("wall", black_box(lambda x: 0.0 if x > wall else -np.inf, x))
        else:
            pm.Potential("wall", pt.switch(x > wall, 0, -np.inf))
    return model


@pytest.mark.parametrize(
    "old", [{"noise": 0.3}, {"wall": 0.0}, {"wall": 0.0, "wrapped": True}], ids=str
)
def test_a_mode_that_the_old_model_lacked_is_found(old):
    envelope = fit_envelope(model=two_roots(**old))
    idata = drive(two_roots(wrapped="wrapped" in old), envelope=envelope)
    assert_mean(values(idata, "x") < 0, 0.5)


def test_the_same_model_built_again_is_not_fitted_again():
    envelope, likelihood = fit_envelope(model=simulator_model(Recorder())), Recorder()
    drive(simulator_model(likelihood), 1, chains=1, envelope=envelope)
    assert len(likelihood.seen) < 60 < envelope.report.evaluations


@pytest.mark.pymc6_only
def test_a_head_start_is_cheaper_than_none():
    def banana(shift):
        return simulator_model(lambda x: -8 * (x[1] - x[0] ** 2 / 2 + shift) ** 2)

    envelope = fit_envelope(model=banana(2.0))
    spent = [
        sum(
            drive(banana(2.05), 1, envelope=start, random_seed=seed).sample_stats.attrs[
                "evaluations"
            ]
            for seed in range(3)
        )
        for start in (envelope, None)
    ]
    assert spent[0] < 0.8 * spent[1]
