"""``scan`` with the batch carried through its inner graph: one loop over time, none over rows."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from pymc_rdim.backend.arrays.operations import Operation
from pymc_rdim.numerics import Array


def can_carry_batch(op: Any) -> bool:
    """Say whether the scan has a fixed length and keeps the history of every output."""
    return not (op.info.as_while or op.info.n_untraced_sit_sot)


class BatchedScan:
    """The function for a scan; ``build_step`` makes the inner one from sample inputs."""

    def __init__(self, op: Any, build_step: Callable[[list[Array]], Operation]) -> None:
        info = self._info = op.info
        self._build_step = build_step
        self._step: Operation | None = None
        taps = info.mit_mot_in_slices + info.mit_sot_in_slices + info.sit_sot_in_slices
        self._depths = [-min(lags) for lags in taps]
        self._reads = self._places(taps)
        # A mit-mot buffer, which carries a gradient backwards, is both read and written in place.
        # Every other output is appended to its history.
        appended = [(i, None) for i in range(info.n_mit_mot, len(taps) + info.n_nit_sot)]
        self._writes = [*self._places(info.mit_mot_out_slices), *appended]
        edges = np.cumsum([0, info.n_seqs, len(taps), info.n_nit_sot, info.n_non_seqs])
        self._kinds = [slice(*ends) for ends in pairwise(edges)]

    def _places(self, taps: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
        """Return each tap's history, and its position there at the first step."""
        return [(i, self._depths[i] + lag) for i, lags in enumerate(taps) for lag in lags]

    def __call__(self, n_steps: Array, *values: Array) -> Sequence[Array]:
        """Return the outputs for every row."""
        if n_steps.min() != n_steps.max():
            raise ValueError("the rows of a batch need scans of different lengths")
        rows, count = max(map(len, (n_steps, *values))), int(n_steps[0])
        sequences, buffers, lengths, fixed = (values[kind] for kind in self._kinds)
        series = [_by_time(_full(sequence[:, :count], rows)) for sequence in sequences]
        shared = [_full(value, rows) for value in fixed]
        histories = self._first_entries(buffers, rows) + [[] for _ in lengths]
        for t in range(count):
            lagged = [histories[i][t + at] for i, at in self._reads]
            self._advance(t, [s[..., t] for s in series] + lagged + shared, histories, rows)
        kept = [buffer.shape[1] for buffer in buffers] + [int(length[0]) for length in lengths]
        return [_stacked(history[-n:]) for history, n in zip(histories, kept, strict=True)]

    def _first_entries(self, buffers: Sequence[Array], rows: int) -> list[list[Array]]:
        histories = []
        for i, (buffer, depth) in enumerate(zip(buffers, self._depths, strict=True)):
            known = buffer.shape[1] if i < self._info.n_mit_mot else depth
            histories.append([_full(buffer[:, t], rows) for t in range(known)])
        return histories

    def _advance(
        self, t: int, inputs: list[Array], histories: list[list[Array]], rows: int
    ) -> None:
        if self._step is None:
            self._step = self._build_step(inputs)
        for (i, at), result in zip(self._writes, self._step(*inputs), strict=True):
            result = result if len(result) == rows else _full(result, rows)
            if at is None:
                histories[i].append(result)
            else:
                histories[i][t + at] = result


def _full(value: Array, rows: int) -> Array:
    return np.broadcast_to(value, (rows, *value.shape[1:]))


def _by_time(value: Array) -> Array:
    # The batch axis is fastest in memory, as the inner arrays are usually tiny.
    return np.asfortranarray(np.moveaxis(value, 1, -1))


def _stacked(history: list[Array]) -> Array:
    """Return steps as an array of shape (row, time, ...), with the batch axis still fastest."""
    return np.moveaxis(np.stack([step.T for step in history]), 0, -2).T
