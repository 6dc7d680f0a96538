"""The marginal likelihood from the inner trials, and model comparison."""

import html
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pymc_rdim.numerics import Array, normalise
from pymc_rdim.results import statistics
from pymc_rdim.results.data import refuse_different_data
from pymc_rdim.results.draws import PosteriorGroup
from pymc_rdim.results.problems import (
    disagreement,
    is_hybrid,
    is_whole,
    mean_ratio,
    mixing_problems,
    rejection_problems,
)

MIN_DRAWS = 100
MAX_MCSE = 0.1
MIN_OVERLAP = 0.02
# One trial may carry most of the variance if the error is tiny, or the weights' tail is light.
MAX_SHARE_OF_VARIANCE, TINY_MCSE, MAX_PARETO_K = 0.5, 0.02, 0.7
MOST_LOG_WEIGHT = 700  # Against underflow.


@dataclass(frozen=True)
class Evidence:
    """An estimate of log p(data).

    Attributes
    ----------
    estimate, mcse : float
        The log marginal likelihood and its Monte Carlo standard error.
    reasons : list of str
        Why the estimate cannot be relied on, if it cannot.
    """

    estimate: float
    mcse: float
    reasons: list[str]

    @property
    def reliable(self) -> bool:
        """Whether the estimate and its error can be taken at face value."""
        return not self.reasons

    def __str__(self) -> str:
        headline = f"log marginal likelihood {self.estimate:.3f} ± {self.mcse:.3f}"
        return "\n- ".join([headline + (", unreliable:" if self.reasons else ""), *self.reasons])

    def _repr_html_(self) -> str:
        headline, *reasons = html.escape(str(self)).split("\n- ")
        return f"<p><b>{headline}</b></p><ul>{''.join(f'<li>{r}</li>' for r in reasons)}</ul>"


# From a run's log c to an estimate by other means, or None if there are none.
Annealer = Callable[[float], Evidence | None]


def evidence_of(
    idata: Any, posterior: PosteriorGroup | None = None, anneal: Annealer = lambda log_c: None
) -> Evidence:
    """Estimate log p(data) from the trials behind a run of the rejection step on a whole model."""
    posterior = posterior or PosteriorGroup(idata)
    whole = [s for s in statistics.read_rejection(idata) if is_whole(s)]
    if not whole:
        raise ValueError(
            "The step sampled only some of the model's variables, so its trials say nothing of the "
            "marginal likelihood. Give it all of them, or pass the model: "
            "log_marginal_likelihood(idata, model=model)."
        )
    stats = whole[0]
    if improper := statistics.named(stats, statistics.IMPROPER_PREFIX):
        raise ValueError(
            f"The prior of {improper} is improper, so the model has no marginal likelihood. "
            "Give it a proper prior."
        )
    sums, trials = stats["rdim_log_ratio_sum"].ravel(), stats["rdim_n_trials"].ravel()
    sums, trials = sums[trials > 0], trials[trials > 0]
    problems = rejection_problems(stats, posterior) | disagreement(stats)
    reasons = [text for kind, text in problems.items() if kind not in ("sticky", "nan")]
    if is_hybrid(stats):
        estimate, mcse, doubts = _from_trials_and_draws(stats)
        mixing = [*mixing_problems(posterior).values()]
        if doubts and not (mixing or reasons) and (found := anneal(stats["rdim_log_c"].flat[0])):
            estimate, mcse, doubts = found.estimate, found.mcse, found.reasons
        doubts = [*doubts, *mixing]
    else:
        estimate, mcse = mean_ratio(sums, trials)
        doubts = _noise_reasons(sums, trials, estimate, mcse)
    reasons += doubts
    log_prior_mass, prior_mcse = (
        stats["rdim_log_prior_mass"].flat[0],
        stats["rdim_constants_mcse"].max(),
    )
    if np.isnan(log_prior_mass):
        log_prior_mass = prior_mcse = 0.0
        reasons += _constant_reasons(stats)
    # Mass that the fit found unreached is mass that the trials may have missed.
    mcse = float(
        np.sqrt(mcse**2 + prior_mcse**2 + np.nan_to_num(stats["rdim_unreached_mass"].max()) ** 2)
    )
    return Evidence(float(estimate - log_prior_mass), mcse, reasons)


