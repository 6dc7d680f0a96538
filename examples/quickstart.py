"""A regression at default settings: draws, a diagnosis, and the marginal likelihood."""

import arviz as az
import numpy as np
import pymc as pm

from pymc_rdim import RejectionIndependenceMH, diagnose, log_marginal_likelihood

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x = rng.normal(size=50)
    y = 1 + 2 * x + rng.normal(0, 0.5, 50)

    with pm.Model():
        intercept, slope = pm.Normal("intercept", 0, 5), pm.Normal("slope", 0, 5)
        pm.Normal("y", intercept + slope * x, pm.HalfNormal("sigma", 2), observed=y)
        idata = pm.sample(step=RejectionIndependenceMH(), random_seed=1)

    table = az.summary(idata, kind="stats", round_to=2)
    print(table, diagnose(idata), log_marginal_likelihood(idata), sep="\n\n")
