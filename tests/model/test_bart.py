"""A sum of trees has no density of its own, so only pymc-bart's step can sample it."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.logprob.abstract import _logprob
from pytensor.tensor.random.op import RandomVariable
from scipy import stats

import pymc_rdim
from pymc_rdim import RejectionIndependenceMH
from pymc_rdim.errors import ModelError
from tests.support import assert_mean, run, values

Y = np.array([0.5, -1.0, 1.5])


class BARTRV(RandomVariable):
    """Stands in for pymc-bart's Op, of which each variable gets a subclass."""

    name, signature, dtype = "BART", "(n)->(n)", "floatX"

    @classmethod
    def rng_fn(cls, rng, y, size):
        return np.zeros_like(y)


@_logprob.register(BARTRV)
def no_density(op, trees, *parameters, **options):
    return pt.zeros_like(trees[0])


def model_with_trees():
    with pm.Model() as model:
        trees = model.register_rv(type("BART_f", (BARTRV,), {})()(Y), "f", initval=np.zeros(3))
        pm.Normal("y", trees, tau=pm.Gamma("tau", 2, 1), observed=Y)
    return model


@pytest.mark.parametrize(
    "start", [RejectionIndependenceMH, pymc_rdim.sample, pymc_rdim.fit_envelope]
)
def test_bart_among_the_steps_variables_is_refused(start):
    with (
        model_with_trees(),
        pytest.raises(ModelError, match=r"'f' is a BART.*PGBART.*vars=\[tau\]"),
    ):
        start()


class Hold(pm.step_methods.compound.BlockedStep):
    """Stands in for PGBART, and leaves the trees where they are."""

    def __init__(self, vars):
        self.vars = vars

    def step(self, point):
        return point, []


def test_bart_beside_the_step_is_not():
    with model_with_trees() as model:
        steps = [RejectionIndependenceMH([model["tau"]]), Hold([model.rvs_to_values[model["f"]]])]
        idata = run(steps, tune=100)
    assert_mean(values(idata, "tau"), stats.gamma(2 + 3 / 2, scale=1 / (1 + Y @ Y / 2)).mean())
