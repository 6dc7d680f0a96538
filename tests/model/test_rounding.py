import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from tests.support import posterior_of


def test_a_density_that_is_lost_in_rounding_counts_as_nan():
    counts = np.arange(1.0, 200.0)
    with pm.Model() as model:
        a = pm.HalfCauchy("a", 1)
        pm.Potential("y", pt.gammaln(a + counts) - pt.gammaln(a) - counts * pt.log(a + 1))
    # The Potential tends to zero as a grows, but its two halves are each about a log a.
    logs = np.array([[1.0], [20.0], [40.0]])
    logp = posterior_of(model).raw_log_density(logs)
    np.testing.assert_array_equal(np.isnan(logp), [False, False, True])


@pytest.mark.parametrize(("law", "is_watched"), [(pm.NegativeBinomial, True), (pm.Normal, False)])
def test_only_a_density_that_can_cancel_pays_for_the_watch(law, is_watched):
    with pm.Model() as model:
        law("y", 3, pm.HalfCauchy("a", 1), observed=[1, 2])
    evaluate = posterior_of(model).evaluate
    evaluate(np.array([[20.0]]))
    assert ("_magnitude" in vars(evaluate)) == is_watched
