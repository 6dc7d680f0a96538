"""Whether a run can be trusted."""

import html
import textwrap
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pymc_rdim.results import problems as rules
from pymc_rdim.results import statistics
from pymc_rdim.results.draws import PosteriorGroup
from pymc_rdim.results.evidence import evidence_of
from pymc_rdim.results.method import method_of
from pymc_rdim.results.statistics import Statistics

# Each key of the summary, with the label and format that it is shown in.
_FIGURES = {
    "inner acceptance": ("trials kept", "{:.1%}"),
    "outer acceptance": ("proposals accepted", "{:.1%}"),
    "share of draws in C": ("draws under the envelope", "{:.1%}"),
    "Pareto k of the weights": ("Pareto k of the weights", "{:.2f}"),
    "longest stay": ("longest stay", "{:,.0f}"),
    "regenerations": ("regenerations", "{:,.0f}"),
    "NaN trials": ("NaN trials", "{:,.0f}"),
    "audit: unreached mass": ("unreached mass", "{:.2%}"),
    "scouts": ("scouts", "{:,.0f}"),
    "likelihood noise": ("sd of the log likelihood", "{:.2f}"),
    "involutive acceptance": ("moves accepted", "{:.1%}"),
    "irreversible moves": ("irreversible moves", "{:,.0f}"),
}
BEST_NOISE = 0.92  # For an independence chain: Pitt, Silva, Giordani and Kohn (2012).
ABOUT_RIGHT = 0.5, 1.5  # Changing the particles by a factor between these gains little.
MODES_SHOWN, COORDINATES_SHOWN, LINE_WIDTH = 8, 5, 80


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The result of `diagnose`. It prints as a report, verdict first.

    Attributes
    ----------
    problems : list of str
        Each says what is wrong, where, and what would help.
    summary : dict
        The sampler's own figures, as a list with one entry for each step.
    trusted : dict
        Whether the ``"means"``, the ``"tails"`` and, if the run has one, the ``"evidence"`` can be
        trusted.
    notes : list of str
        Cautions and advice that are no fault of the run.
    method : str
        One sentence that says what made the draws.
    ess, rhat : Series
        The bulk ESS and the R-hat of the coordinates that mix worst, worst first.
    modes : DataFrame
        A row for each separate cluster of draws, with its ``"probability"`` and the mean of each
        coordinate.
    """

    problems: list[str]
    summary: dict[str, list[float]]
    trusted: dict[str, bool]
    notes: list[str]
    method: str
    _posterior: PosteriorGroup = field(compare=False)

    @property
    def ok(self) -> bool:
        """Whether no problem was found."""
        return not self.problems

    @property
    def ess(self) -> pd.Series:  # noqa: D102
        return self._posterior.mixing[0]

    @property
    def rhat(self) -> pd.Series:  # noqa: D102
        return self._posterior.mixing[1]

    @property
    def modes(self) -> pd.DataFrame:  # noqa: D102
        return self._posterior.modes.table

    def _verdict(self) -> str:
        sentences = ["No problems found."] if self.ok and self.trusted["means"] else []
        for opening, joint, wanted in (("Trust", " and ", True), ("Do not rely on", " or ", False)):
            if names := [f"the {name}" for name, flag in self.trusted.items() if flag == wanted]:
                sentences.append(f"{opening} {', '.join([*names[:-2], joint.join(names[-2:])])}.")
        return " ".join(sentences)

    def _checks(self) -> list[str]:
        if "scouts" not in self.summary:
            return []
        if scouts := max(self.summary["scouts"]):
            return [
                f"Checked by a test of drift, and by {scouts:,.0f} scouts from dispersed starts."
            ]
        return ["Not checked by scouts or for drift."]

    def _sections(self) -> list[tuple[str, list[str] | pd.DataFrame]]:
        """Return the report's headings, each with its sentences or its table."""
        sections: list[Any] = [(self._verdict(), self.problems + self.notes)]
        mixing = [f"Smallest ESS {v:,.0f} ({name})." for name, v in self.ess[:1].items()]
        mixing += [f"Largest R-hat {v:.3f} ({name})." for name, v in self.rhat[:1].items()]
        # Chains that disagree may be in more modes than clustering can tell apart.
        if (count := len(self.modes)) == 1 and self.trusted["means"]:
            mixing.append("One mode.")
        if mixing:
            sections.append((" ".join(mixing), []))
        sections.append((" ".join([self.method, *self._checks()]), []))
        if count > 1:
            columns = ["probability", *self._posterior.modes.separating[:COORDINATES_SHOWN]]
            shown = self.modes[columns][:MODES_SHOWN].map("{:.3g}".format).rename_axis(None)
            ending = ", of which the largest" if count > MODES_SHOWN else ""
            sections.append((f"{count} modes{ending}:", shown))
        figures = {
            _FIGURES[name][0]: ["n/a" if np.isnan(v) else _FIGURES[name][1].format(v) for v in row]
            for name, row in self.summary.items()
        }
        table = pd.DataFrame.from_dict(figures, orient="index").fillna("")
        return [*sections, ("The sampler's own figures:", table.rename(columns=lambda _: ""))]

    def __repr__(self) -> str:
        blocks = []
        for heading, body in self._sections():
            if isinstance(body, list):
                lines = [textwrap.fill(f"- {t}", LINE_WIDTH, subsequent_indent="  ") for t in body]
            else:
                lines = [textwrap.indent(body.to_string(header=any(body.columns)), "  ")]
            blocks.append("\n".join([textwrap.fill(heading, LINE_WIDTH), *lines]))
        return "\n\n".join(blocks)

    def _repr_html_(self) -> str:
        blocks: list[str] = []
        for heading, body in self._sections():
            heading = html.escape(heading)
            blocks.append(f"<p>{heading}</p>" if blocks else f"<p><b>{heading}</b></p>")
            if isinstance(body, pd.DataFrame):
                blocks.append(body.to_html(header=any(body.columns), border=0))
            elif body:
                blocks.append(f"<ul>{''.join(f'<li>{html.escape(t)}</li>' for t in body)}</ul>")
        return "".join(blocks)


