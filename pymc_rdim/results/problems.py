"""What in a run's statistics shows that its draws cannot be trusted.

The rules hold for one chain as for several, so the step applies them as it runs.
"""

import numpy as np

from pymc_rdim.numerics import Array
from pymc_rdim.results.statistics import Statistics

MAX_UNREACHED_MASS = 0.005
MAX_AUTOCORRELATION_TIME = 4.0
MAX_NAN_SHARE = 0.5
MAX_DIVERGING_SHARE = 0.005

_REMEDY = (
    "If the model is differentiable, use NUTS (plain pm.sample()). Otherwise reparameterise it "
    "(non-centre a hierarchy, tighten vague priors), or, if envelope= or log_c= was given, leave "
    "it out."
)


def stays(accepted: Array) -> Array:
    """Return the lengths of the runs between accepted proposals, over chains in rows."""
    starts = np.array(accepted, dtype=bool)
    starts[:, 0] = True
    return np.diff(np.r_[np.flatnonzero(starts), starts.size])


def fit_problems(unreached_mass: float, search_complete: bool) -> dict[str, str]:
    """Return the problems that are known before any draw, by kind."""
    found = {}
    if unreached_mass > MAX_UNREACHED_MASS:
        found["unreached"] = (
            f"The audit found about {unreached_mass:.1%} of the posterior where the envelope "
            "proposes too little, so the draws may miss it. The posterior probably has too many "
            f"non-Gaussian dimensions, or a neck or tail, for this envelope. {_REMEDY}"
        )
    if not search_complete:
        found["modes"] = (
            "The search was still finding modes when it stopped, so some are probably missing. "
            "Remove the symmetry that repeats them (order the components of a mixture), or narrow "
            "the priors."
        )
    return found


def rejection_problems(stats: Statistics) -> dict[str, str]:
    """Return the problems of a rejection step, by kind."""
    found = fit_problems(
        np.max(stats["rdim_unreached_mass"]), bool(np.all(stats["rdim_search_complete"]))
    )
    trials, nans = stats["rdim_n_trials"].sum(), stats["rdim_n_nan"].sum()
    if trials > 100 and nans > MAX_NAN_SHARE * trials and not is_hybrid(stats):
        found["nan"] = (
            f"{nans / trials:.0%} of the trials gave NaN and counted as zero density. A solver "
            "may be failing where the posterior has mass: mend it, or exclude that region in the "
            "prior."
        )
    if (share := stats["rdim_diverging"].mean()) > MAX_DIVERGING_SHARE:
        found["diverging"] = (
            f"Local moves diverged in {share:.1%} of the draws, so they may not enter a narrow "
            "part of the posterior, such as a funnel's neck. Reparameterise the model."
        )
    # Where local moves carry the chain, its stays and its reach mean nothing.
    is_carried = is_hybrid(stats) and np.isnan(stats["rdim_unreached_mass"]).all()
    return found if is_carried else found | _stay_problems(stats)


def is_hybrid(stats: Statistics) -> bool:
    """Say whether local moves were cycled with the rejection step on a whole model."""
    return bool(
        np.all(stats["rdim_whole_model"]) and np.isfinite(stats["rdim_walk_acceptance"]).any()
    )


def _stay_problems(stats: Statistics) -> dict[str, str]:
    found = {}
    draws, lengths = stats["rdim_accepted"].shape[1], stays(stats["rdim_accepted"])
    tolerated = max(30, 0.03 * draws)
    heaviest = np.max(stats["rdim_candidate_log_weight"])
    # Under a very low c every weight is high, and only their spread matters.
    heaviest -= max(0.0, np.median(stats["rdim_candidate_log_weight"]))
    time = (lengths**2).sum() / lengths.sum()
    is_whole = np.all(stats["rdim_whole_model"]) and not is_hybrid(stats)
    if lengths.max() > tolerated or (is_whole and heaviest > np.log(2 * tolerated)):
        found["heavy"] = (
            f"The envelope is too thin somewhere: a chain stayed {lengths.max()} draws at one "
            f"point, and one trial weighed 10^{heaviest / np.log(10):.1f} times what c allows. "
            "Its tails are too light, or it misses a mode, so that region is sampled unevenly. "
            f"{_REMEDY}"
        )
    elif time > MAX_AUTOCORRELATION_TIME and 100 <= draws < 250 * time:
        found["sticky"] = (
            f"The outer test rejects so often that about {time:.0f} draws count as one, because "
            f"the envelope fits poorly or c is low. Take more draws. {_REMEDY}"
        )
    return found


def involutive_problems(stats: Statistics) -> dict[str, str]:
    """Return the problems of an involutive step, by kind."""
    accepted, found = stats["involutive_accepted"], {}
    if accepted.shape[1] >= 200 and accepted.mean(axis=1).min() < 0.01:
        found["stuck"] = (
            f"A chain accepted {accepted.mean(axis=1).min():.1%} of its involutive moves "
            f"({stats['involutive_irreversible'].mean():.0%} did not reverse, and "
            f"{stats['involutive_nan'].mean():.0%} gave NaN). Make the moves smaller, or tune for "
            "longer."
        )
    return found
