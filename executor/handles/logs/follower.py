"""Prints a task's logs while they are written and rotated, showing each byte once and in order.

Rotation renames files, so a name says nothing of which file it is. Nor does an inode number, once its file
is deleted. So the follower keeps open the file that it read last, which keeps that number from being reused.
What is new is the rest of that file, and every file with a lower suffix.
"""

import os
import sys
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from executor.handles.logs.names import Log
from executor.handles.logs.reader import CHUNK, LogReader, Part, start_of_last
from isolators.base import linux
from isolators.errors import one_line

# With the files that the reader opens at once, this stays well below the usual limit of 1024 descriptors.
_MOST_KEPT_OPEN = 512


class _Place(NamedTuple):
    file: os.stat_result
    offset: int


class LogFollower:
    """Remembers how much of each of a task's logs has been shown, and prints what has been added."""

    def __init__(self, top: int, output_offsets: Mapping[str, int]) -> None:
        """`top` is the task's folder. The arguments are those of `LogReader`."""
        self._reader = LogReader(top, output_offsets)
        self._places: dict[Log, _Place] = {}
        self._kept: dict[Log, int] = {}
        self._heading: tuple[str, ...] = ()
        self.changes = linux.watch_folder(f"/proc/self/fd/{top}", writes=True)
        """This descriptor becomes readable when a file directly in the task's folder is written."""

    def skip_to_last(self, log: Log, lines: int) -> None:
        """Has `show` begin that many lines from the end, in whichever rotated file that is."""
        is_at_end = True
        with self._reader.newest_first(log) as parts:
            for part in parts:
                offset = size = part.file.st_size
                if lines:
                    # The newline that ends the last line does not start another.
                    high = size - 1 if is_at_end and size else size
                    offset, lines = start_of_last(lines, partial(os.pread, part.fd), part.start, high)
                is_at_end = is_at_end and not size
                self._note(log, part.fd, _Place(part.file, offset))
                if not lines:
                    return

    def show(self, log: Log) -> None:
        """Prints what has been added to the log since the last call."""
        has_newer = True
        while has_newer:
            place = self._places.get(log)
            with self._reader.opened(log, since=place.file if place else None) as (parts, has_newer):
                # The file that was read last may have been deleted since, with its end unread.
                if log in self._kept:
                    self._print(log, Part(self._kept[log], os.fstat(self._kept[log]), 0))
                for part in parts:
                    self._print(log, part)

    def _print(self, log: Log, part: Part) -> None:
        file, place = os.fstat(part.fd), self._places.get(log)
        offset = part.start if place is None else 0
        if place and os.path.samestat(file, place.file):
            if place.offset == file.st_size:
                return
            # A file that has been cut short is shown from its start.
            offset = place.offset if place.offset < file.st_size else 0
        out = sys.stderr.buffer if log.name == "stderr" else sys.stdout.buffer
        # The copy stops at the size just seen, or a fast writer would keep every other log waiting.
        while data := os.pread(part.fd, min(CHUNK, max(file.st_size - offset, 0)), offset):
            self._print_heading(log.folders)
            out.write(data)
            out.flush()
            offset += len(data)
        self._note(log, part.fd, _Place(file, offset))

    def _note(self, log: Log, fd: int, place: _Place) -> None:
        """Records how far a log has been shown, and keeps that file open. If too many are open, the file
        of the log that has been quiet the longest is closed."""
        self._places[log], kept = place, os.dup(fd)
        if log in self._kept:
            os.close(self._kept.pop(log))
        self._kept[log] = kept
        if len(self._kept) > _MOST_KEPT_OPEN:
            os.close(self._kept.pop(next(iter(self._kept))))

    def _print_heading(self, folders: tuple[str, ...]) -> None:
        if folders != self._heading:
            self._heading = folders
            print(one_line(f"==> {folders[-2]}, run {folders[-1]}"), file=sys.stderr, flush=True)
