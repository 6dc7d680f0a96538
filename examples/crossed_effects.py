"""A mixed model with 300 subjects crossed with 30 items, checked against its Gaussian marginal."""

import numpy as np
import pymc as pm
from known import check, check_mean
from scipy import linalg, special, stats

from pymc_rdim import RejectionIndependenceMH, log_marginal_likelihood

SUBJECTS, ITEMS, ROWS = 300, 30, 900
ITEM_SCALE = 0.5


def simulate(seed=0):
    rng = np.random.default_rng(seed)
    subject, item = rng.integers(SUBJECTS, size=ROWS), rng.integers(ITEMS, size=ROWS)
    mean = rng.normal(0, 0.8, SUBJECTS)[subject] + rng.normal(0, ITEM_SCALE, ITEMS)[item]
    return subject, item, rng.normal(1 + mean)


def build(subject, item, y):
    with pm.Model() as model:
        by_subject = pm.Normal("by_subject", 0, pm.HalfNormal("subject_scale"), shape=SUBJECTS)
        by_item = pm.Normal("by_item", 0, ITEM_SCALE, shape=ITEMS)
        mean = pm.Normal("intercept", 0, 2) + by_subject[subject] + by_item[item]
        pm.Normal("y", mean, 1, observed=y)
    return model


def exact(subject, item, y):
    """Return the log evidence and the posterior mean of the subjects' scale."""
    rest = np.eye(ROWS) + 4 + ITEM_SCALE**2 * (item[:, None] == item)
    spectrum, axes = linalg.eigh(1.0 * (subject[:, None] == subject), rest)
    scales, step = np.linspace(0.3, 1.4, 221, retstep=True)
    widths = np.sqrt(1 + scales[:, None] ** 2 * spectrum)
    log_joint = stats.norm.logpdf(y @ axes, 0, widths).sum(axis=1) + stats.halfnorm.logpdf(scales)
    log_evidence = special.logsumexp(log_joint, b=step) - np.linalg.slogdet(rest)[1] / 2
    return log_evidence, special.softmax(log_joint) @ scales


if __name__ == "__main__":
    data = simulate()
    with build(*data):
        idata = pm.sample(step=RejectionIndependenceMH(), chains=4, cores=1, random_seed=1)
    log_evidence, scale = exact(*data)
    check_mean("subjects' scale", idata.posterior["subject_scale"], scale)
    evidence = log_marginal_likelihood(idata)
    check("log marginal likelihood", evidence.estimate, log_evidence, evidence.mcse)
