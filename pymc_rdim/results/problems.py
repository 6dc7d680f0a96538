"""What shows that a run's draws cannot be trusted, where that lies, and what would help.

The rules on statistics hold for one chain as for several, so the step applies them as it runs.
"""

from typing import Any

import numpy as np

from pymc_rdim.numerics import Array, log_sum_exp
from pymc_rdim.results import statistics
from pymc_rdim.results.draws import PosteriorGroup
from pymc_rdim.results.statistics import Statistics

MAX_UNREACHED_MASS = 0.005
MAX_AUTOCORRELATION_TIME, ENOUGH_PER_CHAIN = 4.0, 250  # Effective draws make up for stays.
MAX_NAN_SHARE = 0.5
LEAST_JUDGED = 100  # A share or a time is not judged from fewer draws or trials.
MAX_DIVERGING_SHARE = 0.005
MIN_ESS, MIN_ESS_FOR_MEANS = 400, 100
SHORT_RUN_SHARE = 0.1  # A short run needs only this share of its draws as its ESS.
ESS_MARGIN = 1.2  # Advice to take more draws aims this far past the least ESS.
# Sound chains seldom have an R-hat above 1 + this / ESS, or 1 + this / draws.
RHAT_BY_ESS, RHAT_BY_DRAWS = 12, 15
LONG_STAY, LONG_STAY_SHARE = 30, 0.03  # A stay is long past so many draws and so much of a chain.
MOST_LOG_WEIGHT = 99  # Against overflow.
MIN_MOVE_ACCEPTANCE, LEAST_MOVES = 0.01, 200
DISAGREEMENT_NATS, DISAGREEMENT_ERRORS = 0.01, 4  # Chains' evidences may differ by their sum.


def stays(accepted: Array) -> Array:
    """Return the lengths of the runs between accepted proposals, over chains in rows."""
    starts = np.array(accepted, dtype=bool)
    starts[:, 0] = True
    return np.diff(np.r_[np.flatnonzero(starts), starts.size])


def remedy(stats: Statistics) -> str:
    """Return what would help a poor fit, given what is known of the model."""
    if statistics.GIVEN in stats:
        return "Leave out envelope= and log_c=, to have them fitted."
    peer = "pm.sample_smc" if statistics.GRADIENT_FREE in stats else "NUTS (plain pm.sample())"
    if centred := statistics.named(stats, statistics.CENTRED_PREFIX):
        change = f"Non-centre {centred} (sample it at unit scale, then multiply)"
    elif vague := statistics.named(stats, statistics.VAGUE_PREFIX):
        change = f"Tighten the vague prior of {vague}"
    else:
        change = "Remove any symmetry or parameter that the data cannot identify"
    return f"{change}, or compare with {peer}."


def fit_problems(stats: Statistics, posterior: PosteriorGroup | None = None) -> dict[str, str]:
    """Return the problems that are known before any draw, by kind."""
    found = {}
    if (mass := np.max(stats["rdim_unreached_mass"])) > MAX_UNREACHED_MASS:
        found["unreached"] = (
            f"About {mass:.1%} of the posterior lies where the sampler seldom goes, so the draws "
            f"may miss it.{_thinnest(stats, posterior)} {remedy(stats)}"
        )
    if not np.all(stats["rdim_search_complete"]):
        apart = posterior and posterior.listed(posterior.modes.separating)
        found["modes"] = (
            "The search was still finding modes when it stopped, so some are probably missing. "
            + (f"Those found differ in {apart}. " if apart else "")
            + "Raise effort=, give a known mode in initvals, or narrow the priors."
        )
    if doubted := statistics.named(stats, statistics.LEAD_PREFIX):
        found["lead"] = (
            f"Scouts found a high density at values of {doubted} that the draws never take, and "
            f"its mass could not be weighed, so a mode may be missing. {_lead_remedy(stats)}"
        )
    if drifting := statistics.named(stats, statistics.DRIFT_PREFIX):
        found["drift"] = (
            f"The draws of {drifting} drift when plain local moves are applied to them, so they do "
            f"not follow the posterior. {remedy(stats)}"
        )
    return found


def _lead_remedy(stats: Statistics) -> str:
    if statistics.GIVEN in stats:
        return remedy(stats)
    if "rdim_noise" in stats:
        return "The likelihood's estimate may be too noisy there: use more particles."
    return "Raise effort=, or rule the other mode out by the prior."


