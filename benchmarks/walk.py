"""InvolutiveRandomWalk beside PyMC's gradient-free steps, and the cost of a general move."""

import time
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from benchmarks import harness, posteriors, simulators
from pymc_rdim import InvolutiveMH, InvolutiveRandomWalk

PEERS = (pm.Metropolis, pm.DEMetropolisZ, pm.Slice)
MOVES = {
    "constant Jacobian": lambda state, z: ({"x": state["x"] + 0.2 * z}, -z),
    "elementwise Jacobian": lambda state, z: ({"x": state["x"] * pt.exp(0.1 * z)}, -z),
}


def microseconds_per_step(make):
    with pm.Model() as model:
        pm.Normal("x", 1, shape=100)
        step, point, times = make(), model.initial_point(), []
    step.stop_tuning()
    for _ in range(5):
        began = time.perf_counter()
        for _ in range(10_000):
            point, _ = step.step(point)
        times.append((time.perf_counter() - began) * 100)
    return min(times)


def warmed_speed(build, make, draws):
    harness.timed(build, harness.through_pymc(make, tune=5), draws=5)
    idata, ess, seconds = harness.timed(build, harness.through_pymc(make), draws=draws)
    return idata, ess, ess / seconds


if __name__ == "__main__":
    args = harness.arguments(__doc__, draws=25_000, peer_draws=5000)
    builders = {
        name: partial(posteriors.build, args.posteriors, name) for name in posteriors.POSTERIORS
    }
    builders["hudson_lynx_hare-lotka_volterra"] = lambda: simulators.lotka_volterra(
        args.posteriors
    ).model()
    harness.header(
        "Posterior",
        "d",
        "Worst error",
        "Evaluations per ESS / d",
        "Ours",
        *(p.__name__ for p in PEERS),
        "Ratio",
    )
    ratios = []
    for name in harness.chosen(builders, args):
        size = sum(value.size for value in builders[name]().initial_point().values())
        if size > 10:
            continue
        idata, ess, ours = warmed_speed(builders[name], InvolutiveRandomWalk, args.draws)
        # DEMetropolisZ also makes one evaluation a draw; the others make d or more.
        draws = [args.draws if peer is pm.DEMetropolisZ else args.peer_draws for peer in PEERS]
        peers = [warmed_speed(builders[name], *pair)[2] for pair in zip(PEERS, draws, strict=True)]
        ratios.append(ours / np.nanmax(peers))
        errors = ", ".join(
            f"{e:.2f}" for e in posteriors.reference_errors(args.posteriors, name, idata)
        )
        speeds = (f"{speed:,.0f}" for speed in (ours, *peers))
        harness.row(
            name.split("-")[0],
            size,
            errors,
            f"{4 * args.draws / ess / size:.1f}",
            *speeds,
            f"{ratios[-1]:.1f}",
        )
    harness.row("geometric mean", *[""] * 7, f"{harness.geometric_mean(ratios):.1f}")
    harness.header("Move in 100 dimensions", "µs a step")
    harness.row(
        "built-in walk", f"{microseconds_per_step(partial(InvolutiveRandomWalk, scaling=0.2)):.1f}"
    )
    for name, move in MOVES.items():
        make = partial(InvolutiveMH, involution=move, auxiliary=pm.Normal.dist(shape=100))
        harness.row(name, f"{microseconds_per_step(make):.1f}")
