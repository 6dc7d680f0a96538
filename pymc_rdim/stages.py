"""Which stage a fit is in, and what it foresees, for whoever shows its progress."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class News:
    """The latest stage, and the seconds that a draw was timed at. Only a display may read them."""

    stage: str = "starting"
    draw_seconds: float | None = None


_news: ContextVar[News | None] = ContextVar("news", default=None)


def announce(stage: str) -> None:
    """Say that a stage has begun."""
    if news := _news.get():
        news.stage = stage


def foresee(draw_seconds: float) -> None:
    """Say how long each draw will take."""
    if news := _news.get():
        news.draw_seconds = draw_seconds


@contextmanager
def listening(news: News) -> Iterator[None]:
    """Keep this up to date with what is said in the context."""
    token = _news.set(news)
    try:
        yield
    finally:
        _news.reset(token)