def rejection_problems(
    stats: Statistics, posterior: PosteriorGroup | None = None
) -> dict[str, str]:
    """Return the problems of a rejection step, by kind. With the draws, they name parameters."""
    found = fit_problems(stats, posterior)
    trials, nans = stats["rdim_n_trials"].sum(), stats["rdim_n_nan"].sum()
    if trials > LEAST_JUDGED and nans > MAX_NAN_SHARE * trials and not is_hybrid(stats):
        found["nan"] = (
            f"The model gave NaN at {nans / trials:.0%} of the points tried, which counted as "
            "impossible. If the posterior has mass there, mend the computation; if not, exclude "
            "that region in the prior."
        )
    # What follows are other signs of the region that the first would already have reported.
    if "unreached" in found:
        return found
    longest, is_thin, _ = long_stays(stats)
    if (share := stats["rdim_diverging"].mean()) > MAX_DIVERGING_SHARE:
        place = posterior and posterior.place_of(stats["rdim_diverging"])
        found["diverging"] = (
            f"{share:.1%} of the draws diverged{f', mostly at {place}' if place else ''}, so a "
            f"narrow part of the posterior may be missing. {remedy(stats)}"
        )
    elif is_thin:
        found["heavy"] = (
            "A tail or a mode is reached too seldom, so its share of the draws is uncertain and "
            f"some of it may be missing. The longest stay at one point was {longest} draws."
            f"{_thinnest(stats, posterior)} {remedy(stats)}"
        )
    elif not is_carried(stats):
        # The longest stay has been judged by itself.
        draws, lengths = stats["rdim_accepted"].shape[1], np.sort(stays(stats["rdim_accepted"]))
        time = (lengths[:-1] ** 2).sum() / max(lengths[:-1].sum(), 1)
        if time > MAX_AUTOCORRELATION_TIME and LEAST_JUDGED <= draws < ENOUGH_PER_CHAIN * time:
            found["sticky"] = (
                f"Chains repeat themselves so often that about {time:.0f} draws count as one. "
                f"Take more draws. {remedy(stats)}"
            )
    return found


def is_whole(stats: Statistics) -> bool:
    """Say whether the step sampled every variable."""
    return bool(np.all(stats["rdim_whole_model"]))


def is_hybrid(stats: Statistics) -> bool:
    """Say whether local moves were cycled with the rejection step on a whole model."""
    return is_whole(stats) and bool(np.isfinite(stats["rdim_walk_acceptance"]).any())


def is_carried(stats: Statistics) -> bool:
    """Say whether local moves carry the chain, so that its stays and its reach mean nothing."""
    return is_hybrid(stats) and bool(np.isnan(stats["rdim_unreached_mass"]).all())


def long_stays(stats: Statistics) -> tuple[int, bool, bool]:
    """Return the longest stay, whether stays show a thin envelope, and whether any stands out.

    A sound envelope now and then gives one long stay. Two, or a far longer one, are a pattern.
    """
    lengths = stays(stats["rdim_accepted"])
    tolerated = max(LONG_STAY, LONG_STAY_SHARE * stats["rdim_accepted"].shape[1])
    excesses = [] if is_carried(stats) else [lengths / tolerated]
    if is_whole(stats) and not is_hybrid(stats):
        # A weight is the stay to be expected. Under a very low c only their spread matters.
        weights = stats["rdim_candidate_log_weight"]
        log_stays = np.fmin(weights - max(0, np.median(weights)), MOST_LOG_WEIGHT)
        excesses.append(np.exp(log_stays) / tolerated / 2)
    is_thin = any(excess.max() > 2 or (excess > 1).sum() > 1 for excess in excesses)
    return int(lengths.max()), is_thin, any(excess.max() > 1 for excess in excesses)


def _thinnest(stats: Statistics, posterior: PosteriorGroup | None) -> str:
    if posterior is None:
        return " diagnose(idata) says where."
    place = posterior.place_of(np.where(stats["rdim_accepted"], stats["rdim_log_weight"], 0))
    return f" It is worst at {place}." if place else ""


