"""gpuexec's own messages. They go to standard error and to a log file, never into a task's output.

Importing the standard `logging` would cost every task a twentieth of its launch.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from isolators.errors import printable

DEBUG, INFO, WARNING, ERROR = range(4)

_NAMES = "DEBUG", "INFO", "WARNING", "ERROR"


def _write(fd: int, line: str) -> None:
    # A full disk or a closed terminal is no reason to fail a task.
    with suppress(OSError):
        os.write(fd, f"{line}\n".encode(errors="backslashreplace"))


shown_from = WARNING
show: Callable[[str], None] = partial(_write, 2)
files: list[int] = []


def add_file(path: str) -> None:
    files.append(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666))


def at(level: int, template: str, *values: object) -> None:
    text = printable(template % values if values else template)
    if level >= shown_from:
        show(f"gpuexec: {'warning: ' * (level == WARNING)}{text}")
    now = time.time()
    for fd in files:
        stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(now))
        _write(fd, f"{stamp},{int(now % 1 * 1000):03} {_NAMES[level]} {text}")


debug, info, warning, error = (partial(at, level) for level in (DEBUG, INFO, WARNING, ERROR))


def trace(doing: str, unexpected: BaseException) -> None:
    import traceback

    debug("cannot %s\n%s", doing, "".join(traceback.format_exception(unexpected)).rstrip())
