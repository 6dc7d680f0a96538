"""What the benchmarks share: arguments, samplers, timing and tables."""

import argparse
import gc
import logging
import multiprocessing
import os
import signal
import time
import warnings

import numpy as np
import pymc as pm

import pymc_rdim
from benchmarks.judging import smallest_ess


def arguments(description, **defaults):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--posteriors", help="a folder with posteriordb's data/ and reference.json")
    parser.add_argument("--only", nargs="*", default=[""], help="prefixes of the cases to run")
    for name, default in defaults.items():
        kind = (
            {"action": "store_true"}
            if default is False
            else {"type": type(default), "default": default}
        )
        parser.add_argument(f"--{name}", **kind)
    quiet()
    return parser.parse_args()


def quiet():
    logging.getLogger("pymc").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")


def chosen(names, args):
    return [name for name in names if name.startswith(tuple(args.only))]


def through_pymc(make_step=lambda: None, cores=1, **options):
    def run(seed, draws=1000):
        step = make_step()
        # A few draws only warm the compile cache, and need no tuning.
        brief = {"tune": draws} if draws < 100 else {}
        return pm.sample(
            draws,
            step=step,
            chains=4,
            cores=cores,
            random_seed=seed,
            progressbar=False,
            **options | brief,
        )

    return run


def rejection_step():
    return pymc_rdim.RejectionIndependenceMH(progressbar=False)


SAMPLERS = {
    "cores=1": through_pymc(rejection_step),
    "cores=2": through_pymc(rejection_step, cores=2),
    "driver": lambda seed, draws=1000: pymc_rdim.sample(draws, random_seed=seed, progressbar=False),
    "nutpie": through_pymc(cores=2, nuts_sampler="nutpie"),
    "low-rank": through_pymc(cores=2, nuts_sampler="nutpie", nuts={"adaptation": "low_rank"}),
}


def capped(seconds, function, *arguments):
    """Call a function in a process of its own; return None if it takes longer than this."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run():
        os.setpgrp()
        sender.send(function(*arguments))

    (process := context.Process(target=run)).start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(seconds) else None
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.join()


def timed(build, run, seed=1, **options):
    """Sample a fresh model; return the result, its smallest bulk ESS and the wall time."""
    with build() as model:
        gc.collect()
        began = time.perf_counter()
        idata = run(seed, **options)
        seconds = time.perf_counter() - began
    return idata, smallest_ess(idata, [rv.name for rv in model.free_RVs]), seconds


def speed(build, run, repeats=1, **options):
    """Warm the compile cache; return the last result, its ESS, and the median ESS per second."""
    timed(build, run, 0, **options | {"draws": 20})
    runs = [timed(build, run, seed + 1, **options) for seed in range(repeats)]
    return *runs[-1][:2], float(np.median([ess / seconds for _, ess, seconds in runs]))


def describe(evidence):
    return f"{evidence.estimate:,.2f} ± {evidence.mcse:.3f}" if evidence.reliable else "withheld"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(values), axis=0)))
