"""What the draws say of the model's own variables: mixing, modes, and where some draws lie."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy

from pymc_rdim.numerics import Array
from pymc_rdim.results import statistics
from pymc_rdim.results.modes import clusters, unimodality
from pymc_rdim.results.walkers import Batches

# Exact figures cost milliseconds a coordinate, so only the first by a quick score get them.
EXAMINED = 20
CHUNK = 128
LEAST_DRAWS = 8  # A chain of fewer has no ESS.
SHORT_STRETCH = 10  # Means over this many draws show a short autocorrelation.
ROUNDING = 1e-14  # A deterministic may vary by this much, relatively, and be a constant.
MOST_NAMED = 3  # Variables in one message.
# A place is that of a few marked draws, ranked among some usual ones.
MOST_MARKED, USUAL_DRAWS = 32, 500
ABS_NORMAL_MEAN, ABS_NORMAL_SD = 0.8, 0.6
RIVAL_SHARE = 0.7  # A coordinate is named too if it is this much as unusual as the most unusual.
ONE_SIDED_SHARE = 0.6  # Marked draws lie to one side if their mean score is this much of |score|.


class Modes(NamedTuple):
    """Each mode's probability and mean, and the coordinates that differ most between them."""

    table: pd.DataFrame
    separating: list[str]


def label_of(name: str, ticks: Iterable[Any]) -> str:
    """Return a name such as ``mean[Oslo]``."""
    index = ", ".join(map(str, ticks))
    return f"{name}[{index}]" if index else name


def _varies(x: Array) -> Array:
    return np.ptp(x, axis=0) > ROUNDING * np.abs(x[0])


def _lowest(scores: Array) -> Array:
    """Return the coordinates that are among the lowest in any row of scores."""
    chosen = np.unique(np.argsort(scores)[:, :EXAMINED])
    return chosen[np.isfinite(scores[0, chosen])]


