"""How narrow a second mode can be before the search misses it."""

import numpy as np
import pymc as pm
import pytensor

import pymc_rdim
from benchmarks import harness
from benchmarks.hard_cases import gaussian_mixture, rotation

PRIOR_SD = 10.0
WIDTHS = (1 / 2, 1 / 4, 1 / 10, 1 / 30, 1 / 100, 1 / 1000)


def as_black_box(model, size):
    """Return the same posterior, with the likelihood behind a Python function."""
    (term,) = model.replace_rvs_by_values(model.potentials)
    likelihood = pytensor.function(model.value_vars, term.sum())
    with pm.Model() as wrapped:
        x = pm.Normal("x", 0, PRIOR_SD, shape=size)
        pm.Potential("y", pymc_rdim.black_box(lambda x: likelihood(x), x))
    return wrapped


def is_found(size, width, seed, effort, is_wrapped):
    """Two equal modes, ten standard deviations of the wider apart, under a prior of that width."""
    rng = np.random.default_rng(seed)
    means = rng.normal(0, 2, size) + np.outer([5, -5], rotation(rng, size)[0])
    case = gaussian_mixture(rng, means, np.array([1, width]), np.array([0.5, 0.5]), PRIOR_SD)
    model = as_black_box(case.model, size) if is_wrapped else case.model
    envelope = pymc_rdim.fit_envelope(model=model, rng=seed, effort=effort, progressbar=False)
    return abs(envelope.report.log_evidence - case.log_evidence) < 0.2


if __name__ == "__main__":
    args = harness.arguments(__doc__, seeds=10)
    for effort, is_wrapped in ((1, False), (10, False), (1, True)):
        label = "`black_box`" if is_wrapped else f"`effort={effort}`"
        harness.header(f"Dimensions, {label}", *(f"1/{1 / w:.0f}" for w in WIDTHS))
        for size in (2, 5, 10):
            found = [
                [is_found(size, w, seed, effort, is_wrapped) for seed in range(args.seeds)]
                for w in WIDTHS
            ]
            harness.row(size, *map(sum, found))
