"""Integers are held while the reals are searched. Noise stops the search, and the run says so."""

import numpy as np
import pymc as pm
import pytest
from scipy import special

from pymc_rdim import black_box, diagnose
from pymc_rdim.search import findings
from pymc_rdim.search.start import SearchReport, Start, Status
from tests.support import (
    SIGMAS,
    assert_evidence,
    assert_mean,
    drive,
    normal_model,
    posterior_of,
    values,
)

INTEGERS = {
    "a coin": lambda: pm.Bernoulli("k", 0.3),
    "a count": lambda: pm.Poisson("k", 40),
    "three categories": lambda: pm.Categorical("k", [0.2, 0.5, 0.3], shape=3),
}


def far_modes(integers):
    """A fifth of the mass is in a narrow mode, with x[0] > 0."""
    with pm.Model() as model:
        integers()
        x = pm.Normal("x", 0, 10, shape=4)
        parts = [
            pm.MvNormal.dist(c, s**2 * np.eye(4))
            for c, s in ((-8 * np.ones(4), 1), (8 * np.ones(4), 0.3))
        ]
        density = pm.logp(pm.Mixture.dist([0.8, 0.2], parts), x)
        pm.Potential("modes", density - pm.logp(pm.Normal.dist(0, 10), x).sum())
    return model


@pytest.mark.parametrize("integers", INTEGERS.values(), ids=INTEGERS)
def test_far_modes_beside_unrelated_integers(integers):
    idata = drive(far_modes(integers))
    assert_mean(values(idata, "x")[..., 0] > 0, 0.2)
    assert_evidence(idata, 0.0)
    assert "Only the scouts" not in str(diagnose(idata))


def test_the_search_itself_finds_both():
    posterior = posterior_of(far_modes(INTEGERS["a coin"]))
    with np.errstate(all="ignore"):
        found = findings.search(posterior, Start.of(posterior), np.random.default_rng(0))
    assert found.report == SearchReport(Status.COMPLETE, modes=2)
    share = special.softmax(found.pool.log_weights) @ (found.pool.x[:, 1] > 0)
    assert abs(share - 0.2) < SIGMAS * np.sqrt(0.16 / found.pool.size)


def test_tempering_alone_loses_the_narrow_one(monkeypatch):
    monkeypatch.setattr(findings, "_with_integers_held", lambda *_: ([], SearchReport()))
    posterior = posterior_of(far_modes(INTEGERS["a coin"]))
    with np.errstate(all="ignore"):
        pool = findings.search(posterior, Start.of(posterior), np.random.default_rng(0)).pool
    assert special.softmax(pool.log_weights) @ (pool.x[:, 1] > 0) < 0.01


def test_a_noisy_run_says_that_it_was_not_searched():
    def estimate(x, rng):
        return -0.5 * x**2 + 0.3 * rng.standard_normal()

    with pm.Model() as noisy:
        pm.Potential("y", black_box(estimate, pm.Normal("x"), noisy=True))
    assert "Only the scouts" in str(diagnose(drive(noisy, 200)))
    assert "Only the scouts" not in str(diagnose(drive(normal_model()[0], 200)))