class PosteriorGroup:
    """The posterior group of a run, as numbered scalar coordinates. Nothing is read until asked."""

    def __init__(self, idata: Any) -> None:
        self._dataset = statistics.group(idata, "posterior")
        self._idata = idata

    @cached_property
    def _arrays(self) -> list[Any]:
        found = [] if self._dataset is None else self._dataset.data_vars.values()
        usable = (array for array in found if array.size and array.dtype.kind in "biuf")
        return [statistics.by_chain(array) for array in sorted(usable, key=lambda a: a.name)]

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of chains and of draws in each."""
        return self._arrays[0].shape[:2] if self._arrays else (0, 0)

    @cached_property
    def _values(self) -> list[Array]:
        return [array.to_numpy().reshape(np.prod(self.shape), -1) for array in self._arrays]

    @cached_property
    def _columns(self) -> list[Array]:
        return [column for values in self._values for column in values.T]

    @cached_property
    def _labels(self) -> list[str]:
        labels = []
        for array in self._arrays:
            ticks = [array[dim].to_numpy() for dim in array.dims[2:]]
            for index in np.ndindex(array.shape[2:]):
                labels.append(label_of(array.name, map(np.take, ticks, index)))
        return labels

    def _each(self, function: Callable[[Array], Array]) -> Array:
        """Apply a function from (draw, coordinate) to (..., coordinate), a chunk at a time."""
        with np.errstate(all="ignore"):
            parts = [
                function(values[:, i : i + CHUNK].astype(float))
                for values in self._values
                for i in range(0, values.shape[1], CHUNK)
            ]
        return np.concatenate(parts, axis=-1) if parts else np.empty(0)

    @staticmethod
    def listed(labels: Iterable[str]) -> str:
        """Name the first coordinate of each of the first few variables."""
        first: dict[str, str] = {}
        for label in labels:
            first.setdefault(label.split("[")[0], label)
        named = ", ".join(list(first.values())[:MOST_NAMED])
        return f"{named} and others" if len(first) > MOST_NAMED else named

    @cached_property
    def mixing(self) -> tuple[pd.Series, pd.Series]:
        """The bulk ESS and the R-hat of the coordinates that mix worst, worst first."""
        from arviz_stats.base import array_stats

        chains, draws = self.shape
        if draws < LEAST_DRAWS:
            return pd.Series(dtype=float), pd.Series(dtype=float)

        def sluggishness(x: Array) -> Array:
            """Return the share of variance between stretches of chain, short and long."""
            varies = _varies(x)
            x = (x - x.mean(axis=0)).reshape(chains, draws, -1)
            shares = []
            for y, count in ((x, max(2, draws // SHORT_STRETCH)), (x, 2), (np.abs(x), 2)):
                stretches = y[:, : draws - draws % count].reshape(chains, count, draws // count, -1)
                shares.append(stretches.mean(axis=2).var(axis=(0, 1)) / y.var(axis=(0, 1)))
            return np.where(varies, shares, np.nan)

        ess, rhat = {}, {}
        with np.errstate(all="ignore"):
            for i in _lowest(-self._each(sluggishness)):
                x = self._columns[i].astype(float).reshape(chains, draws)
                ess[self._labels[i]] = float(array_stats.ess(x))
                # One chain is compared with itself.
                x = x if chains > 1 else x[:, draws % 2 :].reshape(2, -1)
                rhat[self._labels[i]] = float(array_stats.rhat(x))
        return (
            pd.Series(ess, dtype=float).dropna().sort_values(),
            pd.Series(rhat, dtype=float).dropna().sort_values(ascending=False),
        )

    @cached_property
    def unmixed(self) -> list[str]:
        """The coordinates in which a hybrid chain's walkers stay apart, worst first."""
        recorded = (step["rdim_walker"] for step in statistics.read(self._idata, "rdim_walker"))
        walker = next((w for w in recorded if w.shape == self.shape and np.ptp(w) > 0), None)
        if walker is None:
            return []
        batches = Batches(walker)

        def ratios(x: Array) -> Array:
            """Return F for the location and for the spread."""
            both = [batches.variance_ratio(y) for y in (x, np.abs(x - np.median(x, axis=0)))]
            return np.where(_varies(x), np.nan_to_num(both), np.nan)

        scores, found = self._each(ratios), {}
        with np.errstate(all="ignore"):
            for i in _lowest(-scores):
                # Ranks, so that no single far draw counts for much.
                ranks = scipy.stats.rankdata(self._columns[i])
                normal_scores = scipy.special.ndtri(ranks / (len(ranks) + 1))
                found[self._labels[i]] = ratios(normal_scores[:, None]).max()
        worst = pd.Series(found, dtype=float).sort_values(ascending=False)
        return list(worst.index[worst > batches.limit(scores.size)])

    def place_of(self, marks: Array) -> str:
        """Say in which coordinates the draws with the highest positive marks are unusual."""
        marks = np.nan_to_num(np.ravel(marks).astype(float))
        count = min(MOST_MARKED, np.count_nonzero(marks > max(marks.max() / 2, 0)))
        rows = np.argsort(-marks, kind="stable")[:count]
        if not len(rows) or len(marks) != np.prod(self.shape):
            return ""

        def normal_scores(x: Array) -> Array:
            usual = x[:: len(x) // USUAL_DRAWS + 1]
            ranks = [np.sign(row - usual).sum(axis=0) for row in x[rows]]
            return scipy.special.ndtri(0.5 + np.array(ranks) / (2 * len(usual) + 2))

        scores = np.nan_to_num(self._each(normal_scores))
        # In standard errors: to one side, or to both.
        lean, distance = scores.mean(axis=0), np.abs(scores).mean(axis=0)
        spread = (distance - ABS_NORMAL_MEAN) / ABS_NORMAL_SD
        sizes = np.maximum(np.abs(lean), spread) * np.sqrt(len(rows))
        chance = np.sqrt(2 * np.log(2 * len(sizes)))
        phrases = []
        for i in np.argsort(-sizes)[:MOST_NAMED]:
            if sizes[i] > max(chance, RIVAL_SHARE * sizes.max()):
                is_both = abs(lean[i]) < ONE_SIDED_SHARE * distance[i] and spread[i] > 0.5
                side = "extreme" if is_both else "high" if lean[i] > 0 else "low"
                value = self._columns[i][rows[np.argmax(np.abs(scores[:, i]))]]
                phrases.append(f"{side} {self._labels[i]} (such as {float(value):.3g})")
        return " and ".join(phrases)

    @cached_property
    def modes(self) -> Modes:
        """The separate clusters of draws, largest first."""
        count, scores = int(np.prod(self.shape)), self._each(unimodality)
        if not count:
            return Modes(pd.DataFrame({"probability": []}), [])
        chosen = _lowest(scores)
        # Not a small seed, whose very numbers may have made the draws.
        x, rng = np.empty((count, len(chosen))), np.random.default_rng([count, len(chosen)])
        for j, column in enumerate(self._columns[i] for i in chosen):
            # Neighbouring integers are no separate modes.
            jitter = rng.uniform(-0.5, 0.5, count)
            x[:, j] = column if column.dtype.kind == "f" else column + jitter
        groups = sorted(clusters(x, np.arange(count)), key=len, reverse=True)
        means = self._each(lambda x: np.array([x[rows].mean(axis=0) for rows in groups]))
        # A variable may itself be called "probability".
        labels = ["probability_" if label == "probability" else label for label in self._labels]
        table = pd.DataFrame(means, columns=labels).rename_axis("mode")
        table.insert(0, "probability", [len(rows) / count for rows in groups])
        gaps = np.ptp(means[:, chosen], axis=0) / x.std(axis=0)
        order = [j for j in np.argsort(-gaps) if gaps[j] > gaps.max() / 2]
        return Modes(table, [labels[chosen[j]] for j in order])
