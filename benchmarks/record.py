"""Evaluations, ESS and verdicts on every suite, recorded so that two versions can be compared.

    python -m benchmarks.record --posteriors FOLDER --out before.jsonl
    python -m benchmarks.record --out after.jsonl --against before.jsonl

Runs that the file already holds are not repeated. Times are CPU seconds.
"""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import json
import time
import traceback
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm

import pymc_rdim
from benchmarks import harder, harness, noisy, planets, populations, posteriors, structured_cases
from benchmarks.hard_cases import CASES
from benchmarks.harder_posteriors import POSTERIORS as HARDER
from benchmarks.judging import faults, smallest_ess
from benchmarks.simulators import SIMULATORS

MOST_STANDARD_ERRORS, MOST_REFERENCE_SDS = 4.5, 0.25


def unjudged(model):
    return model, lambda idata: None


def gauntlet_case(name, seed):
    case = CASES[name](np.random.default_rng(seed))
    return case.model, lambda idata: not faults(case, idata)


def small_posterior(folder, name, seed):
    def is_right(idata):
        return bool(posteriors.reference_errors(folder, name, idata).max() < MOST_REFERENCE_SDS)

    return posteriors.build(folder, name), is_right


def harder_posterior(folder, name, seed):
    reference = json.loads((Path(folder) / "harder.json").read_text())[name]

    def is_right(idata):
        return bool(harder.worst_error(reference, idata) < MOST_STANDARD_ERRORS)

    return posteriors.build(folder, name, HARDER), is_right


def filtered_model():
    with pm.Model() as model:
        scales = pm.math.exp(pm.Normal("log_scales", *noisy.PRIOR.args))
        pm.Potential("y", pymc_rdim.black_box(noisy.bootstrap_filter, scales, noisy=True))
    return model


def cases(folder):
    """Return, by name, functions from a seed to a model and a judge of its draws."""
    found = {f"gauntlet/{name}": partial(gauntlet_case, name) for name in CASES}
    models = {f"discrete/{n}": lambda f=f: f()[0] for n, f in structured_cases.DISCRETE.items()}
    models["calls/noisy"] = filtered_model
    models["calls/population"] = lambda: populations.pharmacokinetics(12, populations.Solver())
    if folder is not None:
        found |= {f"small/{n}": partial(small_posterior, folder, n) for n in posteriors.POSTERIORS}
        found |= {
            f"harder/{builder.__name__}": partial(harder_posterior, folder, name)
            for name, (_, builder) in HARDER.items()
        }
        models |= {f"calls/{n}": lambda f=f: f(folder).model() for n, f in SIMULATORS.items()}
        star = Path(folder, "data", "eprv3", "rvs_0001.txt")
        models["calls/planet"] = lambda: planets.Star(star).model(1)
    return found | {name: lambda seed, f=f: unjudged(f()) for name, f in models.items()}


def measure(build, seed):
    (model, is_right), began = build(seed), time.process_time()
    try:
        idata = pymc_rdim.sample(model=model, random_seed=seed, progressbar=False)
    except Exception:
        return {"error": traceback.format_exc()}
    seconds, diagnosis = time.process_time() - began, pymc_rdim.diagnose(idata)
    has_evidence = diagnosis.trusted.get("evidence", False)
    return {
        "seconds": seconds,
        "evaluations": int(idata.sample_stats.attrs["evaluations"]),
        "ess": smallest_ess(idata, [rv.name for rv in model.free_RVs]),
        "right": is_right(idata),
        "flagged": not diagnosis.ok,
        "evidence": pymc_rdim.log_marginal_likelihood(idata).estimate if has_evidence else None,
        "checksum": zlib.crc32(idata.sample_stats["lp"].to_numpy().tobytes()),
    }


def read(path):
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    return {(run["case"], run["seed"]): run for run in map(json.loads, lines)}


def verdict(run):
    if "error" in run:
        return run["error"].strip().splitlines()[-1][:40]
    marks = {
        "WRONG": run["right"] is False,
        "flagged": run["flagged"],
        "no evidence": run["evidence"] is None,
    }
    return ", ".join(mark for mark, holds in marks.items() if holds) or "ok"


def compare(before, after):
    """Print each run that both hold, then each suite's geometric mean of after over before."""
    rows = []
    for key in sorted(before.keys() & after.keys()):
        old, new = before[key], after[key]
        row = {"case": key[0], "seed": key[1], "before": verdict(old), "after": verdict(new)}
        if "error" not in old and "error" not in new:
            row |= {name: new[name] / old[name] for name in ("evaluations", "ess", "seconds")}
            row["same draws"] = old["checksum"] == new["checksum"]
        rows.append(row)
    table = pd.DataFrame(rows)
    print(table.round(2).to_string(index=False))
    logs = np.log(table[["evaluations", "ess", "seconds"]])
    print(np.exp(logs.groupby(table["case"].str.split("/").str[0]).mean()).round(2))


if __name__ == "__main__":
    args = harness.arguments(__doc__, out="record.jsonl", against="", first=1, seeds=1, cap=300)
    known, done = cases(args.posteriors), read(args.out)
    for seed in range(args.first, args.first + args.seeds):
        for name in (name for name in harness.chosen(known, args) if (name, seed) not in done):
            run = harness.capped(args.cap, measure, known[name], seed) or {"error": "cut off"}
            with open(args.out, "a") as file:
                print(json.dumps({"case": name, "seed": seed} | run), file=file)
    if args.against:
        compare(read(args.against), read(args.out))
