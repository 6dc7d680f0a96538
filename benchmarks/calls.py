"""Likelihood calls per effective draw beside nautilus, and accuracy over seeds."""

import time

import numpy as np

import pymc_rdim
from benchmarks import harness, posteriors
from benchmarks.judging import smallest_ess
from benchmarks.simulators import SIMULATORS

SIZES = 1000, 10_000  # Effective draws. At the first, the fit is most of the cost.


def ours(simulator, seed, ess):
    """Return calls per effective draw asked for, and the seconds spent outside the likelihood."""
    inner, inside = simulator.log_likelihood, [0.0]

    def clocked(x):
        began = time.perf_counter()
        result = inner(x)
        inside[0] += time.perf_counter() - began
        return result

    simulator.log_likelihood, began = clocked, time.perf_counter()
    with simulator.model() as model:
        idata = pymc_rdim.sample(target_ess=ess, random_seed=seed, progressbar=False)
    overhead = time.perf_counter() - began - inside[0]
    reached = smallest_ess(idata, [rv.name for rv in model.free_RVs])
    return simulator.calls / min(reached, ess), overhead


def nautilus(simulator, seconds):
    """Return its calls per effective draw at each of `SIZES`, at its defaults and without bias.

    Its manual advises leaving out the exploration's points, for an unbiased result. Where its time
    runs out, the calls that it has made give a bound.
    """
    from nautilus import Sampler

    def from_cube(u):
        return np.array(
            [prior.ppf(value) for prior, value in zip(simulator.priors, u, strict=True)]
        )

    def log_likelihood(x):
        return np.fmax(simulator(x), -1e300)

    sampler = Sampler(from_cube, log_likelihood, n_dim=len(simulator.priors), seed=0)
    deadline, cells = time.perf_counter() + seconds, []
    for ess, discard in (*((ess, False) for ess in SIZES), (SIZES[-1], True)):
        sampler.discard_exploration = discard
        left = deadline - time.perf_counter()
        is_done = sampler.run(n_eff=ess, discard_exploration=discard, timeout=max(left, 0))
        cells.append(f"{'' if is_done else '> '}{simulator.calls / ess:.1f}")
    return cells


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
    args = harness.arguments(__doc__, seeds=10, skip_peer=False, peer_seconds=600.0)
    harness.header(
        "Simulator",
        *(f"Ours, ESS {ess:,}: median (worst)" for ess in SIZES),
        *(f"nautilus, ESS {ess:,}" for ess in SIZES),
        f"nautilus, unbiased, ESS {SIZES[-1]:,}",
        "Our overhead, s",
        "Right through pm.sample",
    )
    for name in harness.chosen(SIMULATORS, args):
        make, seeds = SIMULATORS[name], range(args.seeds)
        runs = np.array([[ours(make(args.posteriors), s, ess) for s in seeds] for ess in SIZES])
        peers = [""] * 3 if args.skip_peer else nautilus(make(args.posteriors), args.peer_seconds)
        checked = name in ("lotka_volterra", "two_modes")
        right = (
            f"{sum(is_right(name, args.posteriors, s) for s in seeds)} of {args.seeds}"
            if checked
            else ""
        )
        harness.row(
            name,
            *(f"{np.median(calls):.2f} ({calls.max():.2f})" for calls in runs[..., 0]),
            *peers,
            f"{np.median(runs[-1, :, 1]):.1f}",
            right,
        )
