"""The evidence and model comparison, for this package's runs and for any other sampler's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_rdim.results import statistics
from pymc_rdim.results.data import refuse_other_data
from pymc_rdim.results.evidence import Evidence, evidence_of, ranking
from pymc_rdim.runs.carried_runs import recall
from pymc_rdim.runs.fitted import numerics
from pymc_rdim.runs.hints import flat_draws
from pymc_rdim.sampling import origins, sample

CHECKED_DRAWS = 200
OUTLIER_WEIGHT = 20  # A given draw is an outlier if it weighs this much more than any new one.
MAX_OUTLIER_SHARE = 0.01


def log_marginal_likelihood(idata: Any, *, model: Any = None, **options: Any) -> Evidence:
    """Estimate log p(data).

    The prior is normalised first. A ``Potential``, a ``logp`` written for an observed
    ``CustomDist``, or an observed distribution from another package counts as part of the
    likelihood, with whatever constant it has.

    Parameters
    ----------
    idata : DataTree or InferenceData
        Without ``model``, a run in which one `RejectionIndependenceMH` step sampled every variable.
        It may be thinned or sliced by position, and none of your own code is called. If local
        moves made the draws, the estimate may take a few times as long as they did.
    model : pymc.Model or bambi.Model, optional
        With it, ``idata`` may come from any sampler. Its draws only start a fit: the estimate is
        for this model, from new trials.
    **options
        With ``model``, passed to `pymc_rdim.sample`: ``draws``, ``effort``, ``executor`` and so on.
        The result is repeatable without a ``random_seed``.

    Returns
    -------
    Evidence
        With ``.estimate``, ``.mcse``, ``.reliable`` and ``.reasons``.

    Raises
    ------
    ValueError
        If a prior is improper, the run needs ``model``, or the model's data are not the run's.
    """
    if model is None and options:
        raise TypeError(f"{next(iter(options))}= is for a new fit, and needs model= too.")
    return _estimated(idata, model, "log_marginal_likelihood(idata, model=model)", options)[1]


def compare(
    runs: Mapping[str, Any], prior_odds: Mapping[str, float] | Sequence[float] | None = None
) -> pd.DataFrame:
    """Compare models by their marginal likelihoods.

    Parameters
    ----------
    runs : mapping
        From a name to the result of sampling that model, or to ``(idata, model)`` if another
        sampler made the draws. All must have the same observed data.
    prior_odds : mapping or sequence, optional
        A positive weight for each model. Equal by default.

    Returns
    -------
    DataFrame
        One row for each model, most probable first, with ``log_evidence``, ``log_bayes_factor``
        (against the first row) and ``probability``, the ``_mcse`` of each, and ``reliable``.
        An unreliable estimate comes last with no Bayes factor, and then no model has a probability.
    """
    if not isinstance(runs, Mapping) or not runs:
        raise TypeError('compare takes a dict of runs: compare({"a": idata_a, "b": idata_b}).')
    own, results = {}, {}
    for name, run in runs.items():
        idata, model = run if isinstance(run, tuple) else (run, None)
        usage = f"compare({{{name!r}: (idata, model), ...}})"
        try:
            own[name], results[name] = _estimated(idata, model, usage, {})
        except ValueError as error:
            raise ValueError(f"Model {name!r}: {error}") from error
    return ranking(own, results, prior_odds)


def _estimated(idata: Any, model: Any, usage: str, options: dict[str, Any]) -> tuple[Any, Evidence]:
    """Return this run, or a new one that starts from its draws, with its evidence."""
    if model is None:
        if not statistics.read(idata, "rdim_"):
            raise ValueError(
                "This is not a whole run of RejectionIndependenceMH or pymc_rdim.sample, so its "
                f"model is needed: {usage}."
            )
        return idata, evidence_of(idata, anneal=partial(_annealed, may_call_user=False))
    # Bambi keeps the PyMC model in its back end.
    model = getattr(getattr(model, "backend", None), "model", model)
    if not isinstance(model, pm.Model):
        raise TypeError(f"The model must be PyMC's, or a fitted one of Bambi's: {usage}.")
    refuse_other_data(idata, model)
    free = [rv.name for rv in model.free_RVs]
    defaults: dict[str, Any] = {"chains": 2, "random_seed": 0, "var_names": free}
    run = sample(model=model, initvals=idata, **defaults | options)
    evidence = evidence_of(run, anneal=partial(_annealed, may_call_user=True))
    if (share := _outlier_share(idata, run)) > MAX_OUTLIER_SHARE:
        reason = (
            f"{share:.0%} of the given draws lie where the model has a high density that the new "
            "trials never reach, so a mode may be left out. Raise effort=, or check that the draws "
            "are from this model."
        )
        evidence = replace(evidence, reasons=[*evidence.reasons, reason])
    return run, evidence


def _annealed(log_c: float, may_call_user: bool) -> Evidence | None:
    """Return the unnormalised evidence of a run that local moves carried, if its fit is at hand."""
    run = recall(log_c)
    if run is None or (run.fitted.posterior.runs_user_code and not may_call_user):
        return None
    if run.bridged is not None:
        return Evidence(run.bridged.estimate, run.bridged.mcse, [])
    reason = (
        "Local moves made the draws, and annealed paths from a normal density did not meet them "
        "in several times the run's length. Raise effort=, or compare by cross-validation."
    )
    return Evidence(np.nan, np.nan, [reason])


def _outlier_share(idata: Any, run: Any) -> float:
    """Return the share of the given draws that far outweigh all of the new run's.

    They can cast doubt on the estimate, but never vouch for it.
    """
    fitted = origins[id(run)]
    x = flat_draws(fitted.target, idata.posterior, CHECKED_DRAWS)
    x, envelope = x[np.isfinite(x).all(axis=1)], fitted.envelope
    if not len(x):
        return 0.0
    x, rng = envelope.space.wrapped(x, envelope.angle_centre), np.random.default_rng(0)
    fitted.target.budget = np.inf
    with numerics(fitted.target):
        log_h = envelope.inner_loop(fitted.posterior).proposal.weigh(rng, x)
        log_weights = fitted.posterior.log_density(x) - log_h - envelope.log_c
    heaviest = max(float(run.sample_stats["rdim_log_weight"].max()), 0)
    return float(np.mean(log_weights > heaviest + np.log(OUTLIER_WEIGHT)))
