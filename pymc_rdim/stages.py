"""Which stage a fit is in, for whoever shows its progress."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[str], None]] = ContextVar("listener", default=lambda stage: None)


def announce(stage: str) -> None:
    """Say that a stage has begun."""
    _listener.get()(stage)


@contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    """Pass the stages that begin in this context to a function."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
