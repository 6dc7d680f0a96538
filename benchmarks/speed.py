"""Accuracy, and effective draws per second beside nutpie, on twelve posteriors from posteriordb."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np

from benchmarks import harness, posteriors
from benchmarks.harness import SAMPLERS

OURS, PEERS = ("cores=1", "cores=2", "driver"), ("nutpie", "low-rank")


def first_run(folder, name, sampler):
    """Return ESS per second in a new process whose compile caches are empty."""
    with tempfile.TemporaryDirectory() as cache:
        flags = {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache}
        command = [sys.executable, "-m", "benchmarks.speed", "--posteriors", folder, "--only", name]
        return float(subprocess.check_output([*command, "--once", sampler], env=os.environ | flags))


def cold(args, names):
    harness.header("Posterior", "driver", *PEERS, "Ratio")
    ratios = []
    for name in names:
        ours, *peers = (first_run(args.posteriors, name, s) for s in ("driver", *PEERS))
        ratios.append(ours / max(peers))
        harness.row(name, *(f"{s:,.0f}" for s in (ours, *peers)), f"{ratios[-1]:.0f}")
    harness.row("geometric mean", "", "", "", f"{harness.geometric_mean(ratios):.0f}")


def warm(args, names):
    columns = (
        "Worst error: mean, sd, quantile",
        "ESS",
        *OURS,
        *PEERS,
        "Ratio, pm.sample",
        "Ratio, driver",
    )
    harness.header("Posterior", *columns)
    ratios = []
    for name in names:
        build = partial(posteriors.build, args.posteriors, name)
        runs = {
            k: harness.speed(build, run, args.repeats, draws=args.draws)
            for k, run in SAMPLERS.items()
        }
        speeds = {k: run[2] for k, run in runs.items()}
        errors = np.max(
            [posteriors.reference_errors(args.posteriors, name, runs[k][0]) for k in OURS], axis=0
        )
        peer = max(speeds[k] for k in PEERS)
        ratios.append((max(speeds["cores=1"], speeds["cores=2"]) / peer, speeds["driver"] / peer))
        harness.row(
            name.split("-")[0],
            ", ".join(f"{error:.2f}" for error in errors),
            f"{min(runs[k][1] for k in OURS):,.0f}",
            *(f"{s:,.0f}" for s in speeds.values()),
            *(f"{ratio:.1f}" for ratio in ratios[-1]),
        )
    means = (f"{harness.geometric_mean(column):.1f}" for column in zip(*ratios, strict=True))
    harness.row("geometric mean", *[""] * 7, *means)


if __name__ == "__main__":
    args = harness.arguments(__doc__, draws=1000, repeats=3, cold=False, once="")
    names = harness.chosen(posteriors.POSTERIORS, args)
    if args.once:
        import arviz_stats  # noqa: F401 - imports are paid before the clock starts
        import nutpie  # noqa: F401

        _, ess, seconds = harness.timed(
            partial(posteriors.build, args.posteriors, names[0]), SAMPLERS[args.once]
        )
        print(ess / seconds)
    else:
        (cold if args.cold else warm)(args, names)
