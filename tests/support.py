"""Shared models, and the statistical tests that every kernel goes through."""

import numpy as np
import pymc as pm
from arviz_stats.base import array_stats
from scipy import stats

import pymc_rdim
from pymc_rdim.model.posterior import as_posterior
from pymc_rdim.model.target import Target

# A correct kernel fails a test with this probability, and a broken one passes with far less.
ALPHA = 1e-4
SIGMAS = 4.5


def run(step, draws=500, **options):
    defaults = {
        "chains": 2,
        "cores": 1,
        "random_seed": 1,
        "progressbar": False,
        "compute_convergence_checks": False,
    }
    return pm.sample(draws, step=step, **defaults | options)


def drive(model=None, draws=1000, **options):
    return pymc_rdim.sample(
        draws, model=model, **{"random_seed": 1, "progressbar": False} | options
    )


def posterior_of(model):
    return as_posterior(Target(model, model.value_vars))


def values(idata, name):
    group = idata.posterior if name in idata.posterior else idata.sample_stats
    return group[name].to_numpy()


def error_in_sigmas(draws, known):
    """Return how many Monte Carlo standard errors the mean of (chain, draw) values is off."""
    draws = np.asarray(draws, dtype=float)
    return abs(draws.mean() - known) / array_stats.mcse(draws, method="mean")


def assert_mean(draws, known):
    assert error_in_sigmas(draws, known) < SIGMAS, f"{np.mean(draws)} is not {known}"


def assert_evidence(idata, known, known_error=0.0):
    evidence = pymc_rdim.log_marginal_likelihood(idata)
    assert evidence.reliable, evidence
    assert evidence.mcse < 0.03
    assert abs(evidence.estimate - known) < SIGMAS * np.hypot(evidence.mcse, known_error), (
        f"{evidence} is not {known}"
    )


def invariance_p_value(step, exact, transitions=3):
    """Start from exact draws, apply the kernel, and compare with as many other exact draws.

    ``exact`` maps value-variable names to draws in rows. The p-value is corrected for the number
    of coordinates, and is zero for a kernel that does not move.
    """
    count = len(next(iter(exact.values()))) // 2
    step.stop_tuning()
    ends = []
    for i in range(count):
        point = {name: draws[i, ...].copy() for name, draws in exact.items()}
        for _ in range(transitions):
            point, _ = step.step(point)
        ends.append(np.concatenate([np.ravel(point[name]) for name in exact]))
    flat = np.column_stack([draws.reshape(2 * count, -1) for draws in exact.values()])
    if np.mean((ends != flat[:count]).any(axis=1)) < 0.2:
        return 0.0
    return flat.shape[1] * stats.ks_2samp(np.array(ends), flat[count:], method="asymp").pvalue.min()


def normal_model():
    """Return a model whose posterior is N(0.8, 0.2), with its log evidence."""
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x"), 0.5, observed=1.0)
    return model, stats.norm.logpdf(1, 0, 1.25**0.5)


def scale_model(y=(0.3, -1.2, 2.1, 0.8, 1.1)):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 3), pm.HalfNormal("sigma", 2), observed=y)
    return model


class Recorder:
    """A log likelihood that keeps its arguments, and can be told to fail."""

    def __init__(self, fail_at=None, error=RuntimeError, centre=1.0):
        self.seen, self.fail_at, self.error, self.centre = [], fail_at, error, centre

    def __call__(self, x):
        if len(self.seen) == self.fail_at:
            self.fail_at = None
            raise self.error("the solver diverged")
        self.seen.append(np.array(x))
        return -0.5 * np.sum((x - self.centre) ** 2)


def simulator_model(fn, **options):
    with pm.Model() as model:
        pm.Potential(
            "likelihood", pymc_rdim.black_box(fn, pm.Normal("x", 0, 3, shape=2), **options)
        )
    return model
