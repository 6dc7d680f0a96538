"""Going on from a version 1 checkpoint, which is read and never written.

It maps a hash of a task's number and arguments to the result. The tasks include parts of the model,
whose results must not be replayed, and the file does not say which is which. So a number is taken
to be a function's only once a fresh call has given the result that is stored under it.
"""

import hashlib
import io
import logging
from collections import Counter, defaultdict

import numpy as np

from pymc_rdim.calls.checkpoint import Checkpoint
from pymc_rdim.calls.spot_checks import Call, agree
from pymc_rdim.calls.tasks import Row

_log = logging.getLogger("pymc.rdim")

MAX_TASKS = 256
MATCHING_CALLS = 32  # A function's first calls are compared with every task.
REPEAT_ONE_IN = 8


class Continuation(Checkpoint):
    """A version 2 file beside the old one, which it fills from that where it can."""

    def __init__(self, old: Checkpoint) -> None:
        header = {name: old.header[name] for name in ("variables", "seed")}
        super().__init__(old.path.with_name(old.path.name + ".v2"), header)
        self._old, self._used = old, 0
        self._keys = {key for (key,) in old.query("SELECT key FROM results")}
        self._tasks, self._calls = defaultdict[str, set[int]](set), Counter[str]()

    def get_call(self, key: bytes, function: str, arguments: Row) -> Row | None:
        """Return a call's result from either file."""
        result = super().get_call(key, function, arguments)
        # The old file has no arguments to check the function at beforehand. So every failure, and
        # a share of the rest, is made again when the run comes to it.
        if result is not None or key[0] % REPEAT_ONE_IN == 0:
            return result
        for task in self._tasks[function]:
            result = self._old_result(task, arguments)
            if result is not None and all(np.isfinite(array).all() for array in result):
                super().put_call(key, function, Call(arguments, result), 0.0)
                self._used += 1
                return result
        return None

    def put_call(self, key: bytes, function: str, call: Call, seconds: float) -> None:
        """Store a fresh call, and compare it with the old file."""
        self._calls[function] += 1
        known = self._tasks[function]
        is_matching = self._calls[function] <= MATCHING_CALLS
        for task in range(MAX_TASKS) if is_matching else known:
            if (result := self._old_result(task, call.arguments)) is None:
                continue
            if agree(call.result, result):
                known.add(task)
            elif task in known:
                raise self._old.refusal("the function, and so the log density, has changed")
        super().put_call(key, function, call, seconds)

    def close(self) -> None:
        """Release the file, and say how much the old one gave."""
        super().close()
        _log.warning(
            "%s is a version 1 checkpoint: %d of its %d stored results were of use. It is "
            "untouched. This run is recorded in %s, and the same call resumes it.",
            *(self._old.path, self._used, len(self._keys), self.path),
        )

    def _old_result(self, task: int, arguments: Row) -> Row | None:
        text = b"".join([f"task {task}".encode(), *(array.tobytes() for array in arguments)])
        if (key := hashlib.sha256(text).digest()[:16]) not in self._keys:
            return None
        ((blob,),) = self._old.query("SELECT npy FROM results WHERE key = ?", key)
        buffer, arrays = io.BytesIO(blob), []
        while buffer.tell() < len(blob):
            arrays.append(np.load(buffer, allow_pickle=False))
        return arrays
