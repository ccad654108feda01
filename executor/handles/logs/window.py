"""Reads and searches any part of a log at a cost that does not depend on the log's size.

A log and its rotated files are read as one. A *cursor* names a place in it as `INODE-OFFSET-CHECK`, which
stays true when rotation renames the files. The check tells a file from a later one with the same inode.
"""

import codecs
import fcntl
import os
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from executor.handles.logs.names import Log
from executor.handles.logs.reader import LogReader, Part
from executor.handles.task.files import folder_beneath
from executor.state.history import Summary

WINDOW = 64 << 10
_BLOCK, _CONTEXT, _CHECKED_BYTES = 1 << 20, 300, 256
_MOST_FILES, _MOST_HITS = 64, 100
_SEARCH_SECONDS = 0.5
_FS_IOC_GETVERSION = 0x80087601
_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\r\n]*(?:\a|\x1b\\)|[()][0-B])")


def _length(part: Part) -> int:
    return part.file.st_size - part.start


def _check(part: Part, offset: int) -> int:
    """Sums up the inode's generation, where the filesystem tells it, and the bytes before the offset."""
    generation = b""
    with suppress(OSError):
        generation = fcntl.ioctl(part.fd, _FS_IOC_GETVERSION, bytes(8))
    length = min(offset, _CHECKED_BYTES)
    return zlib.crc32(generation + os.pread(part.fd, length, offset - length))


def _plain(data: bytes) -> bytes:
    """Returns text without its colour codes and other escape sequences."""
    return _ESCAPE.sub(b"", data) if b"\x1b" in data else data


def _first_break(data: bytes) -> int:
    """Returns where the second line begins, or else a progress bar's second drawing, or else 0."""
    return data.find(b"\n", 0, -1) + 1 or data.find(b"\r", 0, -1) + 1


def _hits_in(block: bytes, needle: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields the offset and the text of each line that holds `needle`, the last first.

    A line that a progress bar has redrawn is yielded once, as the last drawing that holds it."""
    plain = _plain(block).lower()
    if needle not in plain:
        return
    end = len(block)
    for line, plain_line in zip(reversed(block.split(b"\n")), reversed(plain.split(b"\n")), strict=True):
        if (found := plain_line.rfind(needle)) >= 0:
            drawings, number = line.split(b"\r"), plain_line.count(b"\r", 0, found)
            yield end - len(b"\r".join(drawings[number:])), drawings[number]
        end -= len(line) + 1


def _excerpt(line: bytes, needle: bytes) -> str:
    if len(line) > 2 * _CONTEXT + len(needle):
        at = (line := _plain(line)).lower().find(needle)
        line = line[max(at - _CONTEXT, 0) : at + len(needle) + _CONTEXT]
    return line.decode(errors="replace")


class Window:
    """A log and its rotated files as one run of bytes, with the sizes that they had when they were opened."""

    def __init__(self, parts: list[Part], *, has_older: bool = False) -> None:
        """`has_older` says that the log has further rotated files, which are left out."""
        self._parts, self.size, self.has_older = parts, sum(map(_length, parts)), has_older

    def _placed(self) -> Iterator[tuple[int, Part]]:
        """Yields each file with the position in the whole log at which it begins."""
        position = 0
        for part in self._parts:
            yield position, part
            position += _length(part)

    def read(self, start: int, end: int) -> bytes:
        ranges = ((part, max(start - at, 0), min(end - at, _length(part))) for at, part in self._placed())
        return b"".join(
            os.pread(part.fd, high - low, part.start + low) for part, low, high in ranges if low < high
        )

    def cursor(self, position: int) -> str:
        for at, part in reversed(list(self._placed())):
            if at <= position:
                offset = part.start + position - at
                return f"{part.file.st_ino}-{offset}-{_check(part, offset)}"
        return "start"

    def position(self, cursor: str) -> int | None:
        """Returns the position that a cursor names, or None if that place has been rotated away."""
        if cursor == "start":
            return 0
        if not (match := re.fullmatch(r"([0-9]{1,20})-([0-9]{1,18})-([0-9]{1,10})", cursor)):
            return None
        inode, offset, check = map(int, match.groups())
        for at, part in self._placed():
            if part.file.st_ino == inode and offset <= part.file.st_size and _check(part, offset) == check:
                return at + max(offset - part.start, 0)
        return None

    def _window(self, start: int, data: bytes, *, has_gap: bool) -> dict[str, Any]:
        # A character that is only half written is left for the next read.
        text = (decoder := codecs.getincrementaldecoder("utf-8")("replace")).decode(data)
        return {
            "text": text,
            "start": self.cursor(start),
            "end": self.cursor(start + len(data) - len(decoder.getstate()[0])),
            "before": start,
            "after": self.size - start - len(data),
            "size": self.size,
            "has_gap": has_gap,
            "has_older": self.has_older,
        }

    def after(self, start: int | None, length: int = WINDOW) -> dict[str, Any]:
        """Returns the text from `start` on, ending with a whole line if more follows.

        If `start` is None, it returns the oldest text, and says that there is a gap before that."""
        data = self.read(at := start or 0, at + length)
        if at + length < self.size:
            data = data[: data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1 or None]
        return self._window(at, data, has_gap=start is None)

    def before(self, end: int | None, length: int = WINDOW) -> dict[str, Any]:
        """Returns the text up to `end`, beginning with a whole line where it can.

        If `end` is None, all that came before it is gone too, so only the gap is reported."""
        data = self.read(start := max((end or 0) - length, 0), end or 0)
        skipped = _first_break(data) if start else 0
        return self._window(start + skipped, data[skipped:], has_gap=end is None)

    def search(self, needle: bytes, end: int) -> dict[str, Any]:
        """Finds the lines before `end` that show `needle`, in any ASCII case and colour, the last first.

        The search is bounded in time and in hits. If it stops early, `resume` says where to go on."""
        hits: list[dict[str, str]] = []
        needle, deadline = needle.lower(), time.monotonic() + _SEARCH_SECONDS
        while end > 0 and len(hits) < _MOST_HITS and time.monotonic() < deadline:
            block = self.read(start := max(end - _BLOCK, 0), end)
            skipped = _first_break(block) if start else 0
            # A line that is longer than a block is read in overlapping halves, so that no cut hides a hit.
            end = start + (skipped or _BLOCK // 2) if start else 0
            for offset, line in _hits_in(block[skipped:], needle):
                at = start + skipped + offset
                hits.append({"at": self.cursor(at), "text": _excerpt(line, needle)})
                end = at if len(hits) == _MOST_HITS else min(at, end)
                if len(hits) == _MOST_HITS:
                    break
        return {"hits": hits, "resume": self.cursor(end) if end else None, "left": end, "size": self.size}


@contextmanager
def opened(task: Summary, log: Log) -> Iterator[Window]:
    """Opens one of a task's logs. Of a log with very many rotated files, only the newest are read."""
    with (
        folder_beneath(task, ()) as top,
        LogReader(top, task.output_offsets).opened(log, most=_MOST_FILES + 1) as files,
    ):
        yield Window(files.parts[-_MOST_FILES:], has_older=len(files.parts) > _MOST_FILES)
