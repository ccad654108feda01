"""Opens a log of a task of this host, together with its rotated files. `logs` and the observer both read
through this module.

The task can write these folders, so no link is followed and only regular files are opened.
"""

import os
import re
import stat
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import islice
from typing import NamedTuple

from executor.handles.logs.names import Log
from executor.supervisor.logs import open_beneath

CHUNK = 1 << 16
_MOST_OPENED_AT_ONCE = 256
_MOST_TRIES = 100


class Part(NamedTuple):
    """One of a log's files, open for reading."""

    fd: int
    file: os.stat_result
    start: int
    """The task's own output begins at this offset. What comes before it is the Mesos agent's."""


class Opened(NamedTuple):
    """Consecutive files of a log, oldest first."""

    parts: list[Part]
    has_newer: bool
    """The log has newer files than these, which could not all be open at once."""


def _open_file(folder: int, name: str, number: int) -> int | None:
    """Opens the file that has been rotated `number` times, if that is a regular file."""
    try:
        handle = os.open(f"{name}.{number}" if number else name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    except FileNotFoundError:
        return None
    try:
        is_regular = stat.S_ISREG(os.fstat(handle).st_mode)
        return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY) if is_regular else None
    finally:
        os.close(handle)


def _numbers(folder: int, name: str) -> list[int]:
    """Returns the suffixes to try, newest first. A rotation moves files in that direction, so none can slip
    past. Each suffix comes with its neighbours, to which a rotation may be moving the file."""
    found = (re.fullmatch(rf"{re.escape(name)}\.([0-9]{{1,9}})", entry) for entry in os.listdir(folder))
    return sorted({0, 1, *(int(match[1]) + step for match in found if match for step in (-1, 0, 1))} - {-1})


def _walk(folder: int, name: str, own_start: int) -> Generator[tuple[int, Part], None, None]:
    """Yields each file once with its suffix, newest first. A file is closed when the next is asked for.

    The walk keeps one file ahead, because only the oldest can begin with what the agent wrote."""
    held: list[tuple[int, Part]] = []
    seen = set[int]()
    try:
        for number in _numbers(folder, name):
            fd = _open_file(folder, name, number)
            if fd is None:
                continue
            file = os.fstat(fd)
            if file.st_ino in seen:
                os.close(fd)
                continue
            seen.add(file.st_ino)
            held.append((number, Part(fd, file, 0)))
            if len(held) > 1:
                yield held[0]
                os.close(held.pop(0)[1].fd)
        for number, oldest in held:
            yield number, oldest._replace(start=own_start if own_start <= oldest.file.st_size else 0)
    finally:
        for _, part in held:
            os.close(part.fd)


def _is_still_at(folder: int, name: str, number: int, file: os.stat_result) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.lstat(f"{name}.{number}" if number else name, dir_fd=folder), file)
    return False


def _close_all(parts: deque[Part]) -> None:
    while parts:
        os.close(parts.pop().fd)


def start_of_last(lines: int, read: Callable[[int, int], bytes], low: int, high: int) -> tuple[int, int]:
    """Finds where the last `lines` lines before the offset `high` begin, looking no further back than `low`.

    Returns that offset, and how many lines are lacking. `read` takes a length and an offset."""
    while high > low:
        start = max(high - CHUNK, low)
        data = read(high - start, start)
        if (count := data.count(b"\n")) >= lines:
            return start + len(data.rsplit(b"\n", lines)[0]) + 1, 0
        lines, high = lines - count, start
    return low, lines


class LogReader:
    """Opens the logs in one task's folder. A log that does not exist has no files."""

    def __init__(self, top: int, output_offsets: Mapping[str, int]) -> None:
        """`top` is the task's folder, and `output_offsets` says where the task's own output begins in the
        logs that lie directly in it."""
        self._top, self._output_offsets = top, output_offsets

    def _folder(self, log: Log, stack: ExitStack) -> int | None:
        try:
            folder = open_beneath(self._top, log.folders)
        except (FileNotFoundError, NotADirectoryError):
            return None
        stack.callback(os.close, folder)
        return folder

    def _walk(self, folder: int, log: Log) -> closing[Generator[tuple[int, Part], None, None]]:
        return closing(_walk(folder, log.name, 0 if log.folders else self._output_offsets.get(log.name, 0)))

    @contextmanager
    def newest_first(self, log: Log) -> Iterator[Iterator[Part]]:
        """Goes back through any number of files. Each is open only until the next is asked for."""
        with ExitStack() as stack:
            folder = self._folder(log, stack)
            files = () if folder is None else stack.enter_context(self._walk(folder, log))
            yield (part for _, part in files)

    @contextmanager
    def opened(
        self, log: Log, *, since: os.stat_result | None = None, most: int | None = None
    ) -> Iterator[Opened]:
        """Opens the log's files together, in an order that holds even if a rotation is under way.

        It goes back as far as the file `since`, and no further than the newest `most`."""
        parts, has_newer = deque[Part](), False
        with ExitStack() as stack:
            stack.callback(_close_all, parts)
            folder = self._folder(log, stack)
            if folder is not None:
                has_newer = self._open_into(parts, folder, log, since, most)
            yield Opened(list(parts), has_newer)

    def _open_into(
        self, parts: deque[Part], folder: int, log: Log, since: os.stat_result | None, most: int | None
    ) -> bool:
        """Fills `parts`, oldest first, and returns whether newer files had to be left out."""
        for _ in range(_MOST_TRIES):
            _close_all(parts)
            has_newer, newest = False, None
            with self._walk(folder, log) as files:
                for number, part in islice(files, most):
                    newest = newest or (number, part.file)
                    parts.appendleft(part._replace(fd=os.dup(part.fd)))
                    if len(parts) > _MOST_OPENED_AT_ONCE:
                        os.close(parts.pop().fd)
                        has_newer = True
                    if since and os.path.samestat(part.file, since):
                        break
            # The newest file is the last to be renamed. If it has been, a newer may have come out of turn.
            if newest is None or _is_still_at(folder, log.name, *newest):
                break
        return has_newer
