"""Thirty harder posteriors from posteriordb beside nutpie, and latent fields with known answers."""

import json
import resource
import time
from functools import partial
from pathlib import Path

import numpy as np
import nutpie
from arviz_stats.base import array_stats

import pymc_rdim
from benchmarks import harness, latent_cases
from benchmarks.harder_posteriors import POSTERIORS
from benchmarks.judging import smallest_ess
from benchmarks.posteriors import build, labelled_draws

DRAWS = 4000
LEVELS = {"q05": 0.05, "q50": 0.5, "q95": 0.95}


def worst_error(reference, idata):
    """Return the worst error, in standard errors: of the shares below quantiles, or of a mean."""
    errors = []
    for label, known in reference["parameters"].items():
        draws = labelled_draws(idata, label)
        for key, level in LEVELS.items():
            if key not in known:
                continue
            below = (draws < known[key]).astype(float)
            ess = min(array_stats.ess(below, method="mean"), DRAWS) if below.std() else DRAWS
            error = np.sqrt(level * (1 - level) * (1 / ess + 1 / known["ess"]))
            errors.append(abs(below.mean() - level) / error)
        if not LEVELS.keys() & known.keys():
            variance = array_stats.mcse(draws, method="mean") ** 2 + known["sd"] ** 2 / known["ess"]
            errors.append(abs(draws.mean() - known["mean"]) / np.sqrt(variance))
    return max(errors)


def ours(folder, name, sampler, seed):
    model = build(folder, name, POSTERIORS)
    try:
        idata, ess, seconds = harness.timed(lambda: model, harness.SAMPLERS[sampler], seed)
    except pymc_rdim.ModelError:
        return "refused"
    began = time.perf_counter()
    evidence = pymc_rdim.log_marginal_likelihood(idata)
    annealing = time.perf_counter() - began
    return {
        "size": sum(value.size for value in model.initial_point().values()),
        "ess": ess,
        "seconds": seconds,
        "error": worst_error(json.loads((Path(folder) / "harder.json").read_text())[name], idata),
        "ok": pymc_rdim.diagnose(idata).ok,
        "evidence": harness.describe(evidence)
        + (f" in {annealing:.0f} s more" if annealing > 1 else ""),
        "draw": {rv.name: idata.posterior[rv.name].to_numpy()[0, -1] for rv in model.free_RVs},
    }


def compiled(folder, name, draw):
    model = build(folder, name, POSTERIORS)
    began = time.perf_counter()
    return model, nutpie.compile_pymc_model(model, initial_points=draw, jitter_rvs=set()), began


def warm_cache(folder, name, draw):
    compiled(folder, name, draw)


def peer(folder, name, draw, adaptation):
    model, program, began = compiled(folder, name, draw)
    idata = nutpie.sample(
        program, chains=4, cores=2, seed=1, adaptation=adaptation, progress_bar=False
    )
    seconds = time.perf_counter() - began
    return smallest_ess(idata, [rv.name for rv in model.free_RVs]) / seconds


def peer_speeds(args, name, draw):
    """Return ESS per second under each adaptation, or None for a run that was cut off."""
    harness.capped(None, warm_cache, args.posteriors, name, draw)
    first = harness.capped(args.peer_cap, peer, args.posteriors, name, draw, "diag")
    # Past this time, even independent draws would not make the second the faster.
    cap = min(args.peer_cap, DRAWS / first + 2) if first else args.peer_cap
    return first, harness.capped(cap, peer, args.posteriors, name, draw, "low_rank")


def posteriordb(args):
    harness.header(
        *("Posterior", "Size", "Worst error", "Flagged", "ESS", "Seconds", "Log evidence"),
        *("ESS/s", "nutpie", "Low-rank", "Ratio"),
    )
    ratios = []
    for name in harness.chosen(POSTERIORS, args):
        label = POSTERIORS[name][1].__name__
        run = harness.capped(args.cap, ours, args.posteriors, name, args.sampler, args.seed)
        if not isinstance(run, dict):
            harness.row(label, *[""] * 4, run or f"over {args.cap}", *[""] * 5)
            continue
        speeds = peer_speeds(args, name, run["draw"]) if args.peer_cap else (None, None)
        speed = run["ess"] / run["seconds"]
        ratios += [speed / max(filter(None, speeds))] if any(speeds) else []
        harness.row(
            *(label, f"{run['size']:,}", f"{run['error']:.1f}", "no" if run["ok"] else "yes"),
            *(f"{run['ess']:,.0f}", f"{run['seconds']:.1f}", run["evidence"]),
            *(f"{s:,.0f}" if s else "cut off" * bool(args.peer_cap) for s in (speed, *speeds)),
            f"{ratios[-1]:.1f}" if any(speeds) else "",
        )
    if ratios:
        harness.row("geometric mean", *[""] * 9, f"{harness.geometric_mean(ratios):.1f}")


def linear_gaussian(args):
    harness.header("Model", "Form", "Seconds", "Evidence RMSE", "Stated error")
    for name, case in latent_cases.LINEAR_GAUSSIAN.items():
        for centred in (True, False):
            model, exact, _ = case(1000, centred)
            run = partial(harness.timed, lambda: model, harness.SAMPLERS["driver"])  # noqa: B023
            runs = [run(seed) for seed in range(args.seeds)]
            evidences = [pymc_rdim.log_marginal_likelihood(idata) for idata, *_ in runs]
            harness.row(
                *(name, "centred" if centred else "non-centred"),
                f"{np.median([seconds for *_, seconds in runs]):.1f}",
                f"{np.sqrt(np.mean([(e.estimate - exact) ** 2 for e in evidences])):.4f}",
                f"{np.mean([e.mcse for e in evidences]):.4f}",
            )


def volatility(size, sampler):
    idata, ess, seconds = harness.timed(
        partial(latent_cases.volatility, size), harness.SAMPLERS[sampler]
    )
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    evidence = harness.describe(pymc_rdim.log_marginal_likelihood(idata))
    return f"{size:,}", f"{ess:,.0f}", f"{seconds:.1f}", f"{megabytes:,.0f}", evidence


if __name__ == "__main__":
    args = harness.arguments(__doc__, sampler="cores=2", seed=1, seeds=3, cap=300, peer_cap=40)
    if harness.chosen(POSTERIORS, args):
        posteriordb(args)
    if harness.chosen(["linear"], args):
        linear_gaussian(args)
    if harness.chosen(["volatility"], args):
        harness.header("Time points", "ESS", "Seconds", "Peak MB", "Log evidence")
        for size in (1000, 10_000):
            harness.row(*harness.capped(None, volatility, size, args.sampler))
