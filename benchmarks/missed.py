"""Models with mass that one fit tends to miss, and whether the check recovers it.

    python -m benchmarks.missed --seeds 10

Odd seeds go through the driver, and even ones through pm.sample.
"""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from arviz_stats.base import array_stats
from scipy import stats

import pymc_rdim
from benchmarks import harness

SIGMAS, REFERENCE_ERROR = 4.5, 0.004  # The second is that of the known shares and evidences.


def free_factor():
    """A factor whose sign is free. Known by importance sampling with the traits integrated out."""
    rng = np.random.default_rng(21)
    y = np.outer([0.9, 0.7, -0.8, 0.6], rng.normal(size=60)) + rng.normal(0, 0.5, (4, 60))
    with pm.Model() as model:
        weights, trait = (
            pm.Normal("weights", 0.2, 1, shape=(4, 1)),
            pm.Normal("trait", shape=(1, 60)),
        )
        pm.Normal("y", pt.dot(weights, trait), pm.Exponential("sd", 1), observed=y)
    return model


def two_exponentials():
    """Two exchangeable rates in a population. Known by symmetry."""
    rng = np.random.default_rng(31)
    unit, time = np.repeat(np.arange(10), 8), np.tile([0.1, 0.3, 0.6, 1, 2, 4, 7, 12], 10)
    rates = rng.lognormal([0.7, -1.9], 0.2, (10, 2))[unit]
    y = rng.normal(np.exp(-rates * time[:, None]).sum(1), 0.03)
    with pm.Model() as model:
        curve = 0
        for name in ("first", "second"):
            typical, spread = pm.Normal(name, -0.5, 1.5), pm.HalfNormal(f"{name}_sd", 0.3)
            curve += pt.exp(-pm.LogNormal(f"{name}_own", typical, spread, shape=10)[unit] * time)
        pm.Normal("y", curve, pm.HalfNormal("sigma", 0.2), observed=y)
    return model


def flip_flop():
    """Absorption and removal can trade places. Known from one mode, reflected and reweighted."""
    rng = np.random.default_rng(10)
    hours = np.array([0.25, 0.5, 1, 2, 4, 6, 9, 12, 24])

    def curve(logs, exp):
        absorb, remove, clearance = (exp(logs[:, [k]]) for k in range(3))
        shape = (exp(-remove * hours) - exp(-absorb * hours)) / (absorb - remove)
        return 100 * absorb * remove / clearance * shape

    y = rng.normal(curve(rng.normal([0.4, -2.2, 0.3], 0.25, (12, 3)), np.exp), 0.3)
    with pm.Model() as model:
        mean, spread = pm.Normal("mean", [0, -1, 0], 1.5), pm.HalfNormal("spread", 0.3, shape=3)
        logs = mean + spread * pm.Normal("z", shape=(12, 3))
        pm.Normal("y", curve(logs, pt.exp), pm.HalfNormal("sigma"), observed=y)
    return model


def twin_of_the_start(size=20):
    """A light twin far from the initval, as in PyMC's example of sequential Monte Carlo."""
    with pm.Model() as model:
        x = pm.Uniform("x", -2, 2, shape=size, initval=np.full(size, -1.0))
        near, far = (pm.logp(pm.Normal.dist(centre, 0.1), x).sum() for centre in (-0.5, 0.5))
        pm.Potential("y", pt.logaddexp(np.log(0.9) + near, np.log(0.1) + far) + size * np.log(4))
    return model


def level_shift_in_a_gap():
    """A jump that has five places. Known by a forward pass on a grid."""
    y = 3.0 * (np.arange(60) >= 30) - 1.5 + 0.2 * np.random.default_rng(0).normal(size=60)
    seen = np.r_[0:28, 32:60]
    with pm.Model() as model:
        steps = pm.StudentT.dist(3, sigma=pm.LogNormal("s", np.log(0.08), 0.2))
        x = pm.RandomWalk("x", init_dist=pm.Normal.dist(0, 2), innovation_dist=steps, shape=60)
        pm.Normal("y", x[seen], 0.2, observed=y[seen])
    return model


