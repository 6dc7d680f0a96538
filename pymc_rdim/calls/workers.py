"""Tasks on a ``concurrent.futures.Executor``, with each task sent to a worker once."""

import os
import pickle
import tempfile
import threading
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import cloudpickle
from pytensor.compile.ops import FromFunctionOp

from pymc_rdim.numerics import Array

Row = Sequence[Array]
Task = Callable[[Sequence[Row]], Sequence[Row]]

# Calls travel together, as a task costs a scheduler such as Dask's some milliseconds.
SHORTEST_CHUNK_SECONDS, LONGEST_CHUNK_SECONDS = 0.02, 0.2

_installed: OrderedDict[str, Task] = OrderedDict()
_installing = threading.Lock()


class CallFailed(Exception):
    """The user's code raised ``error`` at one of ``rows``."""

    batch_size = 0

    def __init__(self, error: BaseException, rows: list[int]) -> None:
        super().__init__(error, rows)
        self.error, self.rows = error, rows


class WorkersFailed(Exception):
    """The executor itself failed, so no point is to blame and none is tried again."""


def run_chunk(task: Task, rows: Sequence[Row], start: int, size: int) -> Sequence[Row]:
    """Run the task on a run of rows; a failure names the row, where one fails alone."""
    chunk = rows[start : start + size]
    try:
        return task(chunk)
    except Exception as error:
        if len(chunk) > 1:
            run_chunk(task, rows, start, len(chunk) // 2)
            run_chunk(task, rows, start + len(chunk) // 2, len(chunk) - len(chunk) // 2)
        raise CallFailed(error, list(range(start, start + len(chunk)))) from error


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # These Ops pickle by name, which fails for a function that is not importable.
        if isinstance(obj, FromFunctionOp):
            return object.__new__, (type(obj),), obj.__dict__
        return super().reducer_override(obj)


def _work(path: str, payload: bytes | None, rows: Sequence[Row], together: bool) -> Any:
    """Run on a worker. Return None if it has never seen the task and cannot read it."""
    with _installing:
        if path not in _installed:
            if payload is None and not os.path.exists(path):
                return None
            _installed[path] = pickle.loads(payload or Path(path).read_bytes())
            if len(_installed) > 16:
                _installed.popitem(last=False)
        task = _installed[path]
    return _timed(task, rows, together)


def _timed(task: Task, rows: Sequence[Row], together: bool) -> tuple[list[Row], float]:
    began, size = time.perf_counter(), len(rows) if together else 1
    results = [r for start in range(0, len(rows), size) for r in run_chunk(task, rows, start, size)]
    return results, (time.perf_counter() - began) / len(rows)


def _chunks(count: int, size: int | None, seconds: float, workers: int) -> dict[int, int]:
    """Return each chunk's stop by its start. They shrink, so that the workers end together."""
    rate = 1 / max(seconds, 1e-6)
    least = max(1, min(SHORTEST_CHUNK_SECONDS * rate, count / 32))
    stops, start = {}, 0
    while start < count:
        guided = max(least, min(LONGEST_CHUNK_SECONDS * rate, (count - start) / (1.5 * workers)))
        stops[start] = min(count, start + (size or round(guided)))
        start = stops[start]
    return stops


class Workers:
    """Maps tasks over an executor.

    Workers on this machine read a task from a temporary file. Others are sent it when they ask.
    """

    def __init__(self, executor: Executor) -> None:
        if not hasattr(executor, "submit") or hasattr(executor, "get_executor"):
            raise TypeError(
                f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}. "
                "For Dask, pass client.get_executor()."
            )
        self._executor, self._owner = executor, os.getpid()
        self._folder = tempfile.TemporaryDirectory(prefix="pymc_rdim-")
        self._paths: dict[str, str] = {}
        self._payloads: dict[str, Any] = {}
        self._seconds: dict[str, float] = {}
        # Dask's executor has a client, which can leave a task with every remote worker.
        self._client = getattr(executor, "_client", None)

    def is_usable(self) -> bool:
        """Say whether this is the process that owns the executor, and not a fork of it."""
        return os.getpid() == self._owner

    def map(
        self, name: str, task: Task, rows: Sequence[Row], chunk: int | None
    ) -> Iterator[tuple[int, Row]]:
        """Yield ``(index, result)`` as rows finish. Without ``chunk``, rows are independent."""
        # Other executors do not tell their size, and their tasks are cheap.
        workers = sum(self._client.nthreads().values()) if self._client else 256
        stops = _chunks(len(rows), chunk, self._seconds.get(name, 1.0), max(workers, 1))
        done: SimpleQueue[Future[Any]] = SimpleQueue()
        pending: dict[Future[Any], tuple[int, int]] = {}
        # Chunks that met a worker without the task wait while one of them delivers it.
        waiting: list[int] = []
        courier, deliveries = None, 0

        def submit(starts: list[int], payload: Any = None) -> None:
            chunks = [rows[start : stops[start]] for start in starts]
            futures = self._submit(name, task, payload, chunks, chunk is not None)
            for start, future in zip(starts, futures, strict=True):
                pending[future] = start, deliveries
                future.add_done_callback(done.put)

        try:
            submit(list(stops))
            while pending:
                future = done.get()
                start, delivered_before = pending.pop(future)
                try:
                    outcome = future.result()
                except CallFailed as failure:
                    failure.rows = [start + row for row in failure.rows]
                    raise
                if outcome is None and delivered_before < deliveries:
                    submit([start])
                elif outcome is None and courier is None:
                    submit([courier := start], self._payload(name))
                elif outcome is None:
                    waiting.append(start)
                elif start == courier:
                    courier, deliveries = None, deliveries + 1
                    submit(waiting)
                    waiting.clear()
                if outcome is None:
                    continue
                self._seconds[name] = 0.8 * self._seconds.get(name, outcome[1]) + 0.2 * outcome[1]
                yield from enumerate(outcome[0], start)
        except CallFailed:
            raise
        except Exception as error:
            raise WorkersFailed from error
        finally:
            for future in pending:
                future.cancel()

    def _submit(
        self, name: str, task: Task, payload: Any, chunks: list[Sequence[Row]], together: bool
    ) -> list[Future[Any]]:
        executor: Any = self._executor
        if isinstance(executor, ThreadPoolExecutor):
            return [executor.submit(_timed, task, rows, together) for rows in chunks]
        path = self._path(name, task)
        if self._client is None:
            return [executor.submit(_work, path, payload, rows, together) for rows in chunks]
        # Dask's scheduler takes one graph of many tasks in a third of the time of many graphs.
        columns = zip(*((path, payload, rows, together) for rows in chunks), strict=True)
        options = executor._kwargs | {"pure": False}
        futures = self._client.map(_work, *columns, **options) if chunks else []
        return [executor._wrap_future(future) for future in futures]

    def _path(self, name: str, task: Task) -> str:
        if name not in self._paths:
            path = Path(self._folder.name, uuid.uuid4().hex)
            with path.open("wb") as file:
                _Pickler(file).dump(task)
            self._paths[name] = str(path)
        return self._paths[name]

    def _payload(self, name: str) -> Any:
        if name not in self._payloads:
            payload = Path(self._paths[name]).read_bytes()
            self._payloads[name] = (
                self._client.scatter(payload, broadcast=True) if self._client else payload
            )
        return self._payloads[name]
