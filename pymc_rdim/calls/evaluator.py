"""Where evaluations run and what is remembered of them."""

import hashlib
import multiprocessing
import os
import time
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from pymc_rdim.calls.checkpoint import Checkpoint
from pymc_rdim.calls.spot_checks import Call, agree, nbytes, sketch, spot_checks
from pymc_rdim.calls.tasks import CallFailed, Row, Task, run_chunk
from pymc_rdim.calls.workers import Workers, WorkersFailed
from pymc_rdim.deadline import stop_if_late
from pymc_rdim.numerics import Array

MEMORY_BYTES = 2**28  # Results of the user's code are forgotten, oldest first, past this.
THREADED_SECONDS = 0.004  # Shorter batches do not repay starting threads, or a trip to a worker.
MOST_THREADS = 8
WORKERS_CHUNK = 32  # The rows in one call to a vectorised function, when workers share a batch.
CALL_OVERHEAD_BYTES = 700  # What Python needs to remember a call, beyond its numbers.


class NotStored(BaseException):
    """`Evaluator.replaying` needed a call. As no fault of the model, it passes every handler."""


def digest(name: str, arrays: Sequence[Array]) -> bytes:
    """Return a key for a list of arrays."""
    hasher = hashlib.sha256(name.encode())
    for array in map(np.asarray, arrays):
        hasher.update(f"{array.dtype.str}{array.shape}".encode())
        hasher.update(array.tobytes())
    return hasher.digest()[:16]


