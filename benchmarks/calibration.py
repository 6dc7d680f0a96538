"""Simulation-based calibration (Talts and others, 2018) of the whole pipeline, fit included."""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pymc as pm
from scipy import stats

import pymc_rdim
from benchmarks import harness

BINS = 10


def regression(rng):
    truth, x = {"slope": rng.normal(), "sigma": rng.lognormal(0, 0.7)}, rng.normal(size=8)
    y = truth["slope"] * x + truth["sigma"] * rng.standard_t(3, 8)
    pm.StudentT(
        "y", nu=3, mu=pm.Normal("slope") * x, sigma=pm.LogNormal("sigma", 0, 0.7), observed=y
    )
    return truth


def two_roots(rng):
    truth = {"a": rng.normal(0.5, 1), "b": rng.normal()}
    y = rng.normal([truth["a"] ** 2, truth["a"] + truth["b"]], [0.1, 1])
    a, b = pm.Normal("a", 0.5, 1), pm.Normal("b")
    pm.Normal("y", pm.math.stack([a**2, a + b]), [0.1, 1], observed=y)
    return truth


def centred_hierarchy(rng):
    truth = {"mu": rng.normal(), "tau": abs(rng.normal())}
    y = rng.normal(rng.normal(truth["mu"], truth["tau"], 3), 0.5)
    pm.Normal(
        "y", pm.Normal("theta", pm.Normal("mu"), pm.HalfNormal("tau"), shape=3), 0.5, observed=y
    )
    return truth


MODELS = {f.__name__: f for f in (regression, two_roots, centred_hierarchy)}


def ranks(job):
    """Return the rank of each true value among 99 thinned draws."""
    name, seed = job
    harness.quiet()
    with pm.Model():
        truth = MODELS[name](np.random.default_rng(seed))
        posterior = pymc_rdim.sample(495, chains=1, random_seed=seed, progressbar=False).posterior
    return {key: int((posterior[key][0, ::5] < value).sum()) for key, value in truth.items()}


if __name__ == "__main__":
    args = harness.arguments(__doc__, runs=200, workers=2)
    harness.header("Model", "Parameter", "Ranks in ten bins", "p")
    with ProcessPoolExecutor(args.workers) as pool:
        for name in harness.chosen(MODELS, args):
            results = list(pool.map(ranks, [(name, seed) for seed in range(args.runs)]))
            for key in results[0]:
                counts = np.bincount(
                    [result[key] * BINS // 100 for result in results], minlength=BINS
                )
                harness.row(
                    name, key, " ".join(map(str, counts)), f"{stats.chisquare(counts).pvalue:.2f}"
                )
