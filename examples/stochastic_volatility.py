"""Stochastic volatility on 500 simulated returns, and the evidence against constant variance."""

import numpy as np
import pymc as pm
from known import check

import pymc_rdim

TRUTH = {"persistence": 0.95, "scale": 0.25, "level": -1.0}


def simulate(days, seed=0):
    rng, path = np.random.default_rng(seed), np.zeros(days)
    for t in range(1, days):
        path[t] = rng.normal(TRUTH["persistence"] * path[t - 1], TRUTH["scale"])
    return rng.normal(0, np.exp((TRUTH["level"] + path) / 2))


def build(returns, varies):
    with pm.Model() as model:
        log_variance = pm.Normal("level", 0, 2)
        if varies:
            persistence, scale = pm.Beta("persistence", 20, 1.5), pm.HalfNormal("scale", 0.5)
            first = pm.Normal.dist(0, scale / pm.math.sqrt(1 - persistence**2))
            log_variance += pm.AR(
                "path", rho=persistence[None], sigma=scale, init_dist=first, shape=len(returns)
            )
        pm.Normal("returns", 0, pm.math.exp(log_variance / 2), observed=returns)
    return model


if __name__ == "__main__":
    returns = simulate(500)
    runs = {
        name: pymc_rdim.sample(model=build(returns, varies), random_seed=1)
        for name, varies in (("stochastic", True), ("constant", False))
    }
    print("Posterior mean ± standard deviation, and the value that was simulated:")
    for name, value in TRUTH.items():
        draws = runs["stochastic"].posterior[name].to_numpy()
        check(name, draws.mean(), value, draws.std())
    print(pymc_rdim.compare(runs))