class Evaluator:
    """Runs tasks here or on an executor, and never the user's code twice for one row.

    Parameters
    ----------
    executor : concurrent.futures.Executor, optional

    Attributes
    ----------
    functions : dict
        The user's code by name, each as a task and whether that takes whole batches.
    checkpoint : Checkpoint or None
        Where results are also stored, and looked up first.
    stored : set of str
        The functions for which that is so: those that were checked against it.
    forgetful : bool
        While true, the user's code runs even for a row that is remembered.
    """

    def __init__(self, executor: Executor | None = None) -> None:
        self.workers = None if executor is None else Workers(executor)
        self.functions: dict[str, tuple[Task, bool]] = {}
        self.checkpoint: Checkpoint | None = None
        self.stored: set[str] = set()
        self.forgetful = self.is_replaying = False
        self._names: dict[Hashable, str] = {}
        self._counts = Counter[str]()
        self._memory: OrderedDict[bytes, tuple[str, Call]] = OrderedDict()
        self._spot_checks: dict[str, list[Call]] = {}
        self._bytes = 0

    def __getstate__(self) -> dict[str, Any]:
        # Functions travel with the programs that call them, so that a worker gets each once.
        kept = {
            "_counts": self._counts,
            "_spot_checks": self._spot_checks or self._chosen_spot_checks(),
        }
        return Evaluator().__dict__ | kept

    def new_name(self, kind: str = "task") -> str:
        """Return a name for a task, the same whenever the same model is built."""
        self._counts[kind] += 1
        return f"{kind} {self._counts[kind]}"

    def name_of(self, function: Hashable, constants: dict[int, Array]) -> str:
        """Return one name for all nodes that apply this function to these constants."""
        kind = digest(str(list(constants)), list(constants.values())).hex()[:12]
        if (function, kind) not in self._names:
            self._names[function, kind] = self.new_name(kind)
        return self._names[function, kind]

    def map_blocks(
        self, name: str, task: Task, blocks: Sequence[Row], seconds: float, holds_gil: bool
    ) -> list[Row]:
        """Evaluate blocks of a graph that is all PyTensor, sharing them out if the work is long."""
        is_long = seconds > THREADED_SECONDS
        if is_long and self.workers:
            try:
                return self._run_all(name, task, blocks, 1)
            except CallFailed as failure:
                raise failure.error from None
        threads = min(len(blocks), _free_cores()) if is_long and not holds_gil else 1
        if threads == 1:
            return list(task(blocks))
        with ThreadPoolExecutor(threads) as pool:
            return [result for (result,) in pool.map(task, ([block] for block in blocks))]

    def map_calls(self, name: str, rows: Sequence[Row]) -> list[Row]:
        """Call one of `functions` for every row that has not been seen."""
        keys = [digest(name, row) for row in rows]
        store = self.checkpoint if name in self.stored and not self.forgetful else None
        found = {} if self.forgetful else self._recalled(name, keys, rows, store)
        missing = list({key: i for i, key in enumerate(keys) if key not in found}.values())
        if missing and self.is_replaying:
            raise NotStored
        try:
            found |= self._called(name, {keys[i]: rows[i] for i in missing}, store)
        except CallFailed as failure:
            failure.rows = [missing[position] for position in failure.rows]
            raise
        return [found[key] for key in keys]

    def _recalled(
        self, name: str, keys: list[bytes], rows: Sequence[Row], store: Checkpoint | None
    ) -> dict[bytes, Row]:
        """Return the results that are in memory or in the checkpoint."""
        found = {}
        with _blameless():
            for key, row in dict(zip(keys, rows, strict=True)).items():
                if key in self._memory:
                    found[key] = self._memory[key][1].result
                elif store and (result := store.get_call(key, name, row)) is not None:
                    found[key] = result
        return found

    def _called(
        self, name: str, rows: dict[bytes, Row], store: Checkpoint | None
    ) -> dict[bytes, Row]:
        """Make the calls, and keep each as soon as it ends."""
        keys, found = list(rows), {}
        for start, results, seconds in self._run(name, *self._job(name, list(rows.values()))):
            for key, result in zip(keys[start : start + len(results)], results, strict=True):
                found[key], call = result, Call([np.array(v) for v in rows[key]], result)
                if not self.forgetful:
                    self._memorise(key, name, call)
                if store:
                    with _blameless():
                        store.put_call(key, name, call, seconds / len(results))
            stop_if_late()
        if store and rows:
            with _blameless():
                store.commit()
        return found

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Raise `NotStored` in place of calling the user's code."""
        self.is_replaying = True
        try:
            yield
        finally:
            self.is_replaying = False

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """Be `forgetful`."""
        self.forgetful = True
        try:
            yield
        finally:
            self.forgetful = False

    def changed_functions(self, earlier: Mapping[str, Sequence[Call]]) -> set[str]:
        """Make each function's earlier calls again, and name those with any other result."""
        changed = set()
        for name in (name for name in self.functions if name in earlier):
            job = self._job(name, [call.arguments for call in earlier[name]])
            pairs = zip(self._run_all(name, *job), earlier[name], strict=True)
            if not all(agree(sketch(result), call.result) for result, call in pairs):
                changed.add(name)
        return changed

    def start_afresh(self) -> bool:
        """Forget every call. Say whether the functions still do what they did at first."""
        self._spot_checks = self._spot_checks or self._chosen_spot_checks()
        self._memory, self._bytes = OrderedDict(), 0
        if self.workers:
            self.workers.forget()
        try:
            return not self.changed_functions(self._spot_checks)
        except CallFailed:
            return False
        except WorkersFailed as failure:
            raise failure.__cause__ from None  # type: ignore[misc]

    def _chosen_spot_checks(self) -> dict[str, list[Call]]:
        calls: dict[str, list[Call]] = {}
        for name, call in self._memory.values():
            calls.setdefault(name, []).append(Call(call.arguments, sketch(call.result)))
        return {name: spot_checks(made) for name, made in calls.items()}

    def _job(self, name: str, rows: Sequence[Row]) -> tuple[Task, Sequence[Row], int | None]:
        task, vectorized = self.functions[name]
        chunk = WORKERS_CHUNK if self.workers else max(len(rows), 1)
        return task, rows, chunk if vectorized else None

    def _run(
        self, name: str, task: Task, rows: Sequence[Row], chunk: int | None
    ) -> Iterator[tuple[int, Sequence[Row], float]]:
        if self.workers and self.workers.is_usable():
            yield from self.workers.map(name, task, rows, chunk)
            return
        for start in range(0, len(rows), chunk or 1):
            began = time.perf_counter()
            yield start, run_chunk(task, rows, start, chunk or 1), time.perf_counter() - began

    def _run_all(self, name: str, task: Task, rows: Sequence[Row], chunk: int | None) -> list[Row]:
        chunks = {start: results for start, results, _ in self._run(name, task, rows, chunk)}
        return [result for start in sorted(chunks) for result in chunks[start]]

    def _memorise(self, key: bytes, name: str, call: Call) -> None:
        self._memory[key] = name, call
        self._bytes += _footprint(call)
        while self._bytes > MEMORY_BYTES and len(self._memory) > 1:
            self._bytes -= _footprint(self._memory.popitem(last=False)[1][1])


@contextmanager
def _blameless() -> Iterator[None]:
    """Keep a fault of the checkpoint from being taken for the model's."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise WorkersFailed from error


def _footprint(call: Call) -> int:
    return CALL_OVERHEAD_BYTES + nbytes(call.arguments) + nbytes(call.result)


def _free_cores() -> int:
    """Return how many threads to use: one inside PyMC's workers, which share the cores."""
    if multiprocessing.current_process().daemon:
        return 1
    return min(MOST_THREADS, os.cpu_count() or 1)
