"""What each of gpuexec's programs does first and last."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn


def begin() -> None:
    # With 0, 1 or 2 closed, the next file opened would take its place and reach the task.
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


@contextmanager
def starting_up() -> Iterator[None]:
    """Speeds up the block in which a program imports most of its code. That makes no garbage to collect."""
    gc.disable()
    # If typing_extensions is installed, msgspec imports it for older Pythons' sake, and takes twice as long.
    if is_hidden := "typing_extensions" not in sys.modules:
        sys.modules["typing_extensions"] = None  # type: ignore[assignment]
    try:
        import msgspec  # noqa: F401
    finally:
        if is_hidden:
            del sys.modules["typing_extensions"]
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def end(code: int) -> NoReturn:
    """Exits without taking the interpreter apart, which would add a tenth to the time of a launch."""
    for stream in sys.stdout, sys.stderr:
        if stream:
            with suppress(OSError, ValueError):
                stream.flush()
    os._exit(code)
