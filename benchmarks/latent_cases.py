"""Simulated models with many coordinates. The linear Gaussian ones come with exact answers."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

GRID = np.arange(0.001, 1.5, 0.002)


def _exact(spectrum, projected, noise):
    """Return the log evidence and the mean scale, for covariance scale² · spectrum + noise²."""
    scales = np.sqrt(GRID[:, None] ** 2 * spectrum + noise**2)
    log_joint = stats.norm.logpdf(projected, 0, scales).sum(axis=1) + stats.halfnorm.logpdf(GRID)
    return special.logsumexp(log_joint) + np.log(0.002), special.softmax(log_joint) @ GRID


def _effects(name, scale, size, centred):
    return pm.Normal(name, 0, scale, shape=size) if centred else scale * pm.Normal(name, shape=size)


def crossed(size, centred):
    """Each subject meets a few of twenty items."""
    rng, subjects = np.random.default_rng(0), size - 20
    subject, item = rng.integers(subjects, size=size), rng.integers(20, size=size)
    y = rng.normal(rng.normal(0, 0.5, subjects)[subject] + rng.normal(0, 0.5, 20)[item], 0.7)
    with pm.Model() as model:
        scale = pm.HalfNormal("scale")
        mean = _effects("subject", scale, subjects, centred)[subject]
        pm.Normal("y", mean + _effects("item", scale, 20, centred)[item], 0.7, observed=y)
    spectrum, axes = np.linalg.eigh(1.0 * (subject[:, None] == subject) + (item[:, None] == item))
    return model, *_exact(spectrum, y @ axes, 0.7)


def temporal(size, centred):
    """A random walk seen through noise."""
    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(0, 0.2, size).cumsum(), 0.7)
    with pm.Model() as model:
        scale = pm.HalfNormal("scale")
        if centred:
            first = pm.Normal.dist(0, scale)
            level = pm.GaussianRandomWalk("level", sigma=scale, init_dist=first, shape=size)
        else:
            level = (scale * pm.Normal("steps", shape=size)).cumsum()
        pm.Normal("y", level, 0.7, observed=y)
    spectrum, axes = np.linalg.eigh(np.minimum.outer(*[np.arange(1.0, size + 1)] * 2))
    return model, *_exact(spectrum, y @ axes, 0.7)


LINEAR_GAUSSIAN = {"crossed": crossed, "temporal": temporal}


def volatility(size):
    """Stochastic volatility with a stationary AR(1) log variance."""
    rng, path = np.random.default_rng(0), np.zeros(size)
    for t in range(1, size):
        path[t] = 0.97 * path[t - 1] + rng.normal(0, 0.15)
    returns = rng.normal(0, np.exp(path / 2 - 0.5))
    with pm.Model() as model:
        persistence, scale = pm.Beta("persistence", 20, 1.5), pm.HalfNormal("scale", 0.5)
        first = pm.Normal.dist(0, scale / pt.sqrt(1 - persistence**2))
        path = pm.AR("path", rho=persistence[None], sigma=scale, init_dist=first, shape=size)
        pm.Normal("returns", 0, pt.exp((pm.Normal("level", 0, 2) + path) / 2), observed=returns)
    return model
