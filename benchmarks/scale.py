"""Large regressions beside nutpie, and how time and memory grow."""

import re
import subprocess
import sys
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pymc as pm

from benchmarks import harness
from benchmarks.harness import SAMPLERS
from pymc_rdim.calls import evaluator
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import serial_blas


def simulate(family, rows, columns):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(rows, columns))
    eta = design @ rng.normal(size=columns) / np.sqrt(columns)
    return design, rng.poisson(np.exp(eta)) if family == "poisson" else rng.binomial(
        1, 1 / (1 + np.exp(-eta))
    )


def regression(family, design, y):
    with pm.Model() as model:
        eta = pm.math.dot(design, pm.Normal("beta", shape=design.shape[1]))
        if family == "poisson":
            pm.Poisson("y", pm.math.exp(eta), observed=y)
        else:
            pm.Bernoulli("y", logit_p=eta, observed=y)
    return model


def by_hand(family, design, y, points):
    """A blocked NumPy kernel for the log likelihood, less its constant."""
    result = points @ (design.T @ y)
    for i in range(0, len(points), 32):
        for j in range(0, len(design), 2048):
            rates = np.exp(points[i : i + 32] @ design[j : j + 2048].T)
            result[i : i + 32] -= (rates if family == "poisson" else np.log1p(rates)).sum(axis=1)
    return result


def point_costs(family, design, y):
    """Return milliseconds a point on one thread: ours, and by hand."""
    model, points = (
        regression(family, design, y),
        np.random.default_rng(0).normal(0, 0.2, (320, design.shape[1])),
    )
    target, threshold = Target(model, model.value_vars), evaluator.THREADED_SECONDS
    evaluator.THREADED_SECONDS = np.inf
    with serial_blas():
        calls = partial(target.log_density, points), partial(by_hand, family, design, y, points)
        costs = [min(timeit.repeat(call, number=1, repeat=4)) * 1e3 / len(points) for call in calls]
    evaluator.THREADED_SECONDS = threshold
    return costs


def peak_megabytes():
    # Unlike getrusage's figure, this one is not inherited from the parent process.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def growth(rows, draws):
    """Print the seconds and the extra peak megabytes of one run; call it in a fresh process."""
    harness.timed(
        partial(regression, "logistic", *simulate("logistic", 50, 2)), SAMPLERS["driver"], draws=10
    )
    with regression("logistic", *simulate("logistic", rows, 20 if rows > 100 else 2)):
        before = peak_megabytes()
        seconds = timeit.timeit(partial(SAMPLERS["driver"], 1, draws), number=1)
    after = peak_megabytes()
    harness.row(
        f"{rows:,}", f"4 × {draws:,}", f"{seconds:.1f}", f"{after - before:.0f}", f"{after:.0f}"
    )


if __name__ == "__main__":
    args = harness.arguments(__doc__, skip_peer=False, rows=0, draws=0)
    if args.rows:
        sys.exit(growth(args.rows, args.draws))
    names = ["cores=1", "driver"] + ([] if args.skip_peer else ["nutpie", "low-rank"])
    harness.header("Model", *names, "Ratio", "ms a point", "by hand")
    for name in harness.chosen(
        ["logistic 50000 20", "poisson 50000 20", "logistic 2000 100"], args
    ):
        family, rows, columns = name.split()
        data = simulate(family, int(rows), int(columns))
        harness.timed(
            partial(regression, family, *simulate(family, 200, int(columns))),
            SAMPLERS["cores=1"],
            draws=5,
        )
        speeds = [
            harness.speed(partial(regression, family, *data), SAMPLERS[key])[2] for key in names
        ]
        ratio = max(speeds[:2]) / max(speeds[2:], default=np.nan)
        costs = (f"{cost:.3f}" for cost in point_costs(family, *data))
        harness.row(
            f"{family}, {int(rows):,} × {columns}",
            *(f"{s:,.0f}" for s in speeds),
            f"{ratio:.1f}",
            *costs,
        )
    if harness.chosen(["growth"], args):
        harness.header("Rows", "Draws", "Seconds", "MB above the data", "Peak MB")
        for rows, draws in ((50_000, 1000), (500_000, 1000), (50, 25_000), (50, 250_000)):
            subprocess.run(
                [sys.executable, "-m", "benchmarks.scale", f"--rows={rows}", f"--draws={draws}"],
                check=True,
            )
        code = "import pymc, timeit; print(timeit.timeit('import pymc_rdim', number=1))"
        seconds = min(
            float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3)
        )
        print(f"\nimport pymc_rdim adds {seconds:.3f} s to import pymc.")
