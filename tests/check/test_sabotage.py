"""Negative controls: with the fit or the chain broken, the check mends or flags the run."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest

from pymc_rdim import diagnose, fit_envelope
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.exact.kernels import rejection
from pymc_rdim.exact.proposals import Points
from pymc_rdim.reductions.groups import terms
from pymc_rdim.runs import fitted
from pymc_rdim.search.start import Start
from tests.support import SIGMAS, drive, error_in_sigmas, posterior_of, values


@pytest.fixture(params=[True, False], ids=["checked", "unchecked"])
def is_checked(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(fitted, "checked", lambda posterior, envelope, *rest: envelope)
    return request.param


def is_silently_wrong(idata, draws, known):
    is_off = not np.ptp(draws.astype(float)) or error_in_sigmas(draws, known) > SIGMAS
    return is_off and diagnose(idata).ok


def two_modes():
    with pm.Model() as model:
        x = pm.Normal("x", 0, 5, shape=4, initval=np.full(4, -4.0))
        near, far = (pm.logp(pm.Normal.dist(c, 0.1), x).sum() for c in (-4, 4))
        pm.Potential("y", pm.math.logaddexp(near, far))
    return model


def test_with_the_search_switched_off(is_checked, monkeypatch):
    monkeypatch.setattr(fitted, "Start", lambda points, *_: Start(points, is_local=True))
    idata = drive(two_modes())
    assert diagnose(idata).ok
    assert is_silently_wrong(idata, values(idata, "x")[..., 0] > 0, 0.5) != is_checked


def test_with_an_absurd_c_and_no_outer_test(is_checked, monkeypatch):
    with pm.Model() as model:
        pm.Normal("x", shape=3)
        envelope = replace(fit_envelope(), density=StudentT(np.zeros(3), 2 * np.eye(3), 50.0))
    monkeypatch.setattr(rejection, "transitions", lambda ratios, *_: np.arange(len(ratios)))
    idata = drive(model, envelope=envelope, log_c=-10.0)
    assert ("rdim_drift_x" in idata.sample_stats) == is_checked
    assert error_in_sigmas(values(idata, "x")[..., 0] ** 2, 1) > SIGMAS


def test_with_a_wall_in_the_trials_space(is_checked, monkeypatch):
    draw = Points.draw

    def walled(self, rng, count):
        x, log_h = draw(self, rng, count)
        return x, np.where(x[:, 0] > 0, np.inf, log_h)

    monkeypatch.setattr(Points, "draw", walled)
    with pm.Model() as model:
        pm.Normal("x", shape=2)
    idata = drive(model)
    assert is_silently_wrong(idata, values(idata, "x")[..., 0], 0) != is_checked


def test_with_groups_that_are_said_to_be_independent(monkeypatch):
    with pm.Model() as model:
        x = pm.Logistic("x", pm.Normal("mu"), shape=30)
        pm.Normal("total", x.sum(), 0.3, observed=20.0)
    reference = values(drive(model), "x").sum(axis=-1)
    owners = terms.owners

    def blind(posterior, x, moved, members):
        # The last term, which ties every group to the rest, is given to none of them.
        structure = posterior.structure
        first_terms = structure.terms
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(structure, "terms", lambda x: first_terms(x) * ~structure.is_data)
            return owners(posterior, x, moved, members)

    monkeypatch.setattr(terms, "owners", blind)
    posterior = posterior_of(model)
    assert terms.find_groups(posterior, posterior.initial_point, np.random.default_rng(0))
    idata = drive(model)
    assert reference.std() == pytest.approx(0.3, rel=0.1)
    assert not is_silently_wrong(idata, values(idata, "x").sum(axis=-1), reference.mean())
