"""What each of gpuexec's programs does first and last."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

last_steps: list[Callable[[], None]] = []


def begin() -> None:
    # With 0, 1 or 2 closed, the next file opened would take its place and reach the task.
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def end(code: int) -> NoReturn:
    """Skips taking the interpreter apart, which a caller would wait a tenth of a launch for."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError, ValueError):
            stream.flush()
    for last_step in last_steps:
        last_step()
    os._exit(code)
