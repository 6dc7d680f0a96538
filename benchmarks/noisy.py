"""A bootstrap filter for a local-level model, beside a tuned pseudo-marginal random walk."""

import numba
import numpy as np
import pymc as pm
from arviz_stats.base import array_stats
from scipy import special, stats

import pymc_rdim
from benchmarks import harness

STEPS, PARTICLES = 50, 32
_rng = np.random.default_rng(0)
Y = np.cumsum(0.5 * _rng.normal(size=STEPS)) + _rng.normal(size=STEPS)
PRIOR = stats.norm([-0.5, 0.0], 0.7)  # Of the logs of the level's scale and the data's.


@numba.njit
def bootstrap_filter(scales, rng):
    level, total = np.zeros(PARTICLES), 0.0
    for y in Y:
        level = level + scales[0] * rng.standard_normal(PARTICLES)
        log_weights = -0.5 * ((y - level) / scales[1]) ** 2
        weights = np.cumsum(np.exp(log_weights - log_weights.max()))
        total += log_weights.max() + np.log(weights[-1] / PARTICLES)
        spokes = (np.arange(PARTICLES) + rng.random()) / PARTICLES * weights[-1]
        level = level[np.searchsorted(weights, spokes)]
    return total - STEPS * np.log(scales[1] * np.sqrt(2 * np.pi))


def kalman():
    """Return the log scales' posterior mean and covariance, and the log evidence."""
    axis = np.linspace(-4, 2, 400)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    (drift, noise), mean, variance = np.exp(2 * grid.T), 0.0, 0.0
    logp = PRIOR.logpdf(grid).sum(axis=1)
    for y in Y:
        variance = variance + drift
        logp += stats.norm.logpdf(y, mean, np.sqrt(variance + noise))
        gain = variance / (variance + noise)
        mean, variance = mean + gain * (y - mean), (1 - gain) * variance
    weights, area = special.softmax(logp), (axis[1] - axis[0]) ** 2
    return weights @ grid, np.cov(grid.T, aweights=weights), special.logsumexp(logp) + np.log(area)


def random_walk(start, root, draws, rng):
    """Return calls per effective draw, with no charge for tuning."""

    def log_density(x):
        prior = -0.5 * np.sum(((x - PRIOR.args[0]) / PRIOR.args[1]) ** 2)
        return prior + bootstrap_filter(np.exp(x), rng)

    x, logp, chain = start, log_density(start), []
    for step in rng.normal(size=(draws, 2)) @ root.T:
        if (new := log_density(x + step)) - logp > -rng.exponential():
            x, logp = x + step, new
        chain.append(x)
    return draws / array_stats.ess(np.array(chain).T[:, None]).min()


if __name__ == "__main__":
    args = harness.arguments(__doc__, seeds=3, skip_peer=False)
    mean, covariance, log_evidence = kalman()
    with pm.Model() as model:
        scales = pm.LogNormal("scales", *PRIOR.args)
        pm.Potential("y", pymc_rdim.black_box(bootstrap_filter, scales, noisy=True))
    harness.header(
        "Sampler", "Noise", "Calls per effective draw", "Without the fit", "Errors, in MCSEs"
    )
    for seed in range(args.seeds):
        idata = pymc_rdim.sample(
            target_ess=10_000, random_seed=seed, progressbar=False, model=model
        )
        logs = np.moveaxis(np.log(idata.posterior["scales"].to_numpy()), -1, 0)
        ess, evidence = array_stats.ess(logs).min(), pymc_rdim.log_marginal_likelihood(idata)
        errors = (logs.mean(axis=(1, 2)) - mean) / array_stats.mcse(logs, method="mean")
        harness.row(
            f"ours, seed {seed}",
            f"{float(idata.sample_stats['rdim_noise'].mean()):.2f}",
            f"{idata.sample_stats.attrs['evaluations'] / ess:.1f}",
            f"{float(idata.sample_stats['rdim_n_trials'].sum()) / ess:.1f}",
            f"means {errors.round(1)}, evidence "
            f"{(evidence.estimate - log_evidence) / evidence.mcse:.1f}",
        )
    for stride in () if args.skip_peer else (1.3, 1.8, 2.3):
        root = stride * np.linalg.cholesky(covariance)
        calls = random_walk(mean, root, 40_000, np.random.default_rng(0))
        harness.row(f"random walk, {stride} posterior sds", "", f"{calls:.1f}", f"{calls:.1f}", "")
