"""Counting the planets of a simulated star, by the evidence for none, one and two.

Each period has hundreds of local maxima, each phase's ends meet, and the planets have no order.
"""

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from known import check
from scipy import stats

import pymc_rdim

PERIODS, AMPLITUDES, NOISE = np.array([7.3, 41.0]), np.array([4.0, 3.0]), 1.5


def star(planets, time, velocity):
    """Circular orbits."""
    with pm.Model() as model:
        mean = pm.Normal("offset", 0, 5)
        if planets:
            log_period = pm.Uniform("log_period", np.log(3), np.log(200), shape=planets)
            amplitude = pm.LogNormal("amplitude", 1, 0.7, shape=planets)
            phase = pm.Uniform("phase", 0, 2 * np.pi, shape=planets)
            angle = 2 * np.pi * time[:, None] / pm.math.exp(log_period) + phase
            mean = mean + (amplitude * pm.math.sin(angle)).sum(axis=1)
        pm.Normal("velocity", mean, NOISE, observed=velocity)
    return model


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    time = np.sort(rng.uniform(-100, 100, 50))
    velocity = np.sin(2 * np.pi * time[:, None] / PERIODS + [1, 4]) @ AMPLITUDES
    velocity += rng.normal(0, NOISE, len(time))

    runs = {
        f"{count} planets": pymc_rdim.sample(model=star(count, time, velocity), random_seed=1)
        for count in range(3)
    }
    table = pymc_rdim.compare(runs)
    print(table.round(3).to_string(), end="\n\n")
    known = stats.multivariate_normal(cov=25 + NOISE**2 * np.eye(len(time))).logpdf(velocity)
    none = table.loc["0 planets"]
    check("log evidence of no planet", none.log_evidence, known, none.log_evidence_mcse)

    periods = np.sort(np.exp(runs["2 planets"].posterior["log_period"].to_numpy().reshape(-1, 2)))
    figure, axes = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    for axis, draws, true in zip(axes, periods.T, PERIODS, strict=True):
        check("period, with posterior sd", draws.mean(), true, draws.std())
        axis.hist(draws, 50, density=True)
        axis.axvline(true, color="black")
        axis.set(xlabel="period (days)", yticks=[])
    figure.savefig("planets.png")
