"""Sample generated problems with known answers, and count the verdicts.

    python -m benchmarks.generated --first 0 --seeds 60 --out generated.jsonl
    python -m benchmarks.generated --show 17

Seeds that the file already holds are not run again. Times are CPU seconds.
"""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import argparse
import json
from pathlib import Path

from benchmarks import harness
from benchmarks.generated.cases import generate
from benchmarks.generated.judging import VERDICTS
from benchmarks.generated.running import CAP_SECONDS, run


def arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=20, help="how many seeds")
    parser.add_argument("--out", type=Path, help="a file to append one JSON line a case to")
    parser.add_argument("--cap", type=float, default=CAP_SECONDS, help="CPU seconds for a case")
    parser.add_argument("--show", type=int, metavar="SEED", help="describe one case and its result")
    return parser.parse_args()


def read(path):
    lines = path.read_text().splitlines() if path and path.exists() else []
    return {record["seed"]: record for record in map(json.loads, lines)}


def show(seed, held, cap):
    case = generate(seed)
    print(case.model.str_repr(), f"\nlog evidence: {case.log_evidence:.3f}", flush=True)
    for key, value in (held.get(seed) or run(case, seed, cap)).items():
        print(f"{key}:", *(value if isinstance(value, list) else [value]), sep="\n    ")


def tally(records):
    harness.header("Verdict", "Cases", "Seeds")
    for verdict in VERDICTS:
        seeds = [record["seed"] for record in records if record["verdict"] == verdict]
        harness.row(verdict, len(seeds), "" if verdict == "right" else " ".join(map(str, seeds)))


def run_seeds(seeds, held, cap, out):
    for seed in (seed for seed in seeds if seed not in held):
        held[seed] = record = run(generate(seed), seed, cap)
        print(seed, record["verdict"], " + ".join(record["parts"]), sep="\t", flush=True)
        if out:
            with out.open("a") as file:
                print(json.dumps(record), file=file)
    tally([held[seed] for seed in seeds])


if __name__ == "__main__":
    args = arguments()
    harness.quiet()
    if args.show is None:
        run_seeds(range(args.first, args.first + args.seeds), read(args.out), args.cap, args.out)
    else:
        show(args.show, read(args.out), args.cap)
