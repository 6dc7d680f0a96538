"""Pump failures, the example in Tierney (1994), checked against quadrature.

The counts and operating times are from Gaver and O'Muircheartaigh (1987). The failure rates are
gamma distributed, with a fixed shape and an unknown rate.
"""

import numpy as np
import pymc as pm
from known import check, check_mean
from scipy import special, stats

from pymc_rdim import RejectionIndependenceMH, log_marginal_likelihood

FAILURES = np.array([5, 1, 5, 14, 3, 19, 1, 1, 4, 22])
TIMES = np.array([94.320, 15.720, 62.880, 125.760, 5.240, 31.440, 1.048, 1.048, 2.096, 10.480])
SHAPE = 1.802

if __name__ == "__main__":
    with pm.Model():
        beta = pm.Gamma("beta", alpha=0.01, beta=1)
        rate = pm.Gamma("rate", alpha=SHAPE, beta=beta, shape=10)
        pm.Poisson("failures", rate * TIMES, observed=FAILURES)
        idata = pm.sample(step=RejectionIndependenceMH(), chains=4, random_seed=1)

    # Given beta the rates are conjugate, which leaves one dimension to integrate.
    grid, step = np.linspace(0.01, 15, 6000, retstep=True)
    log_joint = stats.nbinom.logpmf(FAILURES, SHAPE, grid[:, None] / (grid[:, None] + TIMES)).sum(
        axis=1
    )
    log_joint += stats.gamma.logpdf(grid, 0.01)
    weights = special.softmax(log_joint)

    check_mean("beta", idata.posterior["beta"], weights @ grid)
    for pump, known in enumerate(weights @ ((SHAPE + FAILURES) / (grid[:, None] + TIMES))):
        check_mean(f"rate of pump {pump + 1}", idata.posterior["rate"][..., pump], known)
    evidence = log_marginal_likelihood(idata)
    check(
        "log marginal likelihood",
        evidence.estimate,
        special.logsumexp(log_joint) + np.log(step),
        evidence.mcse,
    )
