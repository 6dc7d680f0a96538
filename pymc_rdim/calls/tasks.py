"""A task, its failures, and the copies of it that threads and other processes need."""

import io
import pickle
import threading
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Any

import cloudpickle
from pytensor.compile import Function
from pytensor.compile.ops import FromFunctionOp

from pymc_rdim.numerics import Array

Row = Sequence[Array]
Task = Callable[[Sequence[Row]], Sequence[Row]]

# Locks are there to be shared, and loading a class in its own process would redefine it.
_SHARED = (type, type(threading.Lock()), type(threading.RLock()))
_copying = threading.Lock()  # Loading a compiled function compiles it, which threads cannot share.


class CallFailed(Exception):
    """The user's code raised ``error`` at one of ``rows``."""

    batch_size = 0

    def __init__(self, error: BaseException, rows: list[int]) -> None:
        super().__init__(error, rows)
        self.error, self.rows = error, rows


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


class Pickler(cloudpickle.Pickler):
    """Pickles any task, and notes whether it ``holds_compiled`` PyTensor functions."""

    holds_compiled = False

    def reducer_override(self, obj: Any) -> Any:
        """Pickle by value the Ops that would go by name, and fail if it is not importable."""
        self.holds_compiled |= isinstance(obj, Function)
        if isinstance(obj, FromFunctionOp):
            return object.__new__, (type(obj),), obj.__dict__
        return super().reducer_override(obj)


def thread_safe(task: Task) -> Task:
    """Return a task that threads can run at once, though it may keep working values.

    An Op object may keep them, and a compiled function does. Each thread then runs its own copy.
    """
    if not hasattr(task, "is_stateful"):
        return task
    file, shared = io.BytesIO(), {}

    class Dumper(Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            if not isinstance(obj, _SHARED):
                return None
            shared[id(obj)] = obj
            return id(obj)

    class Loader(pickle.Unpickler):
        def persistent_load(self, key: int) -> Any:
            return shared[key]

    dumper, idle = Dumper(file), SimpleQueue[Task]()
    try:
        dumper.dump(task)
    except Exception:
        file.truncate(0)
    if not (task.is_stateful or dumper.holds_compiled):
        return task
    idle.put(task)

    def take() -> Task:
        try:
            return idle.get_nowait()
        except Empty:
            pass
        try:
            with _copying:
                return Loader(io.BytesIO(file.getvalue())).load()
        except Exception:
            # It cannot be copied, so the threads take turns.
            file.truncate(0)
            return idle.get()

    def run(rows: Sequence[Row]) -> Sequence[Row]:
        own = take()
        try:
            return own(rows)
        finally:
            idle.put(own)

    return run