def diagnose(idata: Any) -> Diagnosis:
    """Say what in a run can be trusted, and in which parameters any problem lies.

    Chains that share an envelope agree with each other even when it misses part of the posterior.
    So beside ESS and R-hat, this reads the weights of the trials and what the fit's checks found.

    Parameters
    ----------
    idata : DataTree or InferenceData
        A run of any of this package's steps.

    Returns
    -------
    Diagnosis
        With ``.ok``, ``.trusted``, ``.problems``, ``.method`` and ``.modes``.
    """
    moves, posterior = statistics.read(idata, "involutive_"), PosteriorGroup(idata)
    has_rejection = not moves or statistics.read(idata, "rdim_")
    steps = statistics.read_rejection(idata) if has_rejection else []
    found = _step_problems(idata, steps, moves, posterior)
    notes: dict[str, str] = {}
    for stats in steps:
        notes |= _rejection_notes(stats, posterior)
    # Draws that should be nearly independent are at fault if slow; a walk's only need time.
    is_independent = any(map(rules.is_whole, steps))
    least_ess = rules.MIN_ESS if is_independent else rules.MIN_ESS_FOR_MEANS
    mixing, ess = rules.mixing_problems(posterior, least_ess), min(posterior.mixing[0], default=0)
    if not is_independent and "slow" in mixing:
        notes["short"] = mixing.pop("slow")
    # Any other problem is the cause of poor mixing, and has the better remedy.
    if not found.keys() - {"nan"}:
        found |= mixing
    is_sound = not (found | mixing).keys() - {"sticky", "slow"}
    trusted = {
        "means": is_sound and ess >= rules.MIN_ESS_FOR_MEANS,
        "tails": not found and "stay" not in notes and ess >= rules.MIN_ESS,
    }
    if found:
        notes.pop("stay", None)
    elif ess < rules.MIN_ESS:
        notes.setdefault("short", f"Tails need an ESS of {rules.MIN_ESS}. Take more draws.")
    with suppress(ValueError):  # The run or the model has no evidence.
        evidence = evidence_of(idata, posterior)
        trusted["evidence"] = evidence.reliable and "nan" not in found
        if is_sound:
            notes |= _evidence_notes(evidence.reasons, found)
    summary, method = _summary(steps, moves), method_of(steps, moves)
    return Diagnosis([*found.values()], summary, trusted, [*notes.values()], method, posterior)


