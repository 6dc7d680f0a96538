"""Whether a run's draws agree with exact ones, within Monte Carlo error."""

import numpy as np
from arviz_stats.base import array_stats
from scipy import stats

LEVELS = (0.01, 0.05, 0.5, 0.95, 0.99)
FALSE_ALARM = 0.002  # The chance that a perfect sampler fails a run's comparisons.
LEAST_ESS = 1000


def draws_of(idata, name):
    values = idata.posterior[name].to_numpy()
    return values.reshape(-1, *values.shape[2:])


def smallest_ess(idata, names):
    """Return the smallest bulk ESS over every entry of these variables that varies."""
    sizes = []
    for name in names:
        values = idata.posterior[name].to_numpy().astype(float)
        values = np.moveaxis(values.reshape(*values.shape[:2], -1), 2, 0)
        sizes += [array_stats.ess(entry) for entry in values if np.ptp(entry) > 0]
    return float(min(sizes, default=0.0))


def events(case, draws):
    """Yield (label, in the run, in the exact draws) for each mode and each side of a quantile."""
    pairs = {name: (draws[name], exact) for name, exact in case.exact.items()}
    pairs |= {name: (f(draws), f(case.exact)) for name, f in case.derived.items()}
    for name, (ours, exact) in pairs.items():
        ours, exact = ours.reshape(len(ours), -1), exact.reshape(len(exact), -1)
        for level, cuts in zip(LEVELS, np.quantile(exact, LEVELS, axis=0), strict=True):
            for i, cut in enumerate(cuts):
                yield f"{name}[{i}] at {level:.0%}", ours[:, i] <= cut, exact[:, i] <= cut
    if case.mode_of is not None:
        ours, exact = case.mode_of(draws), case.mode_of(case.exact)
        for mode in np.unique(exact):
            yield f"mode {mode}", ours == mode, exact == mode


def faults(case, idata):
    """Return what is wrong with a run: nothing, if it is right."""
    chains = idata.posterior.sizes["chain"]
    draws = {name: draws_of(idata, name) for name in case.exact}
    ess = smallest_ess(idata, case.exact)
    found = [] if ess >= LEAST_ESS else [f"ESS {ess:.0f}"]
    compared = list(events(case, draws))
    for label, ours, exact in compared:
        # A low ESS is a fault, so it cannot also widen the tolerance.
        own = (
            array_stats.ess(ours.reshape(chains, -1).astype(float), method="mean")
            if ours.std()
            else 0
        )
        size = int(1 / (1 / np.clip(own, LEAST_ESS, len(ours)) + 1 / case.exact_size))
        law, count = stats.binom(size, exact.mean()), ours.mean() * size
        if 2 * min(law.cdf(np.ceil(count)), law.sf(np.floor(count) - 1)) < FALSE_ALARM / len(
            compared
        ):
            found.append(f"{label}: {ours.mean():.4f} for {exact.mean():.4f}")
    return found
