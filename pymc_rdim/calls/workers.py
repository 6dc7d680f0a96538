"""Tasks on a ``concurrent.futures.Executor``, with each task sent to a worker once."""

import hashlib
import io
import logging
import os
import pickle
import socket
import tempfile
import threading
import time
import traceback
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import (
    CancelledError,
    Executor,
    Future,
    InvalidStateError,
    ThreadPoolExecutor,
)
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import cloudpickle

from pymc_rdim.calls.tasks import CallFailed, Pickler, Row, Task, run_chunk, thread_safe

# Calls travel together, as a task costs a scheduler such as Dask's some milliseconds.
SHORTEST_CHUNK_SECONDS, LONGEST_CHUNK_SECONDS = 0.02, 0.2
CACHED_RUNS = 4  # A worker keeps the tasks of this many, each known by its folder.
LEAST_CHUNKS, CHUNKS_PER_WORKER = 32, 1.5  # In a batch, and in what is left of it.
ASSUMED_WORKERS = 8  # Until more have answered.
SHORTEST_CALL_SECONDS = 1e-6
NEWEST_WEIGHT = 0.2  # Of the latest chunk, in the running mean of a call's seconds.

# On a worker: tasks by path, still pickled if they were broadcast and have not yet run.
_installed: OrderedDict[str, Task | bytes] = OrderedDict()
_installing = threading.Lock()


class WorkersFailed(Exception):
    """The executor or the checkpoint failed, so no point is to blame and none is tried again."""


class _PackedError:
    """An exception on its way from a worker. If it cannot travel, its name and text still do."""

    def __init__(self, error: BaseException) -> None:
        self._name, self._text, self._pickled = type(error).__name__, str(error), b""
        self._note = "On the worker:\n" + "".join(traceback.format_exception(error))
        with suppress(Exception):
            self._pickled = cloudpickle.dumps(error)

    def unpack(self) -> BaseException:
        error = type(self._name, (RuntimeError,), {})(self._text)
        with suppress(Exception):
            error = pickle.loads(self._pickled)
        error.add_note(self._note)
        return error


class _Outcome(NamedTuple):
    """A chunk's results, as far as any failure."""

    results: list[Row]
    seconds: float
    worker: tuple[str, int, int]
    error: BaseException | _PackedError | None
    failed_rows: list[int]

    def raise_any_failure(self, start: int) -> None:
        """Raise it with the rows' places in a batch where this chunk begins at ``start``."""
        if self.error is not None:
            error = self.error.unpack() if isinstance(self.error, _PackedError) else self.error
            raise CallFailed(error, [start + row for row in self.failed_rows])


def _timed(task: Task, rows: Sequence[Row], together: bool) -> _Outcome:
    began, size = time.perf_counter(), len(rows) if together else 1
    results: list[Row] = []
    error, failed_rows = None, []
    try:
        for start in range(0, len(rows), size):
            results.extend(run_chunk(task, rows, start, size))
    except CallFailed as failure:
        error, failed_rows = failure.error, failure.rows
    worker = socket.gethostname(), os.getpid(), threading.get_ident()
    return _Outcome(results, time.perf_counter() - began, worker, error, failed_rows)


def _work(path: str, payload: bytes | None, rows: Sequence[Row], together: bool) -> _Outcome | None:
    """Run on a worker. Return None if it has never seen the task and cannot read it."""
    with _installing:
        task = _installed.get(path) or payload
        if task is None and not os.path.exists(path):
            return None
        if not callable(task):
            task = _installed[path] = thread_safe(pickle.loads(task or Path(path).read_bytes()))
            while len({os.path.dirname(known) for known in _installed}) > CACHED_RUNS:
                _installed.popitem(last=False)
    outcome = _timed(task, rows, together)
    if isinstance(outcome.error, BaseException):
        return outcome._replace(error=_PackedError(outcome.error))
    return outcome


def _receive(path: str, payload: bytes) -> None:
    _installed.setdefault(path, payload)


def _broadcast_and_work(path: str, payload: bytes, *args: Any) -> _Outcome | None:
    """Run on one of Dask's workers, which can reach all the others."""
    from distributed import get_client

    get_client().run(_receive, path, payload)
    return _work(path, payload, *args)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drop the traceback that Dask's executor logs if a task is cancelled just as it ends."""
    _, error, trace = record.exc_info or (None, None, None)
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(trace))
    is_cancellation = isinstance(error, CancelledError | InvalidStateError)
    return not (is_cancellation and "distributed.cfexecutor" in modules)


