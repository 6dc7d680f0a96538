"""Twelve subjects' drug concentrations, with one call to a solver for each subject.

The solver here is the closed form, which PyTensor can also express. That gives the answer to check.
"""

import numpy as np
import pymc as pm
from arviz_stats.base import array_stats
from known import check

import pymc_rdim

HOURS = np.array([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])
DOSES = np.repeat([4.0, 5.0], 6)


def concentration(logs, dose, exp=np.exp):
    """Return the curve for a dose, from the log absorption rate, elimination rate and volume."""
    absorption, elimination, volume = (exp(logs[..., i, None]) for i in range(3))
    decay = exp(-elimination * HOURS) - exp(-absorption * HOURS)
    return dose / volume * absorption / (absorption - elimination) * decay


def fitted(curves, measured):
    with pm.Model():
        mean, spread = pm.Normal("mean", [0, -2.3, -0.7], 1), pm.HalfNormal("spread", 0.5, shape=3)
        own = mean + spread * pm.Normal("z", shape=(len(DOSES), 3))
        pm.Normal("y", curves(own), pm.HalfNormal("sd"), observed=measured)
        return pymc_rdim.sample(200, random_seed=1)


if __name__ == "__main__":
    rng = np.random.default_rng(4)
    truth = rng.normal([0.4, -2.4, -0.8], [0.6, 0.25, 0.15], (len(DOSES), 3))
    measured = rng.normal(concentration(truth, DOSES[:, None]), 0.7)
    wrapped = fitted(
        lambda own: pymc_rdim.black_box(concentration, own, DOSES, signature="(k),()->(t)"),
        measured,
    )
    print(f"{wrapped.sample_stats.attrs['evaluations']:,} calls for each subject")

    known = fitted(lambda own: concentration(own, DOSES[:, None], pm.math.exp), measured)
    for i, name in enumerate(["absorption", "elimination", "volume"]):
        draws = [idata.posterior["spread"].to_numpy()[..., i] for idata in (wrapped, known)]
        error = np.hypot(*(array_stats.mcse(v, method="mean") for v in draws))
        check(f"spread of log {name}", draws[0].mean(), draws[1].mean(), error)
    ours, theirs = map(pymc_rdim.log_marginal_likelihood, (wrapped, known))
    check("log evidence", ours.estimate, theirs.estimate, np.hypot(ours.mcse, theirs.mcse))