def _step_problems(
    idata: Any, steps: list[Statistics], moves: list[Statistics], posterior: PosteriorGroup
) -> dict[str, str]:
    found: dict[str, str] = {}
    for stats in steps:
        found |= rules.disagreement(stats) | rules.rejection_problems(stats, posterior)
    for stats in moves:
        found |= rules.involutive_problems(stats)
    for stats in statistics.read(idata, statistics.CROSSCHECK_FAILED):
        found |= rules.crosscheck_problems(stats)
    return found


def _rejection_notes(stats: Statistics, posterior: PosteriorGroup) -> dict[str, str]:
    notes = {}
    if rules.long_stays(stats)[2]:
        notes["stay"] = rules.lone_stay(stats, posterior)
    if (noise := _noise(stats)) > 0:
        notes["noise"] = _noise_advice(noise)
    if statistics.NOT_SEARCHED in stats:
        notes["search"] = (
            "Only the scouts looked for other modes, as the model is too large or too noisy for "
            "the search. Give any that you know in initvals."
        )
    return notes


def _evidence_notes(reasons: list[str], found: dict[str, str]) -> dict[str, str]:
    return {reason: f"Evidence: {reason}" for reason in reasons if reason not in found.values()}


def _noise(stats: Statistics) -> float:
    return float(np.mean(stats.get("rdim_noise", np.nan)))


def _summary(steps: list[Statistics], moves: list[Statistics]) -> dict[str, list[float]]:
    rows = [*map(_rejection_summary, steps), *map(_involutive_summary, moves)]
    summary = {name: [float(row[name]) for row in rows if name in row] for name in _FIGURES}
    return {name: values for name, values in summary.items() if values}


def _involutive_summary(stats: Statistics) -> dict[str, float]:
    return {
        "involutive acceptance": stats["involutive_accepted"].mean(),
        "irreversible moves": stats["involutive_irreversible"].sum(),
    }


def _rejection_summary(stats: Statistics) -> dict[str, float]:
    has_trial, noise = stats["rdim_n_trials"] > 0, _noise(stats)
    trials = stats["rdim_n_trials"][has_trial]
    return {
        "inner acceptance": trials.size / trials.sum(),
        "outer acceptance": stats["rdim_accepted"][has_trial].mean(),
        "share of draws in C": stats["rdim_dominated"][has_trial].mean(),
        "Pareto k of the weights": statistics.pareto_k(stats["rdim_candidate_log_weight"].ravel()),
        "longest stay": rules.stays(stats["rdim_accepted"]).max(),
        "regenerations": stats["rdim_dominated"].sum(),
        "NaN trials": stats["rdim_n_nan"].sum(),
        "audit: unreached mass": stats["rdim_unreached_mass"].max(),
        "scouts": stats["rdim_scouts"].max(),
    } | ({"likelihood noise": noise} if noise > 0 else {})


def _noise_advice(noise: float) -> str:
    # The variance of the log likelihood falls in proportion to the number of particles.
    factor = (noise / BEST_NOISE) ** 2
    advice = "The number of particles is about right."
    if not ABOUT_RIGHT[0] < factor < ABOUT_RIGHT[1]:
        change = f"{factor:.1f} times as many" if factor > 1 else f"{1 / factor:.1f} times fewer"
        advice = f"About {change} particles would give the most effective draws for the time."
    return f"The estimate of the log likelihood has a standard deviation of {noise:.2f}. {advice}"
