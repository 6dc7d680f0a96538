"""Whether a run can be trusted."""

import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_rdim.numerics import log_sum_exp
from pymc_rdim.results import statistics
from pymc_rdim.results.problems import involutive_problems, rejection_problems, stays
from pymc_rdim.results.statistics import Statistics

_FORMATS = {
    "inner acceptance": "{:.1%}",
    "outer acceptance": "{:.1%}",
    "share of draws in C": "{:.1%}",
    "Pareto k of the weights": "{:.2f}",
    "longest stay": "{:,.0f}",
    "regenerations": "{:,.0f}",
    "NaN trials": "{:,.0f}",
    "audit: unreached mass": "{:.2%}",
    "involutive acceptance": "{:.1%}",
    "irreversible moves": "{:,.0f}",
}


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The result of `diagnose`; it prints as a table.

    Attributes
    ----------
    problems : list of str
        Each names its likely cause and the remedy.
    summary : dict
        The figures in the table, as a list with one entry for each step.
    """

    problems: list[str]
    summary: dict[str, list[float]]

    @property
    def ok(self) -> bool:
        """Whether no problem was found."""
        return not self.problems

    def __repr__(self) -> str:
        lines = [
            f"{name:<24}"
            + "".join(f"{'n/a' if np.isnan(v) else _FORMATS[name].format(v):>10}" for v in values)
            for name, values in self.summary.items()
        ]
        notes = [
            textwrap.fill(p, 88, initial_indent="- ", subsequent_indent="  ") for p in self.problems
        ]
        return "\n".join(
            [*lines, "", *(["Problems:", *notes] if notes else ["No problems found."])]
        )


def diagnose(idata: Any) -> Diagnosis:
    """Check a run for the faults that R-hat and ESS cannot see.

    Chains that share an envelope agree with each other even when it misses part of the posterior.
    This reads the weights of the trials and the result of the fit's audit instead.

    Parameters
    ----------
    idata : DataTree or InferenceData
        A run of any of this package's steps.

    Returns
    -------
    Diagnosis
        With ``.ok`` and ``.problems``.
    """
    moves = statistics.read(idata, "involutive_")
    has_rejection = not moves or statistics.read(idata, "rdim_")
    problems, rows = [], []
    for stats in statistics.read_rejection(idata) if has_rejection else []:
        problems += [*rejection_problems(stats).values(), *disagreement(stats)]
        rows.append(_rejection_summary(stats))
    for stats in moves:
        problems += involutive_problems(stats).values()
        accepted, irreversible = stats["involutive_accepted"], stats["involutive_irreversible"]
        rows.append(
            {"involutive acceptance": accepted.mean(), "irreversible moves": irreversible.sum()}
        )
    summary = {name: [float(row[name]) for row in rows if name in row] for name in _FORMATS}
    return Diagnosis(problems, {name: values for name, values in summary.items() if values})


def _rejection_summary(stats: Statistics) -> dict[str, float]:
    trials = stats["rdim_n_trials"]
    return {
        "inner acceptance": trials.size / trials.sum(),
        "outer acceptance": stats["rdim_accepted"].mean(),
        "share of draws in C": stats["rdim_dominated"].mean(),
        "Pareto k of the weights": statistics.pareto_k(stats["rdim_candidate_log_weight"].ravel()),
        "longest stay": stays(stats["rdim_accepted"]).max(),
        "regenerations": stats["rdim_dominated"].sum(),
        "NaN trials": stats["rdim_n_nan"].sum(),
        "audit: unreached mass": stats["rdim_unreached_mass"].max(),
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


def disagreement(stats: Statistics) -> list[str]:
    """Report chains whose envelopes saw different amounts of mass."""
    if not np.all(stats["rdim_whole_model"]) or np.ptp(stats["rdim_log_c"]) == 0:
        return []
    chains = zip(stats["rdim_log_ratio_sum"], stats["rdim_n_trials"], strict=True)
    estimates, errors = np.array([mean_ratio(*chain) for chain in chains]).T
    if np.ptp(estimates) < 0.01 + 4 * np.hypot(
        errors[estimates.argmin()], errors[estimates.argmax()]
    ):
        return []
    return [
        f"The chains' log evidences differ by {np.ptp(estimates):.2f}, probably because one "
        "chain's initvals led to a mode that the others never saw. Give every start to the fit: "
        "RejectionIndependenceMH(envelope=fit_envelope(initvals=[...]))."
    ]
