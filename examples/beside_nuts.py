"""A block beside NUTS: this step takes the variable that has no gradient, and NUTS the rest."""

import pymc as pm
from known import check_mean

from pymc_rdim import RejectionIndependenceMH, black_box

if __name__ == "__main__":
    with pm.Model():
        a = pm.Normal("a")
        b = pm.Normal("b", a, 1)
        pm.Potential("wrapped", black_box(lambda a: -0.5 * (a - 2) ** 2, a))
        steps = [RejectionIndependenceMH([a]), pm.NUTS([b])]
        idata = pm.sample(step=steps, chains=2, cores=1, random_seed=1)

    # The posterior of a is N(1, 1/2), and b adds independent noise.
    check_mean("E[a]", idata.posterior["a"], 1.0)
    check_mean("E[b²]", idata.posterior["b"] ** 2, 2.5)
    print(f"{float(idata.sample_stats['rdim_n_trials'].mean()):.1f} trials an update")