def _chunks(count: int, size: int | None, seconds: float, workers: int) -> dict[int, int]:
    """Return each chunk's stop by its start. They shrink, so that the workers end together."""
    rate = 1 / max(seconds, SHORTEST_CALL_SECONDS)
    least = max(1, min(SHORTEST_CHUNK_SECONDS * rate, count / LEAST_CHUNKS))
    stops, start = {}, 0
    while start < count:
        share = (count - start) / (CHUNKS_PER_WORKER * workers)
        guided = max(least, min(LONGEST_CHUNK_SECONDS * rate, share))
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
        self._is_dask = type(executor).__module__.startswith("distributed.")
        self._folder = tempfile.TemporaryDirectory(prefix="pymc_rdim-")
        self._paths: dict[str, Path] = {}
        self._threaded: dict[str, Task] = {}
        self._seconds: dict[str, float] = {}
        # An executor does not tell its size, so workers are counted as they answer.
        self._seen: set[tuple[str, int, int]] = set()

    def is_usable(self) -> bool:
        """Say whether this is the process that owns the executor, and not a fork of it."""
        return os.getpid() == self._owner

    def forget(self) -> None:
        """Copy each task afresh, as the user's code may have changed."""
        self._paths, self._threaded = {}, {}

    def map(
        self, name: str, task: Task, rows: Sequence[Row], chunk: int | None
    ) -> Iterator[tuple[int, Sequence[Row], float]]:
        """Yield each chunk's first index, results and seconds as it finishes.

        Without ``chunk``, rows are independent.
        """
        workers = max(len(self._seen), ASSUMED_WORKERS)
        stops = _chunks(len(rows), chunk, self._seconds.get(name, 1.0), workers)
        done: SimpleQueue[Future[Any]] = SimpleQueue()
        pending: dict[Future[Any], tuple[int, int]] = {}
        # Chunks that met a worker without the task wait while one of them is sent with it.
        waiting: list[int] = []
        uploading, uploads = None, 0

        def submit(starts: list[int], upload: bool = False) -> None:
            for start in starts:
                future = self._submit(name, task, upload, rows[start : stops[start]], bool(chunk))
                pending[future] = start, uploads
                future.add_done_callback(done.put)

        try:
            submit(list(stops))
            while pending:
                future = done.get()
                start, uploads_before = pending.pop(future)
                outcome: _Outcome | None = future.result()
                if outcome is None:
                    if uploads_before < uploads:
                        submit([start])
                    elif uploading is None:
                        submit([uploading := start], upload=True)
                    else:
                        waiting.append(start)
                    continue
                if start == uploading:
                    uploading, uploads = None, uploads + 1
                    submit(waiting)
                    waiting.clear()
                yield start, outcome.results, outcome.seconds
                outcome.raise_any_failure(start)
                self._note(name, outcome)
        except CallFailed:
            raise
        except Exception as error:
            raise WorkersFailed from error
        finally:
            if pending and self._is_dask:
                # The filter stays, as Dask's event loop logs at some later time.
                logging.getLogger("tornado.application").addFilter(_is_worth_logging)
            for future in pending:
                future.cancel()

    def _note(self, name: str, outcome: _Outcome) -> None:
        """Learn how long a call takes, and how many workers there are."""
        seconds = outcome.seconds / len(outcome.results)
        mean = self._seconds.get(name, seconds)
        self._seconds[name] = mean + NEWEST_WEIGHT * (seconds - mean)
        self._seen.add(outcome.worker)

    def _submit(
        self, name: str, task: Task, upload: bool, rows: Sequence[Row], together: bool
    ) -> Future[Any]:
        executor: Any = self._executor
        if isinstance(executor, ThreadPoolExecutor):
            if name not in self._threaded:
                self._threaded[name] = thread_safe(task)
            return executor.submit(_timed, self._threaded[name], rows, together)
        if name not in self._paths:
            file = io.BytesIO()
            Pickler(file).dump(task)
            # Named by its content, so that a worker loads a task again only if it has changed.
            path = Path(self._folder.name, hashlib.sha256(file.getbuffer()).hexdigest()[:32])
            if not path.exists():
                path.write_bytes(file.getbuffer())
            self._paths[name] = path
        payload = self._paths[name].read_bytes() if upload else None
        arguments = str(self._paths[name]), payload, rows, together
        if not self._is_dask:
            return executor.submit(_work, *arguments)
        # Dask would otherwise hash the arguments, and answer a repeated call from its cache.
        return executor.submit(_broadcast_and_work if upload else _work, *arguments, pure=False)
