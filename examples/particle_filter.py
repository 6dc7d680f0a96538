"""A local-level model whose likelihood is estimated by a particle filter.

The Kalman filter gives the same likelihood exactly, and so an answer to check against.
"""

import numpy as np
import pymc as pm
from known import check, check_mean
from scipy import special, stats

import pymc_rdim

PARTICLES = 32
_rng = np.random.default_rng(0)
Y = np.cumsum(0.5 * _rng.normal(size=20)) + _rng.normal(size=20)


def bootstrap_filter(drift, rng):
    levels, total = np.zeros(PARTICLES), 0.0
    for y in Y:
        levels = levels + drift * rng.standard_normal(PARTICLES)
        log_weights = -0.5 * (y - levels) ** 2
        weights = np.exp(log_weights - log_weights.max()).cumsum()
        total += log_weights.max() + np.log(weights[-1] / PARTICLES / np.sqrt(2 * np.pi))
        levels = levels[weights.searchsorted(weights[-1] * rng.random(PARTICLES))]
    return total


def kalman_filter(drift):
    mean = variance = total = 0.0
    for y in Y:
        variance = variance + drift**2
        total = total + stats.norm.logpdf(y, mean, np.sqrt(variance + 1))
        mean, variance = mean + variance / (variance + 1) * (y - mean), variance / (variance + 1)
    return total


if __name__ == "__main__":
    with pm.Model():
        drift = pm.HalfNormal("drift")
        pm.Potential("y", pymc_rdim.black_box(bootstrap_filter, drift, noisy=True))
        idata = pymc_rdim.sample(300, random_seed=1)
    noise = float(idata.sample_stats["rdim_noise"].mean())
    print(f"{idata.sample_stats.attrs['evaluations']:,} filters, with noise of sd {noise:.2f}")

    grid, spacing = np.linspace(0.001, 4.001, 2001, retstep=True)
    logp = kalman_filter(grid) + stats.halfnorm.logpdf(grid)
    check_mean("drift", idata.posterior["drift"], special.softmax(logp) @ grid)
    evidence = pymc_rdim.log_marginal_likelihood(idata)
    check("log evidence", evidence.estimate, special.logsumexp(logp, b=spacing), evidence.mcse)
