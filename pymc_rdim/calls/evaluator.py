"""Where evaluations run and what is remembered of them."""

import hashlib
import multiprocessing
import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import numpy as np

from pymc_rdim.calls.checkpoint import Checkpoint
from pymc_rdim.calls.workers import CallFailed, Row, Task, Workers, run_chunk
from pymc_rdim.numerics import Array

MEMORY_BYTES = 2**28  # Results of the user's code are forgotten, oldest first, past this.
THREADED_SECONDS = 0.004  # Shorter batches do not repay starting threads, or a trip to a worker.


def digest(name: str, arrays: Sequence[Array]) -> bytes:
    """Return a key for a list of arrays."""
    hasher = hashlib.sha256(name.encode())
    for array in arrays:
        hasher.update(np.ascontiguousarray(array).data)
    return hasher.digest()[:16]


class Evaluator:
    """Runs tasks here or on an executor, and never the user's code twice for one row.

    Parameters
    ----------
    executor : concurrent.futures.Executor, optional

    Attributes
    ----------
    checkpoint : Checkpoint or None
        Where results are also stored, and looked up first.
    forgetful : bool
        While true, the user's code runs even for a row that is remembered.
    """

    def __init__(self, executor: Executor | None = None) -> None:
        self.workers = None if executor is None else Workers(executor)
        self.checkpoint: Checkpoint | None = None
        self.forgetful = False
        self._names: dict[Any, str] = {}
        self._memory: OrderedDict[bytes, Row] = OrderedDict()
        self._bytes = 0

    def __getstate__(self) -> dict[str, Any]:
        left_behind: dict[str, Any] = {
            "workers": None,
            "checkpoint": None,
            "_memory": OrderedDict(),
            "_bytes": 0,
        }
        return self.__dict__ | left_behind | {"_names": dict(enumerate(self._names.values()))}

    def new_name(self) -> str:
        """Return a name for a task, the same whenever the same model is built."""
        return self._names.setdefault(object(), f"task {len(self._names)}")

    def name_of(self, op: Any, constants: dict[int, Array]) -> str:
        """Return one name for all nodes that apply this Op to these constants."""
        key = op, tuple(constants), digest("", list(constants.values()))
        return self._names.setdefault(key, f"task {len(self._names)}")

    def map_blocks(
        self, name: str, task: Task, blocks: Sequence[Row], seconds: float, holds_gil: bool
    ) -> list[Row]:
        """Evaluate blocks of a graph that is all PyTensor, sharing them out if the work is long."""
        is_long = seconds > THREADED_SECONDS
        workers = self.workers if is_long else None
        if workers or self.checkpoint:
            return self._map(name, task, blocks, 1, workers, memorise=False)
        threads = min(len(blocks), _free_cores()) if is_long and not holds_gil else 1
        if threads == 1:
            return list(task(blocks))
        with ThreadPoolExecutor(threads) as pool:
            return [result for (result,) in pool.map(task, ([block] for block in blocks))]

    def map_calls(self, name: str, task: Task, rows: Sequence[Row], vectorized: bool) -> list[Row]:
        """Call the user's code for every row that has not been seen."""
        chunk = (32 if self.workers else len(rows)) if vectorized else None
        return self._map(name, task, rows, chunk, self.workers, memorise=True)

    def remember(self, name: str, row: Row, result: Row) -> bool:
        """Take note of a result that was found elsewhere; say whether it was news."""
        key = digest(name, row)
        is_news = key not in self._memory
        self._memorise(key, result)
        return is_news

    def _map(
        self,
        name: str,
        task: Task,
        rows: Sequence[Row],
        chunk: int | None,
        workers: Workers | None,
        memorise: bool,
    ) -> list[Row]:
        keys = [digest(name, row) for row in rows]
        found = {} if self.forgetful else {key: self._recall(key) for key in keys}
        missing = list({key: i for i, key in enumerate(keys) if found.get(key) is None}.values())
        try:
            for position, result in _run(name, task, [rows[i] for i in missing], chunk, workers):
                key = keys[missing[position]]
                found[key] = result
                if memorise and not self.forgetful:
                    self._memorise(key, result)
                if self.checkpoint and not self.forgetful:
                    self.checkpoint.put(key, result)
        except CallFailed as failure:
            failure.rows = [missing[position] for position in failure.rows]
            if not memorise:
                raise failure.error from None
            raise
        finally:
            if self.checkpoint:
                self.checkpoint.commit()
        return [found[key] for key in keys]  # type: ignore[misc]

    def _recall(self, key: bytes) -> Row | None:
        result = self._memory.get(key)
        return self.checkpoint.get(key) if result is None and self.checkpoint else result

    def _memorise(self, key: bytes, result: Row) -> None:
        self._memory[key] = result
        self._bytes += _footprint(result)
        while self._bytes > MEMORY_BYTES and len(self._memory) > 1:
            self._bytes -= _footprint(self._memory.popitem(last=False)[1])


def _run(
    name: str, task: Task, rows: Sequence[Row], chunk: int | None, workers: Workers | None
) -> Iterator[tuple[int, Row]]:
    if workers and workers.is_usable():
        yield from workers.map(name, task, rows, chunk)
        return
    for start in range(0, len(rows), chunk or 1):
        yield from enumerate(run_chunk(task, rows, start, chunk or 1), start)


def _footprint(result: Row) -> int:
    return 400 + sum(array.nbytes for array in result)


def _free_cores() -> int:
    """Return how many threads to use: one inside PyMC's workers, which share the cores."""
    if multiprocessing.current_process().daemon:
        return 1
    return min(8, os.cpu_count() or 1)
