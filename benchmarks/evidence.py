"""The marginal likelihood against known values, beside pm.sample_smc."""

import time
from functools import partial

import numpy as np
import pymc as pm
from scipy import stats

import pymc_rdim
from benchmarks import hard_cases, harness, simulators
from benchmarks.gauntlet import smc_evidence


def conjugate_regression(size, rng):
    design = rng.normal(size=(150, size))
    y = design @ rng.normal(size=size) + rng.normal(size=150)
    with pm.Model() as model:
        sigma = pm.math.sqrt(pm.InverseGamma("variance", 3, 2))
        pm.Normal("y", design @ pm.Normal("beta", 0, sigma, shape=size), sigma, observed=y)
    return model, stats.multivariate_t(
        shape=2 / 3 * (np.eye(150) + design @ design.T), df=6
    ).logpdf(y)


def beta_binomial(rng):
    successes = rng.integers(41)
    with pm.Model() as model:
        pm.Binomial("k", 40, pm.Beta("p", 2, 3), observed=successes)
    return model, stats.betabinom.logpmf(successes, 40, 2, 3)


def of_case(name, rng):
    case = hard_cases.CASES[name](rng)
    return case.model, case.log_evidence


def of_simulator(name, folder, rng):
    simulator = simulators.SIMULATORS[name](folder)
    return simulator.model(), simulator.log_evidence


def ours(seed):
    step = pymc_rdim.RejectionIndependenceMH(rng=seed, progressbar=False)
    evidence = pymc_rdim.log_marginal_likelihood(harness.through_pymc(lambda: step)(seed))
    return evidence.estimate, evidence.mcse if evidence.reliable else np.nan


def smc(seed):
    return smc_evidence(
        pm.sample_smc(1000, chains=4, cores=2, random_seed=seed, progressbar=False)
    ), np.nan


def measure(build, estimate, seeds):
    rows = []
    for seed in seeds:
        model, known = build(np.random.default_rng(seed))
        with model:
            began = time.perf_counter()
            value, mcse = estimate(seed)
        rows.append((abs(value - known), mcse, time.perf_counter() - began))
    return np.reshape(rows, (-1, 3)).T


if __name__ == "__main__":
    args = harness.arguments(__doc__, seeds=20, peer_seeds=3)
    cases = {f"regression, {n}": partial(conjugate_regression, n - 1) for n in (2, 10, 50)}
    cases |= {"beta-binomial": beta_binomial, "Dirichlet-multinomial": partial(of_case, "simplex")}
    cases |= {name: partial(of_case, name) for name in ("centred_schools", "noncentred_schools")}
    cases |= {
        name: partial(of_simulator, name, args.posteriors)
        for name in list(simulators.SIMULATORS)[:3]
    }
    harness.header("Model", "Largest error", "RMSE", "Seconds", "smc RMSE", "smc seconds")
    ratios = []
    for name in harness.chosen(cases, args):
        errors, mcse, seconds = measure(cases[name], ours, range(args.seeds))
        peer_errors, _, peer_seconds = measure(cases[name], smc, range(args.peer_seeds))
        ratios += list(errors / mcse)
        rmse, peer_rmse = (f"{np.sqrt(np.mean(e**2)):.4f}" for e in (errors, peer_errors))
        harness.row(
            name,
            f"{errors.max():.4f}",
            rmse,
            f"{np.median(seconds):.1f}",
            peer_rmse,
            f"{np.median(peer_seconds):.1f}",
        )
    reliable = np.array(ratios)[np.isfinite(ratios)]
    print(
        f"\n{len(reliable)} of {len(ratios)} are reliable, of which {(reliable < 2).mean():.1%} "
        f"are within 2 MCSE, and the worst is {reliable.max():.1f} off."
    )
