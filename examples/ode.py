"""Logistic growth solved by scipy.integrate, on two processes, with a checkpoint.

The equation also has a closed form, which gives an answer by quadrature to check against.
"""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pymc as pm
from known import check_mean
from scipy import integrate, special, stats

import pymc_rdim

TIMES = np.linspace(0, 10, 15)


def solve(rate, capacity):
    def slope(size, time):
        return rate * size * (1 - size / capacity)

    return integrate.odeint(slope, 1.0, TIMES)[:, 0]


if __name__ == "__main__":
    counts = solve(0.8, 20) + np.random.default_rng(0).normal(size=len(TIMES))
    with pm.Model(), ProcessPoolExecutor(2) as pool, tempfile.TemporaryDirectory() as folder:
        rate, capacity = pm.LogNormal("rate", 0, 0.5), pm.LogNormal("capacity", 3, 0.5)
        pm.Normal("counts", pymc_rdim.black_box(solve, rate, capacity), 1, observed=counts)
        checkpoint = Path(folder) / "growth.db"
        idata = pymc_rdim.sample(
            target_ess=2000, executor=pool, checkpoint=checkpoint, random_seed=1
        )
    print(f"{idata.sample_stats.attrs['evaluations']:,} solves")

    r, k = np.meshgrid(np.linspace(0.5, 1.2, 300), np.linspace(16, 25, 300))
    sizes = k[..., None] / (1 + (k[..., None] - 1) * np.exp(-r[..., None] * TIMES))
    log_prior = stats.lognorm.logpdf(r, 0.5) + stats.lognorm.logpdf(k, 0.5, scale=np.exp(3))
    weights = special.softmax(stats.norm.logpdf(counts, sizes).sum(axis=-1) + log_prior)
    check_mean("rate", idata.posterior["rate"], (weights * r).sum())
    check_mean("capacity", idata.posterior["capacity"], (weights * k).sum())
