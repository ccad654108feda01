"""Reads a task's logs while they are written and rotated, showing each byte once and in order.

Rotation renames files, so a name says nothing of which file it is. Nor does an inode number, once its file
is deleted. So the reader keeps open the file that it read last, which keeps that number from being reused,
and what is new is the rest of that file and every file with a lower suffix.
"""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

from executor.handles.logs.files import Log, open_part, part_numbers
from executor.supervisor.logs import open_beneath
from isolators.base import linux
from isolators.errors import one_line

_CHUNK = 1 << 16
# Together they stay well below the usual limit of 1024 descriptors.
_MOST_KEPT_OPEN, _MOST_OPENED_AT_ONCE = 512, 256
_MOST_TRIES = 100


class _Place(NamedTuple):
    file: os.stat_result
    offset: int


def _is_at(folder: int, name: str, number: int, file: os.stat_result) -> bool:
    if (handle := open_part(folder, name, number)) is None:
        return False
    try:
        return os.path.samestat(os.fstat(handle), file)
    finally:
        os.close(handle)


def _unread(folder: int, name: str, last: os.stat_result | None) -> tuple[list[int], bool]:
    """Opens the files from `last` on, oldest first. Also says whether more follow than could be opened.

    It looks from the newest to the oldest, the way that a rotation moves them, so that none slips past."""
    handles: dict[int, int] = {}
    has_more = False
    for _ in range(_MOST_TRIES):
        for stale in handles.values():
            os.close(stale)
        handles, has_more, newest = {}, False, None
        for number in part_numbers(folder, name):
            if (handle := open_part(folder, name, number)) is None:
                continue
            file = os.fstat(handle)
            newest = newest or (number, file)
            if handles.setdefault(file.st_ino, handle) != handle:
                os.close(handle)
            if len(handles) > _MOST_OPENED_AT_ONCE:
                os.close(handles.pop(next(iter(handles))))
                has_more = True
            if last and os.path.samestat(file, last):
                break
        # The newest is the last to be renamed. If it has been, a newer one may have been met out of turn.
        if newest is None or _is_at(folder, name, *newest):
            break
    return list(reversed(handles.values())), has_more


def start_of_last(lines: int, read: Callable[[int, int], bytes], low: int, high: int) -> tuple[int, int]:
    """Looks back from `high` for that many line ends. Returns where it stopped, and how many it lacks.

    `read` takes a length and an offset."""
    while high > low:
        start = max(high - _CHUNK, low)
        data = read(high - start, start)
        if (count := data.count(b"\n")) >= lines:
            return start + len(data.rsplit(b"\n", lines)[0]) + 1, 0
        lines, high = lines - count, start
    return low, lines


class LogReader:
    """The task can write these folders, so no link is followed and only regular files are read."""

    def __init__(self, top: int, skip: Mapping[str, int]) -> None:
        """`skip` says where the task's own output begins in the files at the top."""
        self._top, self._skip = top, skip
        self._places: dict[Log, _Place] = {}
        self._kept: dict[Log, int] = {}
        self._heading: tuple[str, ...] = ()
        self.changes = linux.watch_folder(f"/proc/self/fd/{top}", writes=True)

    def skip_to_last(self, log: Log, lines: int) -> None:
        """Has `show` begin that many lines from the end, in whichever rotated file that is."""
        with suppress(FileNotFoundError, NotADirectoryError), ExitStack() as stack:
            stack.callback(os.close, folder := open_beneath(self._top, log.folders))
            is_at_end = True
            for number in part_numbers(folder, log.name):
                if (handle := open_part(folder, log.name, number)) is None:
                    continue
                self._keep(log, handle)
                with open(f"/proc/self/fd/{handle}", "rb") as source:
                    offset = (file := os.fstat(handle)).st_size
                    if lines:
                        # The end of the last line does not start another.
                        high = offset - is_at_end if offset else 0
                        low = 0 if log.folders or number else self._skip.get(log.name, 0)
                        offset, lines = start_of_last(lines, partial(os.pread, source.fileno()), low, high)
                is_at_end = is_at_end and not file.st_size
                self._places[log] = _Place(file, offset)
                if not lines:
                    return

    def show(self, log: Log) -> None:
        """Prints what is new."""
        with suppress(FileNotFoundError, NotADirectoryError), ExitStack() as stack:
            stack.callback(os.close, folder := open_beneath(self._top, log.folders))
            while self._show_some(folder, log):
                pass

    def _show_some(self, folder: int, log: Log) -> bool:
        place = self._places.get(log)
        handles, has_more = _unread(folder, log.name, place.file if place else None)
        with ExitStack() as stack:
            for handle in handles:
                stack.callback(os.close, handle)
            # The file that was read last may have been deleted since, with its end unread.
            if log in self._kept:
                self._copy(log, self._kept[log])
            for handle in handles:
                self._copy(log, handle)
        return has_more

    def _copy(self, log: Log, handle: int) -> None:
        file, place = os.fstat(handle), self._places.get(log)
        is_same = place is not None and os.path.samestat(file, place.file)
        offset = self._skip.get(log.name, 0) if place is None and not log.folders else 0
        if place and is_same:
            if place.offset == file.st_size:
                return
            offset = place.offset
        out = sys.stderr.buffer if log.name == "stderr" else sys.stdout.buffer
        with open(f"/proc/self/fd/{handle}", "rb") as source:
            source.seek(offset if offset <= file.st_size else 0)
            # Only as far as it went just now, or a fast writer would keep every other log waiting.
            while data := source.read(min(_CHUNK, file.st_size - source.tell())):
                self._print_heading(log.folders)
                out.write(data)
                out.flush()
            self._places[log] = _Place(file, source.tell())
        self._keep(log, os.dup(handle))

    def _keep(self, log: Log, handle: int) -> None:
        """The log that has been quiet the longest gives way."""
        if log in self._kept:
            os.close(self._kept.pop(log))
        self._kept[log] = handle
        if len(self._kept) > _MOST_KEPT_OPEN:
            os.close(self._kept.pop(next(iter(self._kept))))

    def _print_heading(self, folders: tuple[str, ...]) -> None:
        if folders != self._heading:
            self._heading = folders
            print(one_line(f"==> {folders[-2]}, run {folders[-1]}"), file=sys.stderr, flush=True)
