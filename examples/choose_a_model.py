"""Choosing the degree of a polynomial by its marginal likelihood, which is known exactly here."""

import numpy as np
import pymc as pm
from known import check
from scipy import stats

import pymc_rdim

if __name__ == "__main__":
    rng = np.random.default_rng(3)
    x = np.linspace(-1, 1, 30)
    y = 0.5 + x - 0.8 * x**2 + rng.normal(0, 0.3, 30)
    designs = {
        name: np.vander(x, size) for name, size in (("line", 2), ("parabola", 3), ("cubic", 4))
    }

    runs = {}
    for name, design in designs.items():
        with pm.Model():
            pm.Normal("y", design @ pm.Normal("beta", shape=design.shape[1]), 0.3, observed=y)
            runs[name] = pymc_rdim.sample(random_seed=1)

    table = pymc_rdim.compare(runs)
    print(table.round(4).to_string(), end="\n\n")
    for name, design in designs.items():
        known = stats.multivariate_normal(cov=design @ design.T + 0.09 * np.eye(30)).logpdf(y)
        check(name, table.log_evidence[name], known, table.log_evidence_mcse[name])
