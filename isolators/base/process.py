"""What each of gpuexec's programs does first and last."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any, NoReturn

_NEW_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def begin() -> None:
    # With 0, 1 or 2 closed, the next file opened would take its place and reach the task.
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


@contextmanager
def starting_up() -> Iterator[None]:
    """Speeds up the block in which a program imports most of its code. That makes no garbage to collect."""
    gc.disable()
    # Two modules would double the time that msgspec takes to import. It wants typing_extensions only for
    # older Pythons, and uuid, which it imports, asks platform only for the system's name.
    stand_ins: dict[str, Any] = {
        "typing_extensions": None,
        "platform": SimpleNamespace(system=lambda: "Linux"),
    }
    hidden = stand_ins.keys() - sys.modules.keys()
    sys.modules.update({name: stand_ins[name] for name in hidden})
    try:
        import msgspec  # noqa: F401
    finally:
        for name in hidden:
            del sys.modules[name]
    try:
        yield
    finally:
        gc.freeze()
        # More is imported later, so the collector is made to wait until there is something to collect.
        gc.set_threshold(_NEW_OBJECTS_BETWEEN_COLLECTIONS)
        gc.enable()


def end(code: int) -> NoReturn:
    """Exits without taking the interpreter apart, which would add a tenth to the time of a launch."""
    for stream in sys.stdout, sys.stderr:
        if stream:
            with suppress(OSError, ValueError):
                stream.flush()
    os._exit(code)
