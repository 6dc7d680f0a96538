"""Four involutive moves, each checked against a known answer.

Each function builds a model, and returns it with the arguments of its move.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from known import check_mean
from pytensor.graph.replace import graph_replace
from scipy import stats

from pymc_rdim import InvolutiveMH, InvolutiveRandomWalk


def scaling():
    """Multiply a positive variable by a random factor. The Jacobian is derived."""
    with pm.Model() as model:
        pm.Gamma("x", alpha=3, beta=2, default_transform=None)

    def involution(state, z):
        return {"x": state["x"] * z}, 1 / z

    return model, {"involution": involution, "auxiliary": pm.LogNormal.dist(0, 0.8)}


def mode_jump():
    """Map each of two modes onto the other, widths included, with a little noise."""
    with pm.Model() as model:
        pm.NormalMixture("x", w=[0.3, 0.7], mu=[-10, 10], sigma=[0.5, 2], initval=10.0)

    def involution(state, z):
        x = state["x"]
        # From between the modes this does not reverse; such a move is rejected and counted.
        return {"x": pt.switch(x < 0, 10 + 4 * (x + 10 + z), -10 + (x - 10) / 4 + z)}, -z

    return model, {"involution": involution, "auxiliary": pm.Normal.dist(0, 0.5)}


COVARIANCE = np.array([[1.0, 0.6], [0.6, 2.0]])


def langevin():
    """Propose along the gradient. The auxiliary is the proposal, and T swaps it with the state."""
    with pm.Model() as model:
        pm.MvNormal("x", np.zeros(2), COVARIANCE)

    def auxiliary(state):
        gradient = graph_replace(model.dlogp(), {model.value_vars[0]: state["x"]})
        return pm.Normal.dist(state["x"] + 0.6 * gradient, np.sqrt(1.2))

    return model, {"involution": lambda state, z: ({"x": z}, state["x"]), "auxiliary": auxiliary}


GROUP, Y = np.repeat([0, 1], 4), np.array([-0.4, 0.3, -1.1, 0.2, 1.0, 0.4, 1.6, 0.9])


def reversible_jump():
    """Split one mean into two, or merge two into one. While merged, the second mean is idle."""
    with pm.Model() as model:
        two = pm.Bernoulli("two", 0.5)
        mean = pm.Normal("mean", 0, 2, shape=2)
        pm.Normal("y", mean[two * GROUP], 1, observed=Y)

    def involution(state, z):
        (a, b), gap, idle = state["mean"], z["gap"], z["idle"]
        merging = pt.eq(state["two"], 1)
        means = pt.switch(merging, pt.stack([(a + b) / 2, idle]), pt.stack([a - gap, a + gap]))
        new_z = {"gap": pt.switch(merging, (b - a) / 2, idle), "idle": pt.switch(merging, gap, b)}
        return {"two": 1 - state["two"], "mean": means}, new_z

    return model, {
        "involution": involution,
        "auxiliary": {"gap": pm.Normal.dist(), "idle": pm.Normal.dist(0, 2)},
    }


def probability_of_two_means():
    covariances = (np.eye(8) + 4 * shared for shared in (1, GROUP[:, None] == GROUP))
    one, two = (stats.multivariate_normal(cov=covariance).pdf(Y) for covariance in covariances)
    return two / (one + two)


def run(model, move, walked=()):
    with model:
        steps = [InvolutiveMH(**move), *(InvolutiveRandomWalk([model[name]]) for name in walked)]
        return pm.sample(
            3000, step=steps, chains=2, cores=1, random_seed=1, progressbar=False
        ).posterior


if __name__ == "__main__":
    check_mean("scaling: E[x]", run(*scaling())["x"], 1.5)
    check_mean("mode jump: P(x > 0)", run(*mode_jump())["x"] > 0, 0.7)
    check_mean("Langevin: E[x₀x₁]", run(*langevin())["x"].to_numpy().prod(axis=-1), 0.6)
    check_mean(
        "reversible jump: P(two)",
        run(*reversible_jump(), ["mean"])["two"],
        probability_of_two_means(),
    )
