"""The move that audits independent groups leaves π unchanged."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_rdim.exact.kernels import involutive
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.reductions.groups.reduction import _GroupMove, independent_groups
from pymc_rdim.search.start import Start
from tests.support import ALPHA, posterior_of

COUNT = 4000


def exact(rng):
    m = rng.normal(size=(COUNT, 1))
    a = rng.logistic(m, 1, (COUNT, 3))
    return np.hstack([m, a, rng.normal(a / 2)])


@pytest.mark.parametrize("is_correct", [True, False])
def test_invariance(is_correct, monkeypatch):
    with pm.Model() as model:
        pm.Normal("b", pm.Logistic("a", pm.Normal("m"), 1, shape=3) / 2)
    posterior, rng = posterior_of(model), np.random.default_rng(0)
    with np.errstate(all="ignore"):
        (option,) = independent_groups(posterior, Start.of(posterior), rng)
        reduction = option.prepare()
    if not is_correct:
        right = involutive.transition
        monkeypatch.setattr(
            involutive, "transition", lambda old, new, _, u: right(old, new, 1.0, u)
        )
    start = Walkers.at(posterior, exact(rng))
    ends = _GroupMove(reduction.laplace.groups, reduction.at_start).run(posterior, start, 3, rng)
    assert (ends.x != start.x)[:, 1:].mean() > 0.9
    pairs = (np.column_stack(walkers) for walkers in (ends, Walkers.at(posterior, exact(rng))))
    assert (8 * stats.ks_2samp(*pairs, method="asymp").pvalue.min() > ALPHA) == is_correct
