"""``scan`` with the batch carried through its inner graph: one loop over time, none over rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pymc_rdim.backend.arrays.operations import Operation
from pymc_rdim.numerics import Array


def can_carry_batch(op: Any) -> bool:
    """Say whether the scan has a fixed length and keeps the history of every output."""
    return not (op.info.as_while or op.info.n_untraced_sit_sot)


def batched_scan(op: Any, build_step: Callable[[list[Array]], Operation]) -> Operation:
    """Return the function for a scan; ``build_step`` makes the inner one from sample inputs."""
    info = op.info
    taps = info.mit_mot_in_slices + info.mit_sot_in_slices + info.sit_sot_in_slices
    depths = [-min(lags) for lags in taps]
    steps: list[Operation] = []

    def scan(n_steps: Array, *values: Array) -> Sequence[Array]:
        if n_steps.min() != n_steps.max():
            raise ValueError("the rows of a batch need scans of different lengths")
        rows, count = max(map(len, (n_steps, *values))), int(n_steps[0])
        edges = np.cumsum([0, info.n_seqs, len(taps), info.n_nit_sot, info.n_non_seqs])
        sequences, buffers, lengths, fixed = (values[a:b] for a, b in zip(edges, edges[1:]))  # noqa: B905, RUF007

        def full(value: Array) -> Array:
            return np.broadcast_to(value, (rows, *value.shape[1:]))

        def by_time(value: Array) -> Array:
            # The batch axis is fastest in memory, as the inner arrays are usually tiny.
            return np.asfortranarray(np.moveaxis(full(value), 1, -1))

        series = [by_time(sequence[:, :count]) for sequence in sequences]
        # A mit-mot buffer, which carries a gradient backwards, is both read and written in place.
        histories = [
            [full(buffer[:, t]) for t in range(buffer.shape[1] if i < info.n_mit_mot else depth)]
            for i, (buffer, depth) in enumerate(zip(buffers, depths, strict=True))
        ] + [[] for _ in lengths]
        shared = [full(value) for value in fixed]
        reads = [(histories[i], depths[i] + lag) for i, lags in enumerate(taps) for lag in lags]
        writes = [
            (histories[i], depths[i] + lag)
            for i, lags in enumerate(info.mit_mot_out_slices)
            for lag in lags
        ] + [(history, None) for history in histories[info.n_mit_mot :]]
        for t in range(count):
            inputs = [s[..., t] for s in series] + [h[t + at] for h, at in reads] + shared
            if not steps:
                steps.append(build_step(inputs))
            for (history, at), result in zip(writes, steps[0](*inputs), strict=True):
                result = result if len(result) == rows else full(result)
                if at is None:
                    history.append(result)
                else:
                    history[t + at] = result
        kept = [buffer.shape[1] for buffer in buffers] + [int(length[0]) for length in lengths]
        return [
            np.moveaxis(np.stack([step.T for step in history[-length:]]), 0, -2).T
            for history, length in zip(histories, kept, strict=True)
        ]

    return scan
