"""Local moves take over from paths that would be dearer, and the paths then give the evidence."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_rdim import diagnose, log_marginal_likelihood
from pymc_rdim.exact.proposals import Path
from pymc_rdim.reductions.latent import reduction
from tests.support import SIGMAS, assert_mean, drive, values


@pytest.mark.slow
@pytest.mark.parametrize("is_dear", [True, False])
def test_long_paths_give_way_only_if_they_are_dear(is_dear, monkeypatch):
    size, turn = 40, stats.ortho_group.rvs(40, random_state=0)
    with pm.Model() as model:
        x = pm.Normal("x", pm.Normal("mean"), shape=size)
        pm.Potential("tilt", pm.logp(pm.SkewNormal.dist(alpha=1), turn @ x) + (turn @ x) ** 2 / 2)
    monkeypatch.setattr(reduction, "choose_path", lambda *_: Path(31, 0.8))
    monkeypatch.setattr("pymc_rdim.fit.hybrid.choose_path", lambda *_: Path(3, 0.8))
    monkeypatch.setattr(reduction, "DEAR_DRAW_SECONDS", 0 if is_dear else np.inf)
    idata = drive(model, 1000 if is_dear else 100)
    assert ("Hamiltonian moves" in diagnose(idata).method) == is_dear
    assert diagnose(idata).ok
    if is_dear:
        assert 0.1 < (values(idata, "rdim_n_trials") > 0).mean() < 0.5
        # Given the mean m, each rotated coordinate passes a probit test with chance Φ(m u / √2).
        grid = np.linspace(-5, 5, 2001)
        passes = stats.norm.logcdf(np.outer(grid, turn.sum(axis=1)) / np.sqrt(2)).sum(axis=1)
        masses = np.exp(passes + stats.norm.logpdf(grid)) * np.diff(grid)[0]
        assert_mean(values(idata, "mean"), masses @ grid / masses.sum())
        known = np.log(masses.sum()) + size * (np.log(2) + stats.norm.logpdf(0))
        evidence = log_marginal_likelihood(idata)
        assert evidence.reliable and abs(evidence.estimate - known) < SIGMAS * evidence.mcse
