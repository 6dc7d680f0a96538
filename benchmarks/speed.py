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


def cold(args, names, peers):
    harness.header("Posterior", "driver", *peers, "Ratio")
    ratios = []
    for name in names:
        ours, *others = (first_run(args.posteriors, name, s) for s in ("driver", *peers))
        ratios.append(ours / max(others))
        harness.row(
            name.split("-")[0], *(f"{s:,.0f}" for s in (ours, *others)), f"{ratios[-1]:.0f}"
        )
    harness.row("geometric mean", "", *[""] * len(peers), f"{harness.geometric_mean(ratios):.0f}")


def warm(args, names, peers):
    ours = [key for key in OURS if key not in args.skip]
    harness.header(
        "Posterior", "Worst error", "ESS", *ours, *peers, "Ratio, pm.sample", "Ratio, driver"
    )
    ratios = []
    for name in names:
        build = partial(posteriors.build, args.posteriors, name)
        repeats = dict.fromkeys((*ours, *peers), args.repeats) | {"nutpie": 1}
        runs = {
            k: harness.speed(build, SAMPLERS[k], repeats[k], draws=args.draws)
            for k in (*ours, *peers)
        }
        speeds = {k: run[2] for k, run in runs.items()}
        errors = np.max(
            [posteriors.reference_errors(args.posteriors, name, runs[k][0]) for k in ours], axis=0
        )
        peer = max(speeds[k] for k in peers)
        ratios.append((max(speeds[k] for k in ours[:-1]) / peer, speeds["driver"] / peer))
        harness.row(
            name.split("-")[0],
            ", ".join(f"{error:.2f}" for error in errors),
            f"{min(runs[k][1] for k in ours):,.0f}",
            *(f"{s:,.0f}" for s in speeds.values()),
            *(f"{ratio:.1f}" for ratio in ratios[-1]),
        )
    means = (f"{harness.geometric_mean(column):.1f}" for column in zip(*ratios, strict=True))
    harness.row("geometric mean", *[""] * (2 + len(speeds)), *means)


if __name__ == "__main__":
    args = harness.arguments(__doc__, draws=1000, repeats=3, cold=False, once="", skip="")
    names = harness.chosen(posteriors.POSTERIORS, args)
    if args.once:
        import arviz_stats  # noqa: F401 - imports are paid before the clock starts
        import nutpie  # noqa: F401

        _, ess, seconds = harness.timed(
            partial(posteriors.build, args.posteriors, names[0]), SAMPLERS[args.once]
        )
        print(ess / seconds)
    else:
        (cold if args.cold else warm)(
            args, names, [peer for peer in PEERS if peer not in args.skip]
        )
