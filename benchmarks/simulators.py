"""Likelihoods that a sampler may only call, each with its prior and a counter of calls."""

from collections.abc import Callable
from dataclasses import dataclass

import numba
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats

import pymc_rdim
from benchmarks.posteriors import read_data


@dataclass
class Simulator:
    log_likelihood: Callable
    declare: Callable  # Adds the priors to the model in context, and returns the parameter vector.
    priors: list  # The same priors in SciPy, for nautilus.
    log_evidence: float = np.nan
    calls: int = 0

    def __call__(self, x):
        self.calls += 1
        return self.log_likelihood(x)

    def model(self):
        with pm.Model() as model:
            pm.Potential("likelihood", pymc_rdim.black_box(self, self.declare(), shape=()))
        return model


@numba.njit
def _rk4(slope, rates, start, outputs, substeps, interval):
    path, h = np.empty((outputs + 1, 2)), interval / substeps
    u, v = path[0] = start
    for row in range(1, outputs + 1):
        for _ in range(substeps):
            u1, v1 = slope(u, v, rates)
            u2, v2 = slope(u + h / 2 * u1, v + h / 2 * v1, rates)
            u3, v3 = slope(u + h / 2 * u2, v + h / 2 * v2, rates)
            u4, v4 = slope(u + h * u3, v + h * v3, rates)
            u, v = u + h / 6 * (u1 + 2 * u2 + 2 * u3 + u4), v + h / 6 * (v1 + 2 * v2 + 2 * v3 + v4)
        path[row] = u, v
    return path


@numba.njit
def _predation(u, v, rates):
    return (rates[0] - rates[1] * v) * u, (rates[3] * u - rates[2]) * v


@numba.njit
def _infection(s, i, rates):
    return -rates[0] * s * i, (rates[0] * s - rates[1]) * i


def lotka_volterra(folder):
    """Hudson's Bay pelts, from posteriordb. A decoy mode lies 40 nats down."""
    data = read_data(folder, "hudson_lynx_hare")
    log_pelts = np.log(np.vstack([data["y_init"], data["y"]]))
    means, sds = [1, 0.05] * 2, [0.5, 0.05] * 2

    def log_likelihood(x):
        with np.errstate(all="ignore"):
            z = (log_pelts - np.log(_rk4(_predation, x[:4], x[4:6], data["N"], 20, 1.0))) / x[6:]
            return np.sum(-0.5 * z**2 - np.log(x[6:] * np.sqrt(2 * np.pi)) - log_pelts)

    def declare():
        theta = pm.TruncatedNormal("theta", mu=means, sigma=sds, lower=0)
        start = pm.LogNormal("z_init", mu=np.log(10), sigma=1, shape=2)
        return pt.concatenate([theta, start, pm.LogNormal("sigma", mu=-1, sigma=1, shape=2)])

    priors = [stats.truncnorm(-m / s, np.inf, m, s) for m, s in zip(means, sds, strict=True)]
    priors += [stats.lognorm(1, scale=10)] * 2 + [stats.lognorm(1, scale=np.exp(-1))] * 2
    return Simulator(log_likelihood, declare, priors, -146.687)


def _under_wide_prior(log_likelihood, size, log_evidence):
    priors = [stats.norm(0, 10)] * size
    return Simulator(
        log_likelihood, lambda: pm.Normal("x", 0, 10, shape=size), priors, log_evidence
    )


def narrow_gaussian(folder=None):
    """Ten rotated directions with standard deviations from 0.01 to 1."""
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(10, 10)))[0]
    covariance = (rotation * np.logspace(-2, 0, 10) ** 2) @ rotation.T
    mean = 3 * rng.normal(size=10)
    log_evidence = stats.multivariate_normal(cov=covariance + 100 * np.eye(10)).logpdf(mean)
    return _under_wide_prior(stats.multivariate_normal(mean, covariance).logpdf, 10, log_evidence)


def two_modes(folder=None):
    """Two modes ten standard deviations apart; the positive one holds 70% of the mass."""

    def log_likelihood(x):
        low = np.log(0.3) - 0.5 * np.sum((x + 2.5) ** 2)
        high = np.log(0.7) - 0.5 * np.sum((x - 2.5) ** 2)
        return np.logaddexp(low, high) - 2 * np.log(2 * np.pi)

    return _under_wide_prior(log_likelihood, 4, 4 * stats.norm.logpdf(2.5, 0, np.sqrt(101)))


def epidemic(folder=None):
    """An SIR epidemic seen through overdispersed counts of some of its cases."""
    medians = np.array([0.6, 0.2, 1e-3, 2000, 10])

    def expected(x):
        return x[3] * _rk4(_infection, x[:2], np.array([1 - x[2], x[2]]), 25, 8, 2.0)[1:, 1] + 0.1

    mean = expected(np.array([0.5, 0.15, 2e-3, 1500]))
    counts = np.random.default_rng(1).negative_binomial(20, 20 / (20 + mean))

    def log_likelihood(x):
        with np.errstate(all="ignore"):
            return stats.nbinom._logpmf(counts, x[4], x[4] / (x[4] + expected(x))).sum()

    priors = [stats.lognorm(0.7, scale=median) for median in medians]
    return Simulator(log_likelihood, lambda: pm.LogNormal("x", np.log(medians), 0.7), priors)


def spectrum(folder=None):
    """Twenty parameters: six lines, each with a height, place and width, on a sloping continuum."""
    grid = np.linspace(0, 7, 210)
    means = np.r_[np.full(6, 4.0), np.arange(1, 7), np.full(6, -1.8), 3, 0]
    sds = np.r_[np.full(6, 0.7), np.full(6, 0.12), np.full(6, 0.4), 0.7, 0.5]

    def expected(x):
        heights, places, widths = x[:18].reshape(3, 6, 1)
        lines = np.exp(heights) / (1 + ((grid - places) / np.exp(widths)) ** 2)
        return lines.sum(axis=0) + np.exp(x[18] + x[19] * (grid / 3.5 - 1))

    rng = np.random.default_rng(2)
    counts = rng.poisson(expected(rng.normal(means, 0.7 * sds)))
    return _under_normal_prior(
        lambda x: stats.poisson._logpmf(counts, expected(x)).sum(), means, sds
    )


def conduction(folder=None):
    """Thirty parameters: a rod's log conductivities, from its temperatures under three sources."""
    size, rng = 30, np.random.default_rng(3)
    heat = np.cumsum(np.eye(size)[[5, 15, 25]] + 0.02, axis=1)

    def temperatures(x):
        resistance = np.exp(-x)
        flux = (heat @ resistance / resistance.sum())[:, None] - heat
        return np.cumsum(flux * resistance, axis=1)[:, :-1]

    measured = rng.normal(temperatures(0.5 * rng.normal(size=size)), 0.15)

    def log_likelihood(x):
        return -0.5 * np.sum(((measured - temperatures(x)) / 0.15) ** 2)

    return _under_normal_prior(log_likelihood, np.zeros(size), np.full(size, 0.5))


def _under_normal_prior(log_likelihood, means, sds):
    def quiet(x):
        with np.errstate(all="ignore"):
            return log_likelihood(x)

    priors = [stats.norm(mean, sd) for mean, sd in zip(means, sds, strict=True)]
    return Simulator(quiet, lambda: pm.Normal("x", means, sds), priors)


SIMULATORS = {
    f.__name__: f
    for f in (lotka_volterra, narrow_gaussian, two_modes, epidemic, spectrum, conduction)
}
