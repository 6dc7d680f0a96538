"""One line that says what a long fit is doing, and how long the draws will take."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live

from pymc_rdim.budgets import DEFAULT_DRAWS
from pymc_rdim.model.target import Target
from pymc_rdim.stages import News, listening

_log = logging.getLogger("pymc.rdim")

QUIET_SECONDS = 2.0  # Work that ends sooner shows nothing.
LOG_SECONDS = 30.0  # A file cannot show a live line, so it gets a new one this often.
NOTEBOOK_SECONDS = 0.5
LONG_WAIT = 10.0  # A default run's draws are worth a forecast if they take this long.
UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))


def duration(seconds: float) -> str:
    """Return a time in the largest unit of which it has at least two."""
    name, length = next((unit for unit in UNITS if seconds >= 2 * unit[1]), UNITS[-1])
    return f"{seconds / length:,.0f} {name}"


class _Line:
    def __init__(self, target: Target, title: str) -> None:
        self.news, self._target, self._title = News(), target, title
        self._began, self._before = time.monotonic(), target.evaluations

    def __call__(self) -> str:
        seconds, count = time.monotonic() - self._began, self._target.evaluations - self._before
        line = f"{self._title}: {self.news.stage}, {seconds:,.0f} s, {count:,} evaluations"
        # The user's calls take nearly all the time, and a draw takes at least one.
        least = DEFAULT_DRAWS * seconds / count if self._target.is_opaque and count else 0
        if least > LONG_WAIT and self.news.stage != "done":
            wait = f"Then {DEFAULT_DRAWS:,} draws will take over {duration(least)}."
            return f"{line}\n{wait} max_seconds= sets a limit."
        return line


def _in_notebook(line: _Line, finished: threading.Event) -> None:
    """Rich's live display would need ipywidgets, and leave nothing in a saved notebook."""
    from IPython.display import Pretty, display

    handle = display(Pretty(line()), display_id=True)
    while not finished.wait(NOTEBOOK_SECONDS):
        handle.update(Pretty(line()))
    handle.update(Pretty(line()))


def _in_terminal(line: _Line, finished: threading.Event) -> None:
    console = Console(stderr=True)
    with Live(get_renderable=line, console=console, redirect_stdout=False, redirect_stderr=False):
        finished.wait()


def _in_log(line: _Line, finished: threading.Event, level: int = logging.INFO) -> None:
    _log.log(level, line())
    while not finished.wait(LOG_SECONDS):
        _log.log(level, line())
    _log.log(level, line())


@contextmanager
def progress(target: Target, title: str, shown: bool) -> Iterator[None]:
    """Show the stages that begin in this context, once it has lasted a moment."""
    line, console = _Line(target, title), Console(stderr=True, quiet=not shown)

    def show() -> None:
        if not shown:
            _in_log(line, timer.finished, logging.DEBUG)
        elif console.is_jupyter:
            _in_notebook(line, timer.finished)
        else:
            (_in_terminal if console.is_terminal else _in_log)(line, timer.finished)

    timer = threading.Timer(QUIET_SECONDS, show)
    timer.start()
    try:
        with listening(line.news):
            yield
        line.news.stage = "done"
    finally:
        timer.cancel()
        timer.join()
    if (wait := DEFAULT_DRAWS * (line.news.draw_seconds or 0)) > LONG_WAIT:
        console.print(f"{DEFAULT_DRAWS:,} draws will take about {duration(wait)} on one core.")
