"""Solver calls for each subject and effective draw, in a population pharmacokinetic model.

The curve has a closed form. That is what is wrapped and counted, and written in PyTensor it gives
nutpie's draws and our own evidence to check against.
"""

import time

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from arviz_stats.base import array_stats

import pymc_rdim
from benchmarks import harness
from benchmarks.judging import smallest_ess

HOURS = np.array([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])
NAMES = ["mean", "spread", "z", "sd"]


def concentration(logs, exp=np.exp):
    absorption, clearance, volume = exp(logs[..., 0:1]), exp(logs[..., 1:2]), exp(logs[..., 2:3])
    rate = clearance / volume
    decay = exp(-rate * HOURS) - exp(-absorption * HOURS)
    return 4.5 * absorption / volume / (absorption - rate) * decay


class Solver:
    calls = 0

    def __call__(self, logs):
        self.calls += 1
        return concentration(logs)


def pharmacokinetics(subjects, solver=None, is_looped=False):
    rng = np.random.default_rng(4)
    truth = [0.4, -3.2, -0.8] + rng.normal(size=(subjects, 3)) * [0.6, 0.25, 0.15]
    with pm.Model() as model:
        mean, spread = pm.Normal("mean", [0, -3, -0.7], 1), pm.HalfNormal("spread", 0.5, shape=3)
        own = mean + spread * pm.Normal("z", shape=(subjects, 3))
        if solver is None:
            curves = concentration(own, pt.exp)
        elif is_looped:
            curves = pt.stack([pymc_rdim.black_box(solver, own[j]) for j in range(subjects)])
        else:
            curves = pymc_rdim.black_box(solver, own, signature="(k)->(t)")
        pm.Normal("y", curves, pm.HalfNormal("sd"), observed=rng.normal(concentration(truth), 0.7))
    return model


def moments(idata):
    """Return every coordinate's mean and standard deviation, and their Monte Carlo errors."""
    draws = [idata.posterior[name].to_numpy() for name in NAMES]
    draws = np.moveaxis(np.concatenate([v.reshape(*v.shape[:2], -1) for v in draws], 2), 2, 0)
    errors = [array_stats.mcse(draws, method=method) for method in ("mean", "sd")]
    return np.array([draws.mean(axis=(1, 2)), draws.std(axis=(1, 2))]), np.array(errors)


def peer(subjects, step, evaluations):
    """Return calls for each subject and effective draw, with the tuning; few draws give a bound."""
    with pharmacokinetics(subjects, solver := Solver()):
        # A sweep of the slice sampler takes about five evaluations for each coordinate.
        draws = evaluations // 4 // (15 * subjects if step is pm.Slice else 2)
        options = {"chains": 2, "cores": 1, "random_seed": 0, "progressbar": False}
        idata = pm.sample(draws, tune=draws, step=step(), **options)
    return solver.calls / subjects / smallest_ess(idata, NAMES)


if __name__ == "__main__":
    args = harness.arguments(__doc__, seeds=3, looped=False, skip_peer=False, peer_calls=400_000)
    harness.header(
        "Subjects",
        "Sampler",
        "Calls for each subject and effective draw",
        "Seconds",
        "Largest error beside nutpie, in MCSEs",
        "Log evidence",
    )
    for subjects in map(int, harness.chosen(["12", "100"], args)):
        with pharmacokinetics(subjects):
            quiet = {"random_seed": 0, "progressbar": False}
            known, known_error = moments(pm.sample(2000, nuts_sampler="nutpie", cores=1, **quiet))
            evidence = pymc_rdim.log_marginal_likelihood(pymc_rdim.sample(**quiet))
        logs = f"{evidence.estimate:.2f} ± {evidence.mcse:.2f}"
        harness.row(str(subjects), "ours, on the closed form", "", "", "", logs)
        for seed in range(args.seeds):
            with pharmacokinetics(subjects, solver := Solver(), args.looped):
                began = time.perf_counter()
                idata = pymc_rdim.sample(target_ess=3000, random_seed=seed, progressbar=False)
            (found, error), evidence = moments(idata), pymc_rdim.log_marginal_likelihood(idata)
            harness.row(
                str(subjects),
                f"ours, seed {seed}",
                f"{solver.calls / subjects / smallest_ess(idata, NAMES):.1f}",
                f"{time.perf_counter() - began:.0f}",
                f"{np.max(np.abs(found - known) / np.hypot(error, known_error)):.1f}",
                f"{evidence.estimate:.2f} ± {evidence.mcse:.2f}",
            )
        for step in () if args.skip_peer else (pm.DEMetropolisZ, pm.Slice):
            calls = peer(subjects, step, args.peer_calls)
            harness.row(str(subjects), step.__name__, f"{calls:,.0f}", "", "", "")