def lone_stay(stats: Statistics, posterior: PosteriorGroup) -> str:
    """Describe a stay that stands out, but is no pattern."""
    return (
        f"One point weighs as much as dozens of draws (the longest stay was {long_stays(stats)[0]}"
        f"), so extreme quantiles are rough.{_thinnest(stats, posterior)} Take more draws for them."
    )


def mixing_problems(posterior: PosteriorGroup, least_ess: int = MIN_ESS) -> dict[str, str]:
    """Report a high R-hat, walkers that stay apart, or a low ESS."""
    (ess, rhat), (chains, draws) = posterior.mixing, posterior.shape
    slow = ess[ess < min(least_ess, SHORT_RUN_SHARE * chains * draws)]
    apart = rhat[rhat > 1 + max(RHAT_BY_ESS / least_ess, RHAT_BY_DRAWS / max(draws, 1))]
    if len(apart):
        return {
            "mixing": f"The chains disagree about {posterior.listed(apart.index)}: R-hat is up to "
            f"{apart.max():.2f}, and the ESS as low as {ess.min():,.0f}. Take more draws; if "
            "that does not help, they are in different modes."
        }
    if posterior.unmixed:
        return {
            "walkers": f"The walkers that make up each chain stay apart in "
            f"{posterior.listed(posterior.unmixed)}, so the ESS and R-hat mean nothing there. Take "
            "more draws; if that does not help, they are in different modes, whose shares are "
            "unknown: reparameterise, or compare with pm.sample_smc."
        }
    if len(slow):
        factor = np.ceil(ESS_MARGIN * MIN_ESS / slow.min())
        return {
            "slow": f"The draws of {posterior.listed(slow.index)} are worth as few as "
            f"{slow.min():,.0f} independent ones. Take {factor:.0f} times as many."
        }
    return {}


def involutive_problems(stats: Statistics) -> dict[str, str]:
    """Return the problems of an involutive step, by kind."""
    accepted, found = stats["involutive_accepted"], {}
    if accepted.shape[1] >= LEAST_MOVES and accepted.mean(axis=1).min() < MIN_MOVE_ACCEPTANCE:
        found["stuck"] = (
            f"A chain accepted {accepted.mean(axis=1).min():.1%} of its involutive moves "
            f"({stats['involutive_irreversible'].mean():.0%} did not reverse, and "
            f"{stats['involutive_nan'].mean():.0%} gave NaN). Make the moves smaller, or tune for "
            "longer."
        )
    return found


def crosscheck_problems(stats: Statistics) -> dict[str, str]:
    """Report draws, of any chain, from before a step's density was found to differ from PyMC's."""
    failed = stats[statistics.CROSSCHECK_FAILED].astype(bool)
    if failed.all() or not failed.any():
        return {}
    return {
        "density": f"{(~failed).sum():,} of the draws were made under a log density that was "
        "found to differ from PyMC's. Discard those whose 'crosscheck_failed' is false, or tune "
        "for longer. This is a fault of pymc_rdim: please report it."
    }


def mean_ratio(log_sums: Any, trials: Any) -> tuple[float, float]:
    """Return the log of the mean of π/h over the trials behind some draws, and its standard error.

    Each draw's sum and count are independent of every other's, so this is a ratio estimator.
    """
    estimate = float(log_sum_exp(log_sums) - np.log(trials.sum()))
    residuals = np.exp(log_sums - estimate) - trials
    # Under a near-perfect envelope the variance comes from rare trials that weigh nothing, so allow
    # for one more than was seen.
    return estimate, float(np.sqrt((residuals**2).sum() + 1) / trials.sum())


def disagreement(stats: Statistics) -> dict[str, str]:
    """Report chains, from runs that were joined, whose envelopes saw different amounts of mass."""
    if not is_whole(stats) or np.ptp(stats["rdim_log_c"]) == 0:
        return {}
    chains = zip(stats["rdim_log_ratio_sum"], stats["rdim_n_trials"], strict=True)
    estimates, errors = np.array([mean_ratio(*chain) for chain in chains]).T
    error = np.hypot(errors[estimates.argmin()], errors[estimates.argmax()])
    if np.ptp(estimates) < DISAGREEMENT_NATS + DISAGREEMENT_ERRORS * error:
        return {}
    return {
        "disagreement": f"The chains' log evidences differ by {np.ptp(estimates):.2f}, probably "
        "because one run found a mode that another missed. Sample again with the first as "
        "initvals=."
    }
