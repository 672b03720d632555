"""Consoles that print text as it is, and progress on standard error."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from convloom.model.text import printable

_LOG_SECONDS = 20  # between the lines of a log that differ only in their numbers


def plain_console(file: TextIO | None = None) -> Console:
    """A console that reads no text as markup, since names come from models and paths."""
    return Console(file=file, markup=False, emoji=False, highlight=False)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Standard error is looked up each time, since a spinner replaces it.
        print(record.getMessage(), file=sys.stderr)


@contextmanager
def notices_on_stderr() -> Iterator[None]:
    """Shows what the API logs, however else logging is set up."""
    logger = logging.getLogger("convloom")
    handler = _Notices()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def progress_on_stderr(first: str = "") -> Iterator[Callable[[str], None]]:
    """Gives a function that shows a stage: beside a spinner on a terminal, and as a line in a log.

    A terminal shows `first` until then.
    """
    console = plain_console(sys.stderr)
    if console.is_interactive:
        columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        with Progress(*columns, console=console, transient=True, refresh_per_second=4) as spinner:
            task = spinner.add_task(first, total=None)
            yield lambda stage: spinner.update(task, description=printable(stage))
    else:
        yield _logger(console)


def _logger(console: Console) -> Callable[[str], None]:
    """Gives a function that prints a stage, unless one that differs only in its numbers was printed just before."""
    next_due: dict[str, float] = {}

    def log(stage: str) -> None:
        now = time.monotonic()
        wording = re.sub(r"[\d,]+", "", stage)
        if now >= next_due.get(wording, now):
            next_due[wording] = now + _LOG_SECONDS
            console.print(printable(stage), soft_wrap=True)

    return log
