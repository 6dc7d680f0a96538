"""The names of the statistics, and how to read them back from ArviZ data."""

import re
from typing import Any

import numpy as np

from pymc_rdim.numerics import Array

Statistics = dict[str, Array]

REJECTION: dict[str, type] = {
    "rdim_accepted": bool,
    "rdim_acceptance_probability": float,
    "rdim_n_trials": int,
    "rdim_n_nan": int,
    "rdim_dominated": bool,
    "rdim_log_weight": float,
    "rdim_candidate_log_weight": float,
    "rdim_log_ratio_sum": float,
    "rdim_walk_acceptance": float,
    "rdim_walker": int,
    "rdim_path_length": int,
    "rdim_diverging": bool,
    "rdim_log_c": float,
    "rdim_unreached_mass": float,
    "rdim_search_complete": bool,
    "rdim_log_prior_mass": float,
    "rdim_constants_mcse": float,
    "rdim_scouts": int,
    "rdim_envelope": int,
    "rdim_leapfrog_steps": int,
    "rdim_whole_model": bool,
}
INVOLUTIVE: dict[str, type] = {
    "involutive_accepted": bool,
    "involutive_acceptance_probability": float,
    "involutive_irreversible": bool,
    "involutive_nan": bool,
}
CROSSCHECK_FAILED = "crosscheck_failed"  # Of every step.
# Statistics hold only numbers, so the name of a variable travels as the name of one.
IMPROPER_PREFIX = "rdim_improper_prior_"
VARYING_PREFIX = "rdim_varying_constant_"
UNKNOWN_PREFIX = "rdim_unknown_constant_"
LEAD_PREFIX, DRIFT_PREFIX = "rdim_lead_", "rdim_drift_"
CENTRED_PREFIX, VAGUE_PREFIX = "rdim_centred_", "rdim_vague_"
# Present only where they hold.
GIVEN, GRADIENT_FREE = "rdim_given", "rdim_gradient_free"
NOT_SEARCHED = "rdim_not_searched"
# Each kind of density, in words. Its place here is stored as rdim_envelope, so new ones go last.
ENVELOPES = {
    "unknown": "an envelope",
    "mixture": "a fitted mixture",
    "given": "your own envelope",
    "normal": "a normal envelope",
    "latent": "a latent Gaussian envelope",
    "groups": "an envelope that treats each group by itself",
    "states": "an envelope with the discrete states summed out",
    "emulated": "an envelope from emulators of your code",
    "symmetric": "an envelope that is shared among labellings or phases",
    "local fits": "envelopes that were fitted to separate modes",
}
# Runs that were stored before these were recorded had none of them.
_ONCE_ABSENT = (
    "rdim_path_length",
    "rdim_diverging",
    "rdim_walker",
    "rdim_scouts",
    "rdim_envelope",
    "rdim_leapfrog_steps",
)
LEAST_TAIL_SAMPLE = 50  # Fewer weights say nothing of the shape of their tail.


def group(idata: Any, name: str) -> Any:
    """Return a group of ``InferenceData`` or a ``DataTree`` as a dataset, or None."""
    found: Any = getattr(idata, name, None)
    return found.to_dataset() if hasattr(found, "to_dataset") else found


def named(stats: Statistics, prefix: str) -> str:
    """List the variables whose names travel under a prefix."""
    return ", ".join(repr(name.removeprefix(prefix)) for name in stats if name.startswith(prefix))


def completed(stats: Statistics) -> Statistics:
    """Return every statistic of a rejection step. Any that stored draws lack is NaN, or zero."""
    shape = np.shape(next(iter(stats[name] for name in REJECTION if name in stats)))
    return {
        name: stats[name] if name in stats else np.full(shape, np.nan if kind is float else 0, kind)
        for name, kind in REJECTION.items()
    }


def draw_dims(array: Any) -> list[str]:
    """Return the dimensions along which a labelled array's draws run.

    ArviZ stacks chain and draw into one called "sample", but a model may use that name too.
    """
    if "draw" not in array.dims and "draw" not in array.coords:
        return [dim for dim in ("chain", "sample") if dim in array.dims]
    dims = ["chain", *array["draw"].dims]
    return [dim for dim in dims if dim in array.dims]


def by_chain(array: Any) -> Any:
    """Return a labelled array with chain and draw first, however it was selected or stacked."""
    for stacked in set(draw_dims(array)) - {"chain", "draw"}:
        array = array.unstack(stacked)
    array = array.expand_dims([dim for dim in ("chain", "draw") if dim not in array.dims])
    return array.transpose("chain", "draw", ...)


def read(idata: Any, prefix: str) -> list[Statistics]:
    """Return arrays of shape (chain, draw) for each step that wrote statistics with this prefix."""
    dataset = group(idata, "sample_stats")
    steps: dict[tuple[str, int], Statistics] = {}
    for stored in [] if dataset is None else dataset.data_vars:
        # A Zarr trace tells steps apart by a prefix, and the default trace by a last axis.
        sampler, name = re.findall(r"^(sampler_\d+__)?(.*)", stored)[0]
        if not name.startswith(prefix):
            continue
        array = dataset[stored]
        if not array.size:
            raise ValueError(
                "This idata has no draws. Pass the run whole, or a slice that has some."
            )
        values = by_chain(array).to_numpy()
        for index, layer in enumerate(np.moveaxis(values.reshape(*values.shape[:2], -1), 2, 0)):
            steps.setdefault((sampler, index), {})[name] = layer
    return list(steps.values())


def read_rejection(idata: Any) -> list[Statistics]:
    """Return the statistics of each rejection step, or raise if there are none or some are gone."""
    steps = read(idata, "rdim_")
    for step in steps:
        for name in _ONCE_ABSENT:
            step.setdefault(name, np.zeros_like(next(iter(step.values())), REJECTION[name]))
    missing = [name for name in REJECTION if not steps or name not in steps[0]]
    if missing:
        raise ValueError(
            f"idata.sample_stats has no {missing[0]!r}. Pass the whole result of "
            "pm.sample(step=RejectionIndependenceMH()) or of pymc_rdim.sample()."
        )
    if any(np.isnan(step["rdim_n_trials"].astype(float)).any() for step in steps):
        raise ValueError(
            "Some draws of this idata are masked. Select draws by position (sel or isel), never by "
            "their values."
        )
    return steps


def pareto_k(log_weights: Array) -> float:
    """Return the shape of the weights' upper tail; NaN if they are too few or too even to tell."""
    # Imported here, as it takes longer than the rest of the package.
    from arviz_stats.base import array_stats

    log_weights = log_weights[np.isfinite(log_weights)]
    if len(log_weights) < LEAST_TAIL_SAMPLE:
        return np.nan
    try:
        with np.errstate(all="ignore"):
            # ArviZ negates its input.
            return float(array_stats.psislw(-log_weights)[1])
    except ValueError:
        return np.nan
