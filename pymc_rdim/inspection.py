"""Fitting an envelope by itself, and looking at it."""

import time
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm

from pymc_rdim.errors import ModelError
from pymc_rdim.fit.envelope import Envelope
from pymc_rdim.model.recorded import Recorded
from pymc_rdim.model.target import Target
from pymc_rdim.model.variables import value_variables
from pymc_rdim.numerics import Array
from pymc_rdim.results.plots import plot_trials
from pymc_rdim.runs.fitted import fit_target, fitting_within
from pymc_rdim.runs.hints import hints_from
from pymc_rdim.runs.options import checked_options, checked_seconds
from pymc_rdim.sampling import origins
from pymc_rdim.steps.rejection import RejectionIndependenceMH

PLOTTED_TRIALS = 20_000
MANY_COORDINATES, FEWER_TRIALS = 200, 2000  # So that a large model's plot is as quick.


def fit_envelope(
    vars: Any = None,
    *,
    initvals: Any = None,
    executor: Executor | None = None,
    effort: float = 1.0,
    max_seconds: float | None = None,
    progressbar: bool = True,
    model: pm.Model | None = None,
    rng: Any = None,
    compile_kwargs: dict[str, Any] | None = None,
) -> Envelope:
    """Fit an envelope and its constant, to inspect, save, or pass as ``envelope=``.

    Parameters
    ----------
    vars : variable or list of variables, optional
        All free variables by default. Any others are held at their initial values.
    initvals : dict, list of dicts, DataTree or InferenceData, optional
        Hints of where mass lies: values by name, as ``pm.sample`` takes, or any sampler's draws.
    executor : concurrent.futures.Executor, optional
        Evaluates the likelihood.
    effort : float, default 1
        Scales the search for modes. Raise it to be surer that none is missed.
    max_seconds : float, optional
        End by then with the best sound envelope, or raise `BudgetError`.
    progressbar : bool, default True
        Whether a fit that takes more than two seconds shows its progress.
    model : pymc.Model, optional
    rng : int or Generator, optional
        The fit is repeatable without it.
    compile_kwargs : dict, optional
        With a ``"mode"``, such as ``"JAX"``, PyTensor compiles the batched graph.

    Returns
    -------
    Envelope
    """
    model, limit, began = pm.modelcontext(model), checked_seconds(max_seconds), time.monotonic()
    target = Target(model, value_variables(model, vars), None, compile_kwargs, executor)
    generator = np.random.default_rng(0 if rng is None else rng)
    hints, draws = hints_from(target, initvals)
    options = replace(checked_options(effort=effort), hints=hints, draws=draws)
    with fitting_within(limit, began + limit - time.monotonic()):
        return fit_target(target, generator, options, progressbar=progressbar).envelope


def plot_envelope(
    idata: Any,
    envelope: Envelope | RejectionIndependenceMH | None = None,
    *,
    var_names: Sequence[str] | str | None = None,
    coords: dict[str, Any] | None = None,
    model: pm.Model | None = None,
) -> Array:
    """Plot marginals and pairs of posterior against envelope, with undominated draws marked.

    Parameters
    ----------
    idata : DataTree or InferenceData
    envelope : RejectionIndependenceMH or Envelope, optional
        The step that made the run, or its envelope. Not needed for the very object that
        `pymc_rdim.sample` returned.
    var_names : str or list of str, optional
        Free variables to show. By default, the six scalars that the envelope fits worst.
    coords : dict, optional
        For each dimension, the labels to show.
    model : pymc.Model, optional
        Needed, here or as the context, for an `Envelope` of transformed variables.

    Returns
    -------
    array of Axes
    """
    if isinstance(envelope, RejectionIndependenceMH):
        model, envelope = envelope.model, envelope.envelope
    elif envelope is None and id(idata) in origins:
        model, envelope = origins[id(idata)].target.model, origins[id(idata)].envelope
    if not isinstance(envelope, Envelope):
        raise TypeError(
            "Call plot_envelope(idata, step), with the step or its Envelope second. Only the "
            "object that pymc_rdim.sample returned needs neither; a copy or a saved run does."
        )
    count = PLOTTED_TRIALS if envelope.space.size < MANY_COORDINATES else FEWER_TRIALS
    x = envelope.density.sample(np.random.default_rng(0), count)
    x, space = x[np.isfinite(x).all(axis=1)], envelope.space
    trials = dict(zip(space.names, space.split(x), strict=True))
    if any(name.endswith("__") for name in space.names):
        model = model or pm.Model.get_context(error_if_none=False)
        if model is None:
            raise ModelError(
                "plot_envelope needs the model to undo transforms: pass model=, or the step."
            )
        target = Target(model, [v for v in model.value_vars if v.name in space.names])
        trials = Recorded(target, [])(x)
    return plot_trials(idata, trials, var_names, coords)
