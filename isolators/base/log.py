"""gpuexec's own messages. They go to standard error and to a log file, never into a task's output.

Importing the standard `logging` would cost every task a twentieth of its launch.
"""

import os
import select
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from isolators.errors import printable

DEBUG, INFO, WARNING, ERROR = range(4)

_NAMES = "DEBUG", "INFO", "WARNING", "ERROR"
_READER_MILLISECONDS = 1000


def encoded(line: str) -> bytes:
    return f"{line}\n".encode(errors="backslashreplace")


def _write(fd: int, line: str) -> None:
    # A full disk or a closed terminal is no reason to fail a task.
    with suppress(OSError):
        os.write(fd, encoded(line))


class _Impatient:
    """Writes to standard error, but waits for its reader only once, and drops what finds no room."""

    def __init__(self) -> None:
        self._milliseconds = _READER_MILLISECONDS

    def __call__(self, line: str) -> None:
        data, room = encoded(line), select.poll()
        room.register(2, select.POLLOUT)
        with suppress(OSError):
            while data and room.poll(self._milliseconds):
                data = data[os.write(2, data[: select.PIPE_BUF]) :]
        self._milliseconds = 0 if data else _READER_MILLISECONDS


class _Sinks:
    """Where this process's messages go. Only the functions below change it."""

    def __init__(self) -> None:
        self.shown_from = WARNING
        self.show: Callable[[str], None] = partial(_write, 2)
        self.files: list[int] = []


_sinks = _Sinks()


def show_from(level: int) -> None:
    """Sets the lowest level that is shown on standard error. Lesser messages go to the log file alone."""
    _sinks.shown_from = level


@contextmanager
def shown_by(show: Callable[[str], None]) -> Iterator[None]:
    """During the block, `show` gets each line that would have gone to standard error."""
    earlier, _sinks.show = _sinks.show, show
    try:
        yield
    finally:
        _sinks.show = earlier


def never_block() -> None:
    """From now on a message is dropped if standard error's reader has stopped. The log file still has it."""
    _sinks.show = _Impatient()


def add_file(path: str, *, must_be_new: bool = False) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK | (os.O_EXCL if must_be_new else 0)
    _sinks.files.append(os.open(path, flags, 0o666))


def descriptors() -> Sequence[int]:
    """Returns the log files' descriptors, which a forked child must keep open."""
    return tuple(_sinks.files)


def at(level: int, template: str, *values: object) -> None:
    text, now = printable(template % values if values else template), time.time()
    for fd in _sinks.files:
        stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(now))
        _write(fd, f"{stamp},{int(now % 1 * 1000):03} {_NAMES[level]} {text}")
    if level >= _sinks.shown_from:
        _sinks.show(f"gpuexec: warning: {text}" if level == WARNING else f"gpuexec: {text}")


debug, info, warning, error = (partial(at, level) for level in (DEBUG, INFO, WARNING, ERROR))


def trace(doing: str, unexpected: BaseException) -> None:
    import traceback

    debug("cannot %s\n%s", doing, "".join(traceback.format_exception(unexpected)).rstrip())
