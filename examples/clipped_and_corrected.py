"""What the outer test is for: rejection sampling under an envelope that does not dominate.

Writes clipped_and_corrected.png, or the path given as an argument.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from known import check_mean
from scipy import stats

from pymc_rdim import RejectionIndependenceMH

WEIGHTS, MEANS, SDS = [0.6, 0.4], [-1.0, 2.0], [0.9, 0.25]
ENVELOPE, C = stats.t(5, 0, 2), 1.3


def density(x):
    return stats.norm.pdf(x[:, None], MEANS, SDS) @ WEIGHTS


if __name__ == "__main__":
    with pm.Model():
        pm.NormalMixture("x", w=WEIGHTS, mu=MEANS, sigma=SDS)
        step = RejectionIndependenceMH(envelope=ENVELOPE, log_c=np.log(C))
        corrected = (
            pm.sample(10_000, step=step, chains=4, cores=1, random_seed=1).posterior["x"].to_numpy()
        )

    rng = np.random.default_rng(1)
    trials = ENVELOPE.rvs(70_000, random_state=rng)
    clipped = trials[rng.random(len(trials)) * C * ENVELOPE.pdf(trials) < density(trials)]

    print(f"{'P(x > 1), inner loop alone':<28}{(clipped > 1).mean():10.4f}")
    check_mean("P(x > 1), corrected", corrected > 1, stats.norm.sf(1, MEANS, SDS) @ WEIGHTS)

    grid = np.linspace(-4.5, 4, 500)
    figure, axes = plt.subplots(1, 2, figsize=(9, 2.8), sharey=True, layout="constrained")
    panels = {"Inner loop alone: clipped": clipped, "With the outer test: exact": corrected.ravel()}
    for ax, (title, draws) in zip(axes, panels.items(), strict=True):
        ax.hist(draws, np.linspace(-4.5, 4, 100), density=True, color="#8fb4dc", label="draws")
        ax.plot(grid, density(grid), color="#1a202c", linewidth=1.3, label="posterior π")
        ax.plot(grid, C * ENVELOPE.pdf(grid), "--", color="#d1495b", label="envelope c·h")
        ax.set(title=title, xlabel="x", yticks=[])
        ax.spines[["top", "right", "left"]].set_visible(False)
    axes[0].legend(frameon=False, loc="upper left")
    figure.savefig(sys.argv[1] if sys.argv[1:] else "clipped_and_corrected.png", dpi=110)
