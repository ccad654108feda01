"""Reads and searches any part of a log at a cost that does not depend on the log's size.

A log and its rotated files are read as one. A *cursor* names a place in it as `INODE-OFFSET`, which stays
true when rotation renames the files.
"""

import codecs
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from executor.handles.logs.names import Log
from executor.handles.logs.reader import LogReader, Part
from executor.handles.task.files import folder_beneath
from executor.state.history import Summary

WINDOW = 64 << 10
_BLOCK, _CONTEXT = 1 << 20, 300
_MOST_FILES, _MOST_HITS = 64, 100
_SEARCH_SECONDS = 0.5


def _length(part: Part) -> int:
    return part.file.st_size - part.start


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


class Window:
    """A log and its rotated files as one run of bytes, with the sizes that they had when they were opened."""

    def __init__(self, parts: list[Part]) -> None:
        self._parts, self.size = parts, sum(map(_length, parts))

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
        cursor = "0-0"
        for at, part in self._placed():
            if at <= position:
                cursor = f"{part.file.st_ino}-{part.start + position - at}"
        return cursor

    def position(self, cursor: str) -> int:
        """Returns the position that a cursor names, or 0 if its file has been rotated away."""
        match = re.fullmatch(r"(\d{1,20})-(\d{1,20})", cursor)
        inode, offset = map(int, match.groups()) if match else (0, 0)
        for at, part in self._placed():
            if part.file.st_ino == inode and offset <= part.file.st_size:
                return at + max(offset - part.start, 0)
        return 0

    def _window(self, start: int, data: bytes) -> dict[str, Any]:
        # A character that is only half written is left for the next read.
        text = (decoder := codecs.getincrementaldecoder("utf-8")("replace")).decode(data)
        return {
            "text": text,
            "start": self.cursor(start),
            "end": self.cursor(start + len(data) - len(decoder.getstate()[0])),
            "before": start,
            "after": self.size - start - len(data),
            "size": self.size,
        }

    def after(self, start: int) -> dict[str, Any]:
        """Returns the text from `start` on, ending with a whole line if more follows."""
        data = self.read(start, start + WINDOW)
        is_cut = start + WINDOW < self.size
        return self._window(start, data[: data.rfind(b"\n") + 1 or None] if is_cut else data)

    def before(self, end: int) -> dict[str, Any]:
        """Returns the text up to `end`, beginning with a whole line where it can."""
        data = self.read(start := max(end - WINDOW, 0), end)
        skipped = data.find(b"\n", 0, -1) + 1 if start else 0
        return self._window(start + skipped, data[skipped:])

    def search(self, needle: bytes, end: int) -> dict[str, Any]:
        """Finds the lines before `end` that hold `needle` in any ASCII case, the last first.

        The search is bounded in time and in hits. If it stops early, `resume` says where to go on."""
        hits: list[dict[str, str]] = []
        needle, deadline = needle.lower(), time.monotonic() + _SEARCH_SECONDS
        while end > 0 and len(hits) < _MOST_HITS and time.monotonic() < deadline:
            block = self.read(start := max(end - _BLOCK, 0), end + len(needle) - 1).lower()
            while len(hits) < _MOST_HITS and end > start:
                if (found := block.rfind(needle, 0, end - start + len(needle) - 1)) < 0:
                    end = start
                    break
                at = start + found
                head = self.read(max(at - _CONTEXT, 0), at).rpartition(b"\n")[2]
                line = head + self.read(at, at + len(needle) + _CONTEXT).partition(b"\n")[0]
                hits.append({"at": self.cursor(end := at - len(head)), "text": _text(line)})
        return {"hits": hits, "resume": self.cursor(end) if end else None, "left": end, "size": self.size}


@contextmanager
def opened(task: Summary, log: Log) -> Iterator[Window]:
    """Opens one of a task's logs. Of a log with very many rotated files, only the newest are read."""
    with (
        folder_beneath(task, ()) as top,
        LogReader(top, task.output_offsets).opened(log, most=_MOST_FILES) as files,
    ):
        yield Window(files.parts)
