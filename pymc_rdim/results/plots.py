"""Pictures of a run beside its envelope. They need matplotlib, the ``plot`` extra."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from pymc_rdim.numerics import Array
from pymc_rdim.results import statistics
from pymc_rdim.results.draws import label_of

POSTERIOR, ENVELOPE, UNDOMINATED = "#2b6cb0", "#9aa0a6", "#d1495b"
MAX_PANELS, MAX_POINTS, BINS = 6, 4000, 40
PANEL_INCHES, LEAST_INCHES, ASPECT = 2.1, 5.0, 0.9
SHOWN_QUANTILES, MARGIN = (0.002, 0.998), 0.25
COMPARED_QUANTILES = np.array([0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98])
DOTS = {"s": 3, "linewidths": 0, "rasterized": True}

Column = tuple[str, Array, Array]  # A scalar's label, its draws and its trials.


def _columns(posterior: Any, trials: dict[str, Array], var_names: Any, coords: Any) -> list[Column]:
    """Return the scalars to show."""
    available = [name for name in trials if name in posterior]
    names = [var_names] if isinstance(var_names, str) else list(var_names or available)
    columns = []
    for name in names:
        if name not in available:
            raise ValueError(f"Cannot plot {name!r}. Choose var_names from {available}.")
        array = posterior[name].transpose("chain", "draw", ...)
        dims = array.dims[2:]
        values, ticks = array.to_numpy(), [array[dim].to_numpy() for dim in dims]
        for index in np.ndindex(values.shape[2:]):
            labels = [tick[i] for tick, i in zip(ticks, index, strict=True)]
            wanted = (
                dim not in (coords or {}) or np.isin(label, coords[dim])
                for dim, label in zip(dims, labels, strict=True)
            )
            if all(wanted):
                entry: Any = (..., *index)
                columns.append((label_of(name, labels), values[entry].ravel(), trials[name][entry]))
    if not columns:
        raise ValueError(f"coords={coords} selects nothing from {names}.")
    return columns


def _misfit(draws: Array, drawn: Array) -> float:
    """Return the largest gap between two distribution functions, with more weight in the tails."""
    draws, drawn = np.sort(draws), np.sort(drawn)
    marks = draws[(len(draws) * COMPARED_QUANTILES).astype(int)]
    ours, theirs = (np.searchsorted(x, marks, "right") / len(x) for x in (draws, drawn))
    return float(np.abs(np.arcsin(ours**0.5) - np.arcsin(theirs**0.5)).max())


def plot_trials(
    idata: Any, trials: dict[str, Array], var_names: Sequence[str] | str | None, coords: Any
) -> Array:
    """Draw marginals and pairs of a run against trials from its envelope; return the axes."""
    import matplotlib.pyplot as plt

    columns = _columns(statistics.group(idata, "posterior"), trials, var_names, coords)
    total = len(columns)
    if total > (2 if var_names else 1) * MAX_PANELS:
        worst = np.argsort([-_misfit(*column[1:]) for column in columns])[:MAX_PANELS]
        columns = [columns[i] for i in sorted(worst)]
    outside = statistics.read_rejection(idata)[0]["rdim_log_weight"].ravel() > 0
    size = len(columns)
    width = max(LEAST_INCHES, PANEL_INCHES * size)
    figure, axes = plt.subplots(
        size, size, figsize=(width, ASPECT * width), squeeze=False, layout="constrained"
    )
    limits = [_limits(draws) for _, draws, _ in columns]
    for row, column in product(range(size), repeat=2):
        ax, (label, draws, drawn) = axes[row, column], columns[column]
        if column > row:
            ax.remove()
            continue
        if column == row:
            _marginal(ax, draws, drawn, outside, limits[column])
        else:
            _pair(ax, columns[column], columns[row], outside)
            ax.set(ylim=limits[row], ylabel=columns[row][0] if column == 0 else None)
        ax.set(xlim=limits[column], xlabel=label if row == size - 1 else None)
        ax.tick_params(labelbottom=row == size - 1, labelleft=column == 0 < row, labelsize=8)
        ax.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes[0, 0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=3,
        fontsize="small",
        columnspacing=1,
        frameon=False,
    )
    if size < total:
        figure.suptitle(
            f"The {size} worst fitted of {total:,} coordinates. For the other {total - size:,}, "
            "pass var_names= or coords=."
        )
    return axes


def _limits(draws: Array) -> tuple[float, float]:
    low, high = np.quantile(draws.astype(float), SHOWN_QUANTILES)
    margin = MARGIN * (high - low) or 1.0
    return low - margin, high + margin


def _pair(ax: Any, across: Column, up: Column, outside: Array) -> None:
    (_, x_draws, x_drawn), (_, y_draws, y_drawn) = across, up
    shown = np.arange(len(outside)) % math.ceil(len(outside) / MAX_POINTS) == 0
    marked = shown & outside
    ax.scatter(x_drawn[:MAX_POINTS], y_drawn[:MAX_POINTS], color=ENVELOPE, alpha=0.5, **DOTS)
    ax.scatter(x_draws[shown], y_draws[shown], color=POSTERIOR, alpha=0.4, **DOTS)
    ax.scatter(x_draws[marked], y_draws[marked], color=UNDOMINATED, **DOTS | {"s": 7})


def _marginal(
    ax: Any, draws: Array, drawn: Array, outside: Array, limits: tuple[float, float]
) -> None:
    edges = np.linspace(*limits, BINS + 1)
    if draws.dtype.kind != "f":
        step = max(1, int(limits[1] - limits[0]) // BINS)
        edges = np.arange(np.floor(limits[0]) - 0.5, limits[1] + step + 1, step)
    for values, total, style in (
        (draws, len(draws), {"color": POSTERIOR, "fill": True, "alpha": 0.5, "label": "posterior"}),
        (
            draws[outside],
            len(draws),
            {
                "color": UNDOMINATED,
                "fill": True,
                "label": "draws where π > c·h",
            },
        ),
        (drawn, len(drawn), {"color": "#5f6368", "linewidth": 1.3, "label": "envelope"}),
    ):
        ax.stairs(np.histogram(values.astype(float), edges)[0] / total, edges, **style)
    ax.set_yticks([])


def plot_weights(idata: Any) -> Array:
    """Plot the log weights log(π / (c·h)) along each chain, and their distribution.

    Above zero the envelope does not dominate. A long plateau there is a chain stuck where the
    envelope is too thin.

    Parameters
    ----------
    idata : DataTree or InferenceData
        A run of `RejectionIndependenceMH`.

    Returns
    -------
    array of Axes
        One row of two for each rejection step.
    """
    import matplotlib.pyplot as plt

    steps = statistics.read_rejection(idata)
    _, axes = plt.subplots(
        len(steps),
        2,
        figsize=(9, 3.2 * len(steps)),
        width_ratios=(3, 1),
        sharey="row",
        squeeze=False,
        layout="constrained",
    )
    for (trace, histogram), stats in zip(axes, steps, strict=True):
        weights = stats["rdim_log_weight"]
        for chain, values in enumerate(weights):
            (draws,) = np.nonzero(~np.isnan(values))
            trace.plot(draws, values[draws], linewidth=0.6, alpha=0.8, label=f"chain {chain}")
        trace.set(xlabel="draw", ylabel="log weight, log(π / (c·h))")
        trace.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)
        finite = weights[np.isfinite(weights)]
        layers = [finite[finite <= 0], finite[finite > 0]]
        histogram.hist(
            layers, BINS, stacked=True, orientation="horizontal", color=[POSTERIOR, UNDOMINATED]
        )
        histogram.set(xlabel="draws", title=f"{np.mean(finite <= 0):.0%} dominated")
        for ax in (trace, histogram):
            ax.axhline(0, color="black", linewidth=0.8)
            ax.spines[["top", "right"]].set_visible(False)
    return axes
