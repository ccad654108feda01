"""What each of gpuexec's programs does first and last."""

import os
import sys
from contextlib import suppress
from typing import NoReturn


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
    os._exit(code)