def _constant_reasons(stats: statistics.Statistics) -> list[str]:
    reasons = []
    if varying := statistics.named(stats, statistics.VARYING_PREFIX):
        reasons.append(
            f"The density of {varying} lacks a normalising constant that depends on other "
            "variables, so it cannot be divided out. Put the constant in the logp, or fix the "
            "parameter: for ICAR, use sigma=1 and multiply the variable by the scale."
        )
    # Runs saved by version 0.1 name no variable.
    if (unknown := statistics.named(stats, statistics.UNKNOWN_PREFIX)) or not varying:
        reasons.append(
            f"The density of {unknown or 'the prior'} is not known to be normalised, and its "
            "constant could not be found; the estimate leaves it out. Use PyMC's distributions "
            "with their default transforms, parameters that are always valid, whole bounds on "
            "counts, a proper init_dist and no total_size. PyMC derives a wrong density for a "
            "function of rounded or censored values, and for abs of a multivariate. To vouch for "
            "a likelihood yourself, write it as a Potential."
        )
    return reasons


def _from_trials_and_draws(stats: statistics.Statistics) -> tuple[float, float, list[str]]:
    """Estimate from trials and draws together, as Chib and Jeliazkov (2005) do.

    The evidence is c times the inner loop's acceptance rate, over the draws' mean of min(1, 1/w).
    Both are bounded, so no rare trial carries it; the draws must come where the trials do.
    """
    from arviz_stats.base import array_stats

    has_trial = stats["rdim_n_trials"] > 0
    trials = stats["rdim_n_trials"][has_trial]
    overlap = np.exp(-stats["rdim_log_weight"][has_trial].clip(0, MOST_LOG_WEIGHT))
    estimate = stats["rdim_log_c"].mean() - np.log(trials.mean() * overlap.mean())
    if trials.size < MIN_DRAWS:
        return estimate, np.nan, ["Too few draws had a trial to judge the error. Take more draws."]
    error = array_stats.mcse(overlap[None], method="mean") if np.ptp(overlap) else 0.0
    mcse = np.hypot(error / overlap.mean(), trials.std() / trials.mean() / np.sqrt(trials.size))
    if overlap.mean() > MIN_OVERLAP and mcse < MAX_MCSE:
        return float(estimate), float(mcse), []
    reason = (
        "Local moves made the draws, and the trials between them give no evidence. "
        "log_marginal_likelihood(idata) anneals paths for it, which takes longer. In a new "
        "process, or if the model runs your own code, pass model=model too."
    )
    # With so little overlap the figure can be out by hundreds of nats.
    return np.nan, np.nan, [reason]


def _noise_reasons(sums: Array, trials: Array, estimate: float, mcse: float) -> list[str]:
    if len(sums) < MIN_DRAWS:
        return [f"{len(sums)} draws are too few to judge the error. Take at least {MIN_DRAWS}."]
    squares = (np.exp(sums - estimate) - trials) ** 2
    is_lumpy = squares.max() > MAX_SHARE_OF_VARIANCE * squares.sum() and mcse > TINY_MCSE
    if mcse > MAX_MCSE or (is_lumpy and statistics.pareto_k(sums) > MAX_PARETO_K):
        return ["A few trials carry the estimate, so its error is uncertain. Take more draws."]
    return []


def ranking(
    runs: Mapping[str, Any], results: Mapping[str, Evidence], prior_odds: Any
) -> pd.DataFrame:
    """Return the table of `pymc_rdim.compare` for runs and their evidences."""
    refuse_different_data(runs)
    for name, result in results.items():
        if not result.reliable:
            warnings.warn(f"Model {name!r} is not ranked: {result}", stacklevel=3)
    table = pd.DataFrame(
        [(result.estimate, result.mcse, result.reliable) for result in results.values()],
        index=list(runs),
        columns=["log_evidence", "log_evidence_mcse", "reliable"],
    )
    table["score"] = table.log_evidence + np.log(_odds(list(runs), prior_odds))
    table = table.sort_values(["reliable", "score"], ascending=False)
    variance = table.log_evidence_mcse.to_numpy() ** 2
    factor_error = pd.Series(np.sqrt(np.r_[0, variance[1:] + variance[0]]), table.index)
    table["log_bayes_factor"] = (table.log_evidence - table.log_evidence.iloc[0]).where(
        table.reliable
    )
    table["log_bayes_factor_mcse"] = factor_error.where(table.reliable)
    probability = normalise(table.pop("score").to_numpy())
    if not table.reliable.all():
        probability = np.full(len(table), np.nan)
    jacobian = np.diag(probability) - np.outer(probability, probability)
    table["probability"], table["probability_mcse"] = probability, np.sqrt(jacobian**2 @ variance)
    table["reliable"] = table.pop("reliable")
    return table


def _odds(names: list[str], prior_odds: Any) -> Array:
    if prior_odds is None:
        return np.ones(len(names))
    given = dict(prior_odds) if hasattr(prior_odds, "keys") else dict(zip(names, prior_odds))  # noqa: B905
    odds = np.array([given.get(name, np.nan) for name in names], dtype=float)
    if len(prior_odds) != len(names) or not np.all(np.isfinite(odds) & (odds > 0)):
        raise ValueError(f"prior_odds must give one positive number for each of {names}.")
    return odds
