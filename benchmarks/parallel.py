"""Speed-up of a whole run, fit included, when each call sleeps 50 ms on average."""

import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pymc_rdim
from benchmarks import harness
from benchmarks.simulators import SIMULATORS

SECONDS = 0.05


def sleeping(simulator, uneven):
    inner = simulator.log_likelihood

    def log_likelihood(x):
        # Uneven: one call in ten takes eleven times as long as the others.
        time.sleep(
            SECONDS * ((5.5 if hash(float(x[0])) % 1009 % 10 == 0 else 0.5) if uneven else 1)
        )
        return inner(x)

    simulator.log_likelihood = log_likelihood
    return simulator


def dask(workers):
    from distributed import Client

    return Client(
        n_workers=2, threads_per_worker=workers // 2, host="127.0.0.1", dashboard_address=None
    )


if __name__ == "__main__":
    args = harness.arguments(__doc__, simulator="two_modes")
    make = SIMULATORS[args.simulator]
    counted = make(args.posteriors)
    pymc_rdim.sample(model=counted.model(), random_seed=1, progressbar=False)
    print(f"The serial time is taken as {counted.calls:,} calls × {1000 * SECONDS:.0f} ms.")
    harness.header("Executor", "8 workers", "32 workers", "8, uneven", "32, uneven")
    pools = {"threads": ThreadPoolExecutor, "processes": ProcessPoolExecutor, "dask": dask}
    for name in harness.chosen(pools, args):
        speedups = []
        for workers, uneven in ((8, False), (32, False), (8, True), (32, True)):
            with pools[name](workers) as pool, sleeping(make(args.posteriors), uneven).model():
                began, executor = (
                    time.perf_counter(),
                    pool.get_executor() if name == "dask" else pool,
                )
                pymc_rdim.sample(executor=executor, random_seed=1, progressbar=False)
                speedups.append(f"{counted.calls * SECONDS / (time.perf_counter() - began):.1f}")
        harness.row(name, *speedups)