def walk_seen_through_its_square():
    """A walk that may change its sign halfway. Known by a forward pass on a grid."""
    truth = 0.1 + 1.4 * np.abs(np.linspace(-1, 1, 60))
    y = truth**2 + 0.1 * np.random.default_rng(0).normal(size=60)
    with pm.Model() as model:
        s = pm.LogNormal("s", np.log(0.1), 0.2)
        x = pm.GaussianRandomWalk("x", sigma=s, init_dist=pm.Normal.dist(1.5, 0.2), shape=60)
        pm.Normal("y", x**2, 0.1, observed=y)
    return model


def group_with_an_outlier(size=8):
    """One group's main mode is a narrow one at its datum. Known by quadrature."""
    y = 0.9 * np.random.default_rng(0).normal(size=size)
    y[0] = 7.3
    with pm.Model() as model:
        x = pm.Normal("x", pm.Normal("mu", 0, 0.3), 1, shape=size)
        pm.StudentT("y", nu=4, mu=x, sigma=0.005, observed=y)
    return model


def two_delays():
    """An unknown lag. The data are normal given it."""
    rng, t = np.random.default_rng(0), np.arange(8, 68)
    source = rng.normal(size=68)
    y = source[t] + 0.5 * source[t - 5] + 0.5 * rng.normal(size=60)
    with pm.Model() as model:
        k, x = pm.DiscreteUniform("k", 1, 6), pm.Normal("x", shape=68)
        pm.Normal("y", x[t] + 0.5 * x[t - k], 0.5, observed=y)
    return model


def labels_that_differ_only_far_away(n=150):
    """A wall cuts off one labelling of one mode only. Known on a grid."""
    spread = 0.5 * stats.norm.ppf((np.arange(n) + 0.5) / n)
    y = np.concatenate([centre + spread for centre in (-4.0005, 0, 4)])
    with pm.Model() as model:
        mu = pm.Normal("mu", [0, 0], 5)
        pm.NormalMixture("y", [0.5, 0.5], mu, sigma=1, observed=y)
        pm.Potential("known", pt.switch(mu[1] < 3.01, 0, -np.inf))
    return model


def wide_and_narrow_mode(size=300):
    """Two modes of equal mass whose heights differ by a hundred nats."""
    wide, narrow = (stats.norm.logpdf(0.5, 0, np.hypot(3, sd)) for sd in (1.0, 0.7))
    with pm.Model() as model:
        x = pm.Normal("x", 0, 3, shape=size)
        first, second = (pm.logp(pm.Normal.dist(*p), x).sum() for p in ((-0.5, 1.0), (0.5, 0.7)))
        pm.Potential("y", pt.logaddexp(first, second + size * (wide - narrow)))
    return model


def noise_that_grows_with_the_parameter():
    """The estimate has mean one, so the posterior is the prior."""

    def estimate(x, rng):
        sd = 0.5 + 10 / (1 + np.exp(min(-x / 0.02, 50)))
        return sd * rng.standard_normal() - sd * sd / 2

    with pm.Model() as model:
        pm.Potential("y", pymc_rdim.black_box(estimate, pm.Normal("x"), noisy=True))
    return model


def narrow_mode_in_a_black_box(width=0.01):
    """Two modes of equal mass, one a hundredth as wide."""

    def fit(x):
        narrow = -((x - 3.5) ** 2).sum() / 2 / width**2 - 2 * np.log(width)
        return np.logaddexp(-((x + 3.5) ** 2).sum() / 2, narrow)

    with pm.Model() as model:
        pm.Potential("y", pymc_rdim.black_box(fit, pm.Normal("x", 0, 5, shape=2)))
    return model


def normal_beside_laplace(size=12):
    """The Laplace's slope draws every climb away from the normal, which has the same mass."""
    with pm.Model() as model:
        x = pm.Uniform("x", -8, 8, shape=size)
        laplace = pm.logp(pm.Laplace.dist(-2, 0.5), x).sum()
        normal = pm.logp(pm.Normal.dist(2, 0.7), x).sum()
        pm.Potential("y", pt.logaddexp(laplace, normal) + size * np.log(16))
    return model


