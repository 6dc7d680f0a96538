"""How narrow a second mode can be before the search misses it."""

import numpy as np

import pymc_rdim
from benchmarks import harness
from benchmarks.hard_cases import gaussian_mixture, rotation

WIDTHS = (1 / 2, 1 / 4, 1 / 10, 1 / 30, 1 / 100, 1 / 1000)


def is_found(size, width, seed, effort):
    """Two equal modes, ten standard deviations of the wider apart, under a prior of that width."""
    rng = np.random.default_rng(seed)
    means = rng.normal(0, 2, size) + np.outer([5, -5], rotation(rng, size)[0])
    case = gaussian_mixture(rng, means, np.array([1, width]), np.array([0.5, 0.5]), 10.0)
    envelope = pymc_rdim.fit_envelope(model=case.model, rng=seed, effort=effort, progressbar=False)
    return abs(envelope.report.log_evidence - case.log_evidence) < 0.2


if __name__ == "__main__":
    args = harness.arguments(__doc__, seeds=10)
    for effort in (1, 10):
        harness.header(f"Dimensions, `effort={effort}`", *(f"1/{1 / w:.0f}" for w in WIDTHS))
        for size in (2, 5, 10):
            found = [
                [is_found(size, w, seed, effort) for seed in range(args.seeds)] for w in WIDTHS
            ]
            harness.row(size, *map(sum, found))
