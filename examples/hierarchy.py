"""A hierarchy with 200 groups and no settings, checked against quadrature over its two scales."""

import numpy as np
import pymc as pm
from known import check, check_mean
from scipy import special, stats

from pymc_rdim import RejectionIndependenceMH, log_marginal_likelihood


def simulate(groups, seed=0):
    rng = np.random.default_rng(seed)
    return rng.poisson(np.exp(rng.normal(1, 0.7, groups)))


def build(counts):
    with pm.Model() as model:
        mean, spread = pm.Normal("mean", 0, 2), pm.HalfNormal("spread", 1)
        effect = pm.Normal("effect", mean, spread, shape=len(counts))
        pm.Poisson("counts", pm.math.exp(effect), observed=counts)
    return model


def exact(counts):
    """Return the log evidence and the posterior means of mean, spread and first effect."""
    means, spreads = np.meshgrid(np.linspace(0.3, 1.7, 141), np.linspace(0.2, 1.4, 121))
    effects, step = np.linspace(-6, 7, 521, retstep=True)
    prior = step * stats.norm.pdf(effects, means[..., None], spreads[..., None])
    values, repeats = np.unique(counts, return_counts=True)
    likelihood = stats.poisson.pmf(values, np.exp(effects)[:, None])
    log_joint = (
        np.log(prior @ likelihood) @ repeats
        + stats.norm.logpdf(means, 0, 2)
        + stats.halfnorm.logpdf(spreads)
    )
    own = likelihood[:, values.searchsorted(counts[0])]
    weights, first = special.softmax(log_joint), (prior @ (own * effects)) / (prior @ own)
    return special.logsumexp(log_joint) + np.log(1e-4), *(
        (weights * v).sum() for v in (means, spreads, first)
    )


if __name__ == "__main__":
    counts = simulate(200)
    with build(counts):
        idata = pm.sample(step=RejectionIndependenceMH(), chains=4, cores=1, random_seed=1)
    log_evidence, mean, spread, first = exact(counts)
    check_mean("mean", idata.posterior["mean"], mean)
    check_mean("spread", idata.posterior["spread"], spread)
    check_mean("first effect", idata.posterior["effect"][..., 0], first)
    evidence = log_marginal_likelihood(idata)
    check("log marginal likelihood", evidence.estimate, log_evidence, evidence.mcse)
