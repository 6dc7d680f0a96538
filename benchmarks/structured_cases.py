"""Models with discrete unknowns or groups. Answers are {label: (quantity, its exact mean)}."""

from itertools import product

import numpy as np
import pymc as pm
from scipy import special, stats

from benchmarks.example import change_point


def coal_mining():
    log_evidence, weights, shapes, rates = change_point.exact()
    years = change_point.YEARS
    known = {
        "year": (lambda d: d["year"], weights @ years),
        "likeliest year": (lambda d: d["year"] == years[weights.argmax()], weights.max()),
        "late": (lambda d: d["late"], weights @ (shapes / rates)[1]),
        "imputed": (lambda d: d["disasters_unobserved"][..., 1], weights @ (shapes / rates)[1]),
    }
    return change_point.build(), known, log_evidence


def unknown_n():
    counts = np.array([16, 18, 22, 25, 27])
    with pm.Model() as model:
        n = pm.NegativeBinomial("n", mu=100, alpha=2, initval=60)
        pm.Binomial("counts", n, pm.Beta("p", 1, 1), observed=counts)
    n = np.arange(counts.max(), 3000)
    log_joint = stats.nbinom.logpmf(n, 2, 2 / 102) + np.log(special.comb(n[:, None], counts)).sum(
        axis=1
    )
    log_joint += special.betaln(1 + counts.sum(), 1 + 5 * n - counts.sum())
    weights = special.softmax(log_joint)
    known = {
        "n": (lambda d: d["n"], weights @ n),
        "large n": (lambda d: d["n"] > 250, weights @ (n > 250)),
        "p": (lambda d: d["p"], weights @ ((1 + counts.sum()) / (2 + 5 * n))),
    }
    return model, known, special.logsumexp(log_joint)


def spike_and_slab():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(60, 10)) + 0.7 * rng.normal(size=(60, 1))
    y = design[:, :4] @ [1.0, -0.6, 0.35, 0.25] + rng.normal(size=60)
    with pm.Model() as model:
        included = pm.Bernoulli("included", 0.5, shape=10)
        pm.Normal("y", design @ (included * pm.Normal("beta", shape=10)), 1, observed=y)
    subsets = np.array(list(product([0, 1], repeat=10)))
    log_joint = [
        stats.multivariate_normal(cov=(design * s) @ design.T + np.eye(60)).logpdf(y)
        for s in subsets
    ]
    inclusion = special.softmax(log_joint) @ subsets
    known = {
        f"included {j}": (lambda d, j=j: d["included"][..., j], inclusion[j])
        for j in range(10)
        if inclusion[j] < 0.99
    }
    return model, known, special.logsumexp(log_joint) - 10 * np.log(2)


def latent_classes(count=60):
    rng = np.random.default_rng(0)
    y = rng.normal(rng.choice([0, 2.5], count, p=[0.6, 0.4]))
    with pm.Model() as model:
        share, shift = pm.Beta("share", 2, 2), pm.Normal("shift", 2, 1)
        pm.Normal("y", shift * pm.Bernoulli("member", share, shape=count), 1, observed=y)
    share, shift = np.meshgrid(np.linspace(0.0025, 0.9975, 200), np.linspace(0.005, 4.995, 500))
    inside = share[..., None] * stats.norm.pdf(y, shift[..., None])
    either = inside + (1 - share[..., None]) * stats.norm.pdf(y)
    log_joint = (
        np.log(either).sum(axis=-1) + stats.beta.logpdf(share, 2, 2) + stats.norm.logpdf(shift, 2)
    )
    weights, unsure = special.softmax(log_joint), np.abs(y - 1.3).argmin()
    known = {
        "share": (lambda d: d["share"], (weights * share).sum()),
        "shift": (lambda d: d["shift"], (weights * shift).sum()),
        "member": (
            lambda d: d["member"][..., unsure],
            (weights * (inside / either)[..., unsure]).sum(),
        ),
    }
    return model, known, special.logsumexp(log_joint) + np.log(0.005 * 0.01)


DISCRETE = {f.__name__: f for f in (coal_mining, unknown_n, spike_and_slab, latent_classes)}


def radon(data, centred):
    """Varying intercepts by county, on posteriordb's radon_mn."""
    county, floor = np.array(data["county_idx"]) - 1, np.array(data["floor_measure"], float)
    with pm.Model() as model:
        mean, spread = pm.Normal("mean", 0, 10), pm.HalfNormal("spread", 1)
        if centred:
            level = pm.Normal("level", mean, spread, shape=data["J"])
        else:
            level = pm.Deterministic("level", mean + spread * pm.Normal("z", shape=data["J"]))
        expected = level[county] + pm.Normal("slope", 0, 10) * floor
        pm.Normal("log_radon", expected, pm.HalfNormal("sigma", 1), observed=data["log_radon"])
    return model
