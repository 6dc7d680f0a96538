"""The user's ``max_seconds``: the one thing by which a clock may change what a run does."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

HURRIED_SHARE = 0.5  # Of the time allowed. Past it, a fit takes the first sound envelope.

_limits: ContextVar[tuple[float, float]] = ContextVar("limits", default=(math.inf, math.inf))


class OutOfTime(BaseException):
    """The deadline has passed. Like an interrupt, it is nobody's fault, so no fallback takes it."""


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """Set a deadline for the work in this context."""
    now = time.monotonic()
    token = _limits.set((now + HURRIED_SHARE * seconds, now + seconds))
    try:
        yield
    finally:
        _limits.reset(token)


def is_hurried() -> bool:
    """Say whether to leave out work that would only make the chain quicker."""
    return time.monotonic() > _limits.get()[0]


def stop_if_late() -> None:
    """Raise `OutOfTime` once the deadline has passed."""
    if time.monotonic() > _limits.get()[1]:
        raise OutOfTime
