"""gpuexec's own messages. They go to standard error, and never mix into a task's output."""

import logging
import os
import sys

from isolators.errors import printable

log = logging.getLogger("gpuexec")


class _ForPeople(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        kind = "warning: " if record.levelno == logging.WARNING else ""
        trace = f"\n{self.formatException(record.exc_info)}" if record.exc_info else ""
        return printable(f"gpuexec: {kind}{record.getMessage()}{trace}")


class _Stamped(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def set_up(*, verbose: bool = False) -> None:
    # With 0, 1 or 2 closed, the next file opened would take its place and reach the task.
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    logging.raiseExceptions = False
    log.setLevel(logging.DEBUG)
    terminal = logging.StreamHandler(sys.stderr)
    terminal.setFormatter(_ForPeople())
    terminal.setLevel(logging.DEBUG if verbose else logging.WARNING)
    log.handlers = [terminal]


def add_log_file(path: str) -> None:
    file = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(_Stamped("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(file)
