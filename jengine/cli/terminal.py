"""Write to a terminal, with the control characters of users' text escaped."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

# Control characters but for tab and newline, and the marks that reorder text.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str) -> None:
    """Write to standard error, above the progress bar. A closed pipe or a full disk must not end a run."""
    with contextlib.suppress(OSError):
        tqdm.write(plain(text), file=sys.stderr)


def drop_unwritable_output() -> None:
    """Python would fail to flush it at exit, and then replace the exit status with 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = "warning: " if record.levelno >= logging.WARNING else ""
        say(level + record.getMessage())


@contextlib.contextmanager
def without_orbax_tracebacks() -> Iterator[None]:
    """A failed save is reported as one error. Orbax's threads would add a traceback for each write that it stopped."""

    def wanted(record: logging.LogRecord) -> bool:
        return not (record.exc_info and "orbax" in record.pathname)

    def report(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            hook(unraisable)

    logger = logging.getLogger("absl")
    hook = sys.unraisablehook
    logger.addFilter(wanted)
    sys.unraisablehook = report
    try:
        yield
    finally:
        logger.removeFilter(wanted)
        sys.unraisablehook = hook
