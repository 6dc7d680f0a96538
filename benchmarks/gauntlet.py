"""Hard posteriors over many seeds: how often a sampler is right, and whether it says when not."""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pymc as pm

import pymc_rdim
from benchmarks import harness
from benchmarks.hard_cases import CASES
from benchmarks.judging import faults, smallest_ess


def ours(case, seed):
    step = pymc_rdim.RejectionIndependenceMH(rng=seed, progressbar=False)
    idata = harness.through_pymc(lambda: step)(seed)
    return idata, not pymc_rdim.diagnose(idata).ok


def by_usual_checks(case, idata):
    """Flag a peer's run as its users would: divergences, R-hat or a low ESS."""
    import arviz_stats

    rhat = max(float(v.max()) for v in arviz_stats.rhat(idata, var_names=list(case.exact)).values())
    diverged = "diverging" in idata.sample_stats and bool(idata.sample_stats["diverging"].any())
    return idata, diverged or rhat > 1.01 or smallest_ess(idata, case.exact) < 400


def nutpie(case, seed):
    return by_usual_checks(case, harness.through_pymc(nuts_sampler="nutpie")(seed))


def smc(case, seed):
    return by_usual_checks(
        case, pm.sample_smc(1000, chains=4, cores=1, random_seed=seed, progressbar=False)
    )


def smc_evidence(idata):
    """Average each chain's last estimate, as PyMC's documentation does."""
    chains = idata.sample_stats["log_marginal_likelihood"].to_numpy()
    stages = [np.hstack(np.ravel(chain)).astype(float) for chain in np.reshape(chains, (4, -1))]
    return np.mean([chain[np.isfinite(chain)][-1] for chain in stages])


def attempt(job):
    """Return whether a run is wrong and flagged, its seconds, and its evidence's error and MCSE."""
    sampler, name, seed = job
    harness.quiet()
    case = CASES[name](np.random.default_rng(seed))
    began = time.perf_counter()
    try:
        with case.model:
            idata, flagged = sampler(case, seed)
    except Exception as error:
        print(
            f"<!-- {sampler.__name__}, {name}, seed {seed}: {type(error).__name__} -->", flush=True
        )
        return True, True, np.nan, np.nan, np.nan
    seconds, found = time.perf_counter() - began, faults(case, idata)
    error = mcse = np.nan
    if sampler is ours:
        evidence = pymc_rdim.log_marginal_likelihood(idata)
        error = evidence.estimate - case.log_evidence
        mcse = np.hypot(evidence.mcse, case.evidence_error) if evidence.reliable else np.nan
        if found or flagged:
            print(f"<!-- {name}, seed {seed}: {found[:3]}, flagged {flagged} -->", flush=True)
    elif sampler is smc:
        error = smc_evidence(idata) - case.log_evidence
    return bool(found), flagged, seconds, error, mcse


def tally(runs):
    wrong, flagged = runs[:, :2].T.astype(bool)
    return f"{(~wrong).sum()} / {(wrong & flagged).sum()} / {(wrong & ~flagged).sum()}"


def report(name, runs):
    mine, *peers = runs
    errors = (f"{np.sqrt(np.nanmean(r[:, 3] ** 2)):.3f}" for r in (mine, *peers[1:]))
    seconds = (f"{np.nanmedian(r[:, 2]):.1f}" for r in (mine, *peers[1:]))
    alarms = int(((1 - mine[:, 0]) * mine[:, 1]).sum())
    harness.row(
        name, tally(mine), alarms, *map(tally, peers), " / ".join(errors), " / ".join(seconds)
    )


if __name__ == "__main__":
    args = harness.arguments(__doc__, seeds=20, peer_seeds=2, first=0, workers=2)
    counts = {ours: args.seeds} | dict.fromkeys(
        (nutpie, smc) if args.peer_seeds else (), args.peer_seeds
    )
    print("Counts are right / wrong and flagged / wrong and unflagged.")
    names = [sampler.__name__ for sampler in counts][1:]
    harness.header(
        "Case", "ours", "false alarms", *names, "Evidence RMSE: ours / smc", "Seconds: ours / smc"
    )
    everything = []
    with ProcessPoolExecutor(args.workers) as pool:
        pending = {
            name: [
                pool.map(attempt, [(s, name, args.first + i) for i in range(n)])
                for s, n in counts.items()
            ]
            for name in harness.chosen(CASES, args)
        }
        for name, results in pending.items():
            everything.append([np.array(list(runs), dtype=float) for runs in results])
            report(name, everything[-1])
    totals = [np.concatenate(runs) for runs in zip(*everything, strict=True)]
    report("all", totals)
    errors, mcse = np.abs(totals[0][:, 3:]).T
    ratios = (errors / mcse)[np.isfinite(mcse)]
    print(
        f"\nEvidence: largest error {np.nanmax(errors):.3f}; {len(ratios)} reliable, of which "
        f"{(ratios < 2).mean():.1%} are within 2 MCSE, and the worst is {ratios.max():.1f} off."
    )
