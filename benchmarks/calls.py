"""Likelihood calls per effective draw beside nautilus, and accuracy over seeds."""

import time

import numpy as np

import pymc_rdim
from benchmarks import harness, posteriors
from benchmarks.judging import smallest_ess
from benchmarks.simulators import SIMULATORS

ESS = 10_000


def ours(simulator, seed):
    """Return calls per effective draw, and the seconds spent outside the likelihood."""
    inner, inside = simulator.log_likelihood, [0.0]

    def clocked(x):
        began = time.perf_counter()
        result = inner(x)
        inside[0] += time.perf_counter() - began
        return result

    simulator.log_likelihood, began = clocked, time.perf_counter()
    with simulator.model() as model:
        idata = pymc_rdim.sample(target_ess=ESS, random_seed=seed, progressbar=False)
    overhead = time.perf_counter() - began - inside[0]
    return simulator.calls / smallest_ess(idata, [rv.name for rv in model.free_RVs]), overhead


def nautilus(simulator):
    from nautilus import Sampler

    def from_cube(u):
        return np.array(
            [prior.ppf(value) for prior, value in zip(simulator.priors, u, strict=True)]
        )

    def log_likelihood(x):
        return np.fmax(simulator(x), -1e300)

    sampler = Sampler(
        from_cube, log_likelihood, n_dim=len(simulator.priors), n_live=1000, n_networks=1, seed=0
    )
    sampler.run(n_eff=ESS)
    with_exploration = simulator.calls / sampler.n_eff
    # Its manual advises leaving out the exploration's points, for an unbiased result.
    sampler.discard_exploration = True
    sampler.run(n_eff=ESS, discard_exploration=True)
    return with_exploration, simulator.calls / sampler.n_eff


def is_right(name, folder, seed):
    simulator = SIMULATORS[name](folder)
    with simulator.model():
        idata = harness.through_pymc(
            lambda: pymc_rdim.RejectionIndependenceMH(rng=seed, progressbar=False)
        )(seed)
    close = abs(pymc_rdim.log_marginal_likelihood(idata).estimate - simulator.log_evidence) < 0.1
    if name == "two_modes":
        return close and abs(float((idata.posterior["x"].sum("x_dim_0") > 0).mean()) - 0.7) < 0.035
    errors = posteriors.reference_errors(folder, "hudson_lynx_hare-lotka_volterra", idata)
    return close and (errors < [0.1, 0.1, 0.2]).all()


if __name__ == "__main__":
    args = harness.arguments(__doc__, seeds=10, skip_peer=False)
    harness.header(
        "Simulator",
        "Ours: median (worst)",
        "nautilus",
        "nautilus, unbiased",
        "Our overhead, s",
        "Right through pm.sample",
    )
    for name in harness.chosen(SIMULATORS, args):
        make, seeds = SIMULATORS[name], range(args.seeds)
        calls, overheads = np.array([ours(make(args.posteriors), seed) for seed in seeds]).T
        peers = (np.nan, np.nan) if args.skip_peer else nautilus(make(args.posteriors))
        checked = name in ("lotka_volterra", "two_modes")
        right = (
            f"{sum(is_right(name, args.posteriors, s) for s in seeds)} of {args.seeds}"
            if checked
            else ""
        )
        harness.row(
            name,
            f"{np.median(calls):.2f} ({calls.max():.2f})",
            *(f"{peer:.1f}" for peer in peers),
            f"{np.median(overheads):.1f}",
            right,
        )