def twin_beside_an_integer():
    with twin_of_the_start() as model:
        pm.Bernoulli("unrelated", 0.5)
    return model


class Case(NamedTuple):
    """A model, an event of one variable's draws with its probability, and the log evidence."""

    build: Callable
    name: str
    event: Callable
    probability: float
    log_evidence: float | None = None


def first_is_over(limit):
    return lambda x: x[..., 0] > limit


CASES = {
    "free_factor": Case(free_factor, "weights", lambda w: w[..., 0, 0] < 0, 0.376, -232.121),
    "two_exponentials": Case(two_exponentials, "first", lambda rate: rate < -0.6, 0.5),
    "flip_flop": Case(flip_flop, "mean", lambda m: m[..., 0] < m[..., 1], 0.240),
    "twin": Case(twin_of_the_start, "x", first_is_over(0), 0.1, 0.0),
    "twin, 80": Case(partial(twin_of_the_start, 80), "x", first_is_over(0), 0.1, 0.0),
    "twin and integer": Case(twin_beside_an_integer, "x", first_is_over(0), 0.1, 0.0),
    "level_shift": Case(level_shift_in_a_gap, "x", lambda x: x[..., 30] > 0, 0.60, -3.371),
    "square": Case(walk_seen_through_its_square, "x", lambda x: x[..., -1] < 0, 0.213, 26.502),
    "outlier": Case(group_with_an_outlier, "x", first_is_over(5.11), 0.948, -33.141),
    "two_delays": Case(two_delays, "k", lambda k: k == 5, 0.968, -88.433),
    "labels": Case(
        labels_that_differ_only_far_away, "mu", lambda m: m.max(-1) > 3.01, 0.307, -1376.077
    ),
    "wide_and_narrow": Case(wide_and_narrow_mode, "x", lambda x: x.mean(-1) > 0, 0.5, -624.126),
    "noise": Case(noise_that_grows_with_the_parameter, "x", lambda x: x > 1, 0.159, 0.0),
    "black_box": Case(narrow_mode_in_a_black_box, "x", lambda x: x.mean(-1) > 1.5, 0.5),
    "laplace": Case(normal_beside_laplace, "x", lambda x: x.mean(-1) > 0, 0.5, np.log(2)),
}


def verdict(case, idata):
    """Say whether a run is right, flagged, right but for a withheld evidence, or silently wrong."""
    if not pymc_rdim.diagnose(idata).ok:
        return "flagged"
    holds = case.event(idata.posterior[case.name].to_numpy()).astype(float)
    error = array_stats.mcse(holds, method="mean") if np.ptp(holds) else 0.0
    if abs(holds.mean() - case.probability) > SIGMAS * np.hypot(error, REFERENCE_ERROR):
        return "silently wrong"
    if not (evidence := pymc_rdim.log_marginal_likelihood(idata)).reliable:
        return "no evidence"
    known = evidence.estimate if case.log_evidence is None else case.log_evidence
    is_off = abs(evidence.estimate - known) > SIGMAS * np.hypot(evidence.mcse, REFERENCE_ERROR)
    return "silently wrong" if is_off else "right"


def run(case, seed):
    began = time.process_time()
    try:
        with case.build():
            found = verdict(case, harness.SAMPLERS["driver" if seed % 2 else "cores=1"](seed))
    except pymc_rdim.ModelError:
        found = "refused"
    return found, time.process_time() - began


if __name__ == "__main__":
    args = harness.arguments(__doc__, first=1, seeds=10, cap=120)
    harness.header("Case", "Runs", "Median seconds")
    for name in harness.chosen(CASES, args):
        seeds = range(args.first, args.first + args.seeds)
        runs = [
            harness.capped(args.cap, run, CASES[name], s) or ("cut off", args.cap) for s in seeds
        ]
        verdicts, seconds = zip(*runs, strict=True)
        counts = ", ".join(f"{count} {found}" for found, count in Counter(verdicts).items())
        harness.row(name, counts, f"{np.median(seconds):.1f}")
