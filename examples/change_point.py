"""A discrete unknown: when did the rate of British coal-mining disasters change?

The yearly counts for 1851 to 1961 are Jarrett's (1979), as in PyMC's tutorial, where two are
missing. They are imputed here. Summing over the years gives the exact answer.
"""

import numpy as np
import pymc as pm
from known import check, check_mean
from scipy import special

from pymc_rdim import RejectionIndependenceMH, log_marginal_likelihood

DIGITS = (
    "45401434063340263354531441553425223421322111130010110031"
    "0322011101010002100011023311211112420014000100000100101"
)
COUNTS = np.array(list(DIGITS), dtype=float)
COUNTS[[39, 83]] = np.nan
YEARS = np.arange(1851, 1851 + len(COUNTS))


def build(counts=COUNTS):
    with pm.Model() as model:
        year = pm.DiscreteUniform("year", YEARS[0], YEARS[-1])
        early, late = pm.Exponential("early", 1), pm.Exponential("late", 1)
        pm.Poisson("disasters", pm.math.switch(year >= YEARS, early, late), observed=counts)
    return model


def exact(counts=COUNTS):
    """Return the log evidence, each year's probability, and the rates' gamma laws given it."""
    seen, filled = ~np.isnan(counts), np.nan_to_num(counts)
    shapes = 1 + np.array([filled.cumsum(), filled.sum() - filled.cumsum()])
    rates = 1 + np.array([seen.cumsum(), seen.sum() - seen.cumsum()])
    log_joint = (special.gammaln(shapes) - shapes * np.log(rates)).sum(axis=0)
    log_joint -= special.gammaln(filled + 1).sum() + np.log(len(YEARS))
    return special.logsumexp(log_joint), special.softmax(log_joint), shapes, rates


if __name__ == "__main__":
    with build():
        idata = pm.sample(step=RejectionIndependenceMH(), chains=4, random_seed=1)
    log_evidence, weights, shapes, rates = exact()
    check_mean("last year of the early rate", idata.posterior["year"], weights @ YEARS)
    for name, means in zip(("early", "late"), shapes / rates, strict=True):
        check_mean(f"{name} rate", idata.posterior[name], weights @ means)
    evidence = log_marginal_likelihood(idata)
    check("log marginal likelihood", evidence.estimate, log_evidence, evidence.mcse)
