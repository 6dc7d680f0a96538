"""Whether runs and models have the same data, without which their evidences say nothing."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
from pymc.backends.arviz import find_constants, find_observations
from pytensor.graph.traversal import ancestors

from pymc_rdim.numerics import Array
from pymc_rdim.results import statistics

SINGLE_ROUNDING = 2e-7  # The same data may be held in single precision and in double.


def refuse_different_data(runs: Mapping[str, Any]) -> None:
    """Compare the observed values, however they are named, ordered or split among variables."""
    observed = {name: _pooled(_recorded(idata, "observed_data")) for name, idata in runs.items()}
    # A likelihood written as a Potential records no data, so it cannot be checked.
    recorded = [(name, values) for name, values in observed.items() if len(values)]
    for name, values in recorded[1:]:
        first, expected = recorded[0]
        if not _same(values, expected):
            raise ValueError(
                f"Models {first!r} and {name!r} were fitted to different data, so their marginal "
                "likelihoods cannot be compared. Observe the same values, on the same scale, in "
                "both."
            )


def refuse_other_data(idata: Any, model: pm.Model) -> None:
    """Raise if the data behind a model's density are not those that a run recorded."""
    observed, then_observed = find_observations(model), _recorded(idata, "observed_data")
    # Data that only a Deterministic reads, such as a grid to predict on, may change freely.
    used = {variable.name for variable in ancestors([*model.basic_RVs, *model.potentials])}
    now = observed | {name: data for name, data in find_constants(model).items() if name in used}
    then = _recorded(idata, "constant_data") | then_observed
    changed = [name for name in now if name in then and not _same(now[name], then[name])]
    if not changed and observed and then_observed.keys() - observed.keys():
        changed = [] if _same(_pooled(observed), _pooled(then_observed)) else list(observed)
    if changed:
        raise ValueError(
            f"The model's data for {', '.join(map(repr, changed))} are not those of the run, so "
            "the evidence would be for other data. If pm.set_data changed them, as to predict, "
            "set them back; otherwise pass the model that made the run."
        )


def _recorded(idata: Any, group: str) -> dict[str, Array]:
    dataset = statistics.group(idata, group)
    return {} if dataset is None else {name: v.to_numpy() for name, v in dataset.data_vars.items()}


def _pooled(arrays: Mapping[str, Array]) -> Array:
    values = np.sort(np.concatenate([[], *map(np.ravel, arrays.values())]))
    return values[~np.isnan(values)]


def _same(a: Array, b: Array) -> bool:
    a, b = np.ravel(a), np.ravel(b)
    return a.shape == b.shape and np.allclose(a, b, SINGLE_ROUNDING, atol=0, equal_nan=True)
