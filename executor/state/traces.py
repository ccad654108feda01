"""What a task did over time, as lines of JSON beside its summary: its samples, and its processes' runs.

The supervisor writes a line only when it is awake anyway. Each file is thinned as it grows.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec import Struct

from isolators.base import storage

SAMPLES, RUNS = "samples.jsonl", "runs.jsonl"
MOST_LINES = 1024

_KEPT_NEWEST, _KEPT_OLDER, _KEPT_RUNS = 360, 360, 256

T = TypeVar("T")


class GpuPoint(Struct, array_like=True):
    """One GPU at one moment, and its totals until then."""

    utilization: int | None = None
    memory: int | None = None
    busy_seconds: float | None = None
    peak_memory: int | None = None
    part: float = 1.0
    unmeasured_seconds: float = 0.0


class Point(Struct, array_like=True):
    """A task at one moment. It has the totals so far, so dropping earlier points loses none of them."""

    seconds: float
    """The time since the container came up, by a clock that is never set."""
    at: float
    interval: float
    """The seconds until the next point is due."""
    cpu_seconds: float | None
    memory: int | None
    peak_memory: int | None
    quiet_seconds: float
    """For how long every GPU has been under the idle threshold."""
    gpus: list[GpuPoint]


class RunEvent(Struct, array_like=True):
    """The start of one run of a process, or with `ending` its end."""

    at: float
    process: str
    run: int
    exit_code: int | None = None
    ending: str | None = None
    was_stopped: bool | None = None
    """Whether the task was being stopped when the run ended. Earlier releases did not record this."""


def newest(lines: list[bytes]) -> list[bytes]:
    """Keeps each process's newest runs, whole. The processes share the room, so none crowds out another."""
    events = [(event, line) for line in lines if (event := _decode(line, RunEvent))]
    latest = {event.process: event.run for event, _ in events}
    kept = max(_KEPT_RUNS // max(sum(run > 0 for run in latest.values()), 1), 1)
    return [line for event, line in events if event.run > latest[event.process] - kept]


def spread(lines: list[bytes]) -> list[bytes]:
    """Keeps the newest points, and older ones that are evenly spaced over the task's life."""
    older = [(point.seconds, line) for line in lines[:-_KEPT_NEWEST] if (point := _decode(line, Point))]
    step = (older[-1][0] if older else 0) / _KEPT_OLDER or 1
    first_of_each = {seconds // step: line for seconds, line in reversed(older)}
    return [*reversed(first_of_each.values()), *lines[-_KEPT_NEWEST:]]


class TraceFile:
    """Appends to one trace, and thins it. A line that cannot be written is dropped, and the task goes on."""

    def __init__(self, path: str, thin: Callable[[list[bytes]], list[bytes]]) -> None:
        self._path, self._thin, self._count = path, thin, 0

    def add(self, item: Point | RunEvent) -> None:
        with suppress(OSError):
            with open(self._path, "ab") as file:
                file.write(msgspec.json.encode(item) + b"\n")
            self._count += 1
            if self._count >= MOST_LINES:
                with open(self._path, "rb") as lines:
                    kept = self._thin(lines.readlines())
                # A task of very many processes keeps more lines than that, and must not thin at each one.
                self._count = min(len(kept), MOST_LINES * 3 // 4)
                storage.write_atomically(self._path, b"".join(kept))


def _decode(line: bytes, kind: type[T]) -> T | None:
    with suppress(ValueError):
        return msgspec.json.decode(line, type=kind)
    return None


def _read(path: str, kind: type[T], last_bytes: int | None = None) -> list[T]:
    with suppress(OSError), open(path, "rb") as file:
        file.seek(max(file.seek(0, 2) - last_bytes, 0) if last_bytes else 0)
        return [item for line in file if (item := _decode(line, kind)) is not None]
    return []


def points(folder: str) -> list[Point]:
    return _read(f"{folder}/{SAMPLES}", Point)


def last_point(folder: str) -> Point | None:
    return next(reversed(_read(f"{folder}/{SAMPLES}", Point, 8192)), None)


def run_events(folder: str) -> list[RunEvent]:
    return _read(f"{folder}/{RUNS}", RunEvent)
