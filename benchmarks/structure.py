"""Discrete unknowns beside PyMC's automatic steps, and hierarchies beside nutpie."""

from functools import partial

import numpy as np
from arviz_stats.base import array_stats

from benchmarks import harness, posteriors
from benchmarks.example import hierarchy
from benchmarks.harness import SAMPLERS
from benchmarks.structured_cases import DISCRETE, radon


def worst_error(pairs):
    """Return the largest error of a mean, in Monte Carlo standard errors."""
    arrays = [(np.asarray(draws, dtype=float), known) for draws, known in pairs]
    errors = (abs(x.mean() - known) / array_stats.mcse(x, method="mean") for x, known in arrays)
    return f"{max(errors):.1f}"


def compare(name, build, peers, pairs_of):
    idata, ess, ours = harness.speed(build, SAMPLERS["cores=1"])
    peer = max((harness.speed(build, run)[2] for run in peers), default=np.nan)
    harness.row(
        name,
        worst_error(pairs_of(idata.posterior)),
        *(f"{v:,.0f}" for v in (ess, ours, peer)),
        f"{ess / ours:.1f}",
        f"{ours / peer:.1f}",
    )


if __name__ == "__main__":
    args = harness.arguments(__doc__, skip_peer=False)
    harness.header("Model", "Worst error, MCSE", "ESS", "ESS/s", "Peer's ESS/s", "Seconds", "Ratio")
    automatic = [] if args.skip_peer else [harness.through_pymc(cores=2)]
    nutpie = [] if args.skip_peer else [SAMPLERS["nutpie"], SAMPLERS["low-rank"]]
    for name in harness.chosen(DISCRETE, args):
        known = DISCRETE[name]()[1].values()
        compare(
            name,
            lambda n=name: DISCRETE[n]()[0],
            automatic,
            lambda d, k=known: [(f(d), mean) for f, mean in k],
        )
    if harness.chosen(["radon"], args):
        data = posteriors.read_data(args.posteriors, "radon_mn")
        long = harness.timed(partial(radon, data, False), SAMPLERS["nutpie"], draws=40_000)[
            0
        ].posterior

        def against_long_run(d):
            scalars = [
                (d[name], float(long[name].mean())) for name in ("mean", "spread", "slope", "sigma")
            ]
            return scalars + [
                (d["level"][..., j], float(long["level"][..., j].mean())) for j in range(85)
            ]

        for form in ("centred", "non-centred"):
            compare(
                f"radon, {form}", partial(radon, data, form == "centred"), nutpie, against_long_run
            )
    for groups in (100, 300, 1000) if harness.chosen(["poisson"], args) else ():
        counts = hierarchy.simulate(groups)
        means = hierarchy.exact(counts)[1:]

        def against_quadrature(d, means=means):
            return zip((d["mean"], d["spread"], d["effect"][..., 0]), means, strict=True)

        compare(
            f"Poisson, {groups:,} groups",
            partial(hierarchy.build, counts),
            nutpie[:1],
            against_quadrature,
        )
