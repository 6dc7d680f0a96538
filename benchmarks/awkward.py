"""Small models that are awkward for their size, beside PyMC's default sampler."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from arviz_stats.base import array_stats

import pymc_rdim
from benchmarks import harness

ORDERED = pm.distributions.transforms.ordered


def few_correlated_steps():
    """18 coordinates, 12 of them Gaussian given the rest."""
    y = np.random.default_rng(0).normal(0, [1, 1, 0.2], (4, 3))
    with pm.Model() as model:
        root, _, _ = pm.LKJCholeskyCov("root", n=3, eta=2, sd_dist=pm.HalfCauchy.dist(2.5))
        pm.Normal("y", pm.MvNormal("steps", np.zeros(3), chol=root, shape=(4, 3)), 0.3, observed=y)
    return model


def rare_category():
    """Shares of a category so rare that their logs run to hundreds of nats."""
    rng = np.random.default_rng(0)
    counts = rng.multinomial(50, rng.dirichlet([4, 2, 0.06], 8))
    with pm.Model() as model:
        weights = pm.Dirichlet("share", np.ones(3)) * pm.LogNormal("concentration", 1, 1)
        pm.Multinomial("counts", 50, pm.Dirichlet("p", weights, shape=(8, 3)), observed=counts)
    return model


def ordered_prior():
    """A prior whose constant depends on its scale."""
    y = np.linspace(0, 9, 8) + np.random.default_rng(0).normal(0, 0.3, 8)
    with pm.Model() as model:
        cuts = pm.Normal(
            "cuts", np.linspace(0, 9, 8), pm.Exponential("sigma", 1), transform=ORDERED
        )
        pm.Normal("y", cuts, 0.1, observed=y)
    return model


def censored_unknowns():
    """Two parameters and 60 one-sided unknowns."""
    x = np.random.default_rng(0).normal(13, 5, 220)
    with pm.Model() as model:
        mu, sigma = pm.Normal("mu", 10, 10), pm.HalfNormal("sigma", 6)
        beyond = pm.distributions.transforms.Interval(16.0, None)
        pm.Normal("above", mu, sigma, shape=60, transform=beyond, initval=np.full(60, 17.0))
        pm.Normal("seen", mu, sigma, observed=x[x < 16])
    return model


def small_network():
    """A neural network whose units are exchangeable."""
    x = np.random.default_rng(0).normal(size=(100, 2))
    with pm.Model() as model:
        hidden = pt.tanh(pt.tanh(x @ pm.Normal("w1", shape=(2, 4))) @ pm.Normal("w2", shape=(4, 4)))
        label = x[:, 1] > np.sin(2 * x[:, 0])
        pm.Bernoulli("label", logit_p=hidden @ pm.Normal("w3", shape=4), observed=label)
    return model


def trial_switches(trials=30):
    """A staircase likelihood. Known by importance sampling, with the switch times summed out."""
    rng = np.random.default_rng(14)
    bins = np.arange(60)
    y = rng.poisson(np.where(bins < rng.uniform(15, 45, (trials, 1)), 1.0, 2.5))
    with pm.Model() as model:
        rate, when = pm.Exponential("rate", 0.5, shape=2), pm.Uniform("when", 10, 50, shape=trials)
        pm.Poisson("y", pt.switch(bins < when[:, None], rate[0], rate[1]), observed=y)
    return model


def block_model(nodes=16):
    """Labels that all depend on each other. Known by enumeration."""
    i, j = np.triu_indices(nodes, 1)
    side = np.arange(nodes) % 2
    y = np.random.default_rng(13).random(len(i)) < np.where(side[i] == side[j], 0.7, 0.2)
    with pm.Model() as model:
        group = pm.Categorical("group", pm.Dirichlet("shares", np.ones(2)), shape=nodes)
        pm.Bernoulli("y", pm.Beta("link", 1, 1, shape=3)[group[i] + group[j]], observed=y)
    return model


def repeated_counts():
    """An N-mixture. Known by quadrature, with the counts summed out."""
    rng = np.random.default_rng(28)
    y = rng.binomial(rng.poisson(4, (40, 1)), 0.4, (40, 3))
    with pm.Model() as model:
        present = pm.Poisson("present", pm.Gamma("density", 2, 0.3), shape=40, initval=y.max(1) + 1)
        pm.Binomial("y", present[:, None], pm.Beta("p", 1, 1), observed=y)
    return model


def solver_that_fails(subjects=26, above=-1.1):
    """A population whose solver gives NaN within the posterior."""
    rng, hours = np.random.default_rng(0), np.array([0.5, 1, 2, 4, 8, 12.0])
    y = 5 * np.exp(-np.exp(-1.5 + 0.4 * rng.normal(size=(subjects, 1))) * hours)
    y += 0.3 * rng.normal(size=y.shape)

    def solve(v):
        return np.full(6, np.nan) if v > above else 5 * np.exp(-np.exp(v) * hours)

    with pm.Model() as model:
        x = pm.Normal("x", pm.Normal("mu", -1.5, 1), pm.LogNormal("s", -1, 0.5), shape=subjects)
        pm.Normal("y", pymc_rdim.black_box(solve, x, signature="()->(t)"), 0.3, observed=y)
    return model


MODELS = {
    build.__name__: build
    for build in (
        few_correlated_steps,
        rare_category,
        ordered_prior,
        censored_unknowns,
        small_network,
        trial_switches,
        block_model,
        repeated_counts,
        solver_that_fails,
    )
}
# A variable, an entry of it, the mean of that, and the log evidence.
KNOWN = {
    "trial_switches": ("rate", 1, 2.455, -2897.338),
    "block_model": ("link", 1, 0.250, -81.145),
    "repeated_counts": ("density", 0, 4.545, -200.655),
}


def error_of_mean(name, idata):
    variable, index, known, _ = KNOWN[name]
    draws = np.atleast_3d(idata.posterior[variable].to_numpy())[..., index]
    return abs(draws.mean() - known) / array_stats.mcse(draws, method="mean")


def ours(name, seed):
    try:
        idata, ess, seconds = harness.timed(MODELS[name], harness.SAMPLERS["cores=2"], seed)
    except pymc_rdim.ModelError:
        return ["refused"], None
    evidence = pymc_rdim.log_marginal_likelihood(idata)
    cells = "no" if pymc_rdim.diagnose(idata).ok else "yes", f"{ess:,.0f}", f"{seconds:.0f}"
    cells += (harness.describe(evidence),)
    if name in KNOWN:
        cells += (f"{KNOWN[name][-1]:,.2f}", f"{error_of_mean(name, idata):.1f}")
    return cells, ess / seconds


def default(name, seed):
    run = harness.through_pymc(cores=2)
    harness.timed(MODELS[name], run, seed, draws=5)
    idata, ess, seconds = harness.timed(MODELS[name], run, seed)
    diverging = idata.sample_stats.get("diverging")
    return ess, ess / seconds, 0 if diverging is None else int(diverging.sum())


if __name__ == "__main__":
    args = harness.arguments(__doc__, seed=1, cap=150, peer_cap=60)
    harness.header(
        *("Model", "Flagged", "ESS", "Seconds", "Log evidence", "Known", "Error of a mean"),
        *("Default's ESS", "Divergences", "Ratio"),
    )
    for name in harness.chosen(MODELS, args):
        cells, speed = harness.capped(args.cap, ours, name, args.seed) or (["cut off"], None)
        theirs = ["cut off", "", ""]
        if peer := harness.capped(args.peer_cap, default, name, args.seed):
            theirs = [f"{peer[0]:,.0f}", peer[2], f"{speed / peer[1]:.1f}" if speed else ""]
        harness.row(name, *cells, *[""] * (6 - len(cells)), *theirs)
