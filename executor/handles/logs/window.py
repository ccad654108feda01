"""Reads and searches any part of a log at a cost that does not depend on the log's size.

A log and its rotated files are read as one. A *cursor* names a place in it as `INODE-OFFSET`, which stays
true when rotation renames the files.
"""

import codecs
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from executor.handles.logs.files import Log, open_part, part_numbers
from executor.handles.task.files import folder_beneath
from executor.state.history import Summary

WINDOW = 64 << 10
_BLOCK, _CONTEXT = 1 << 20, 300
_MOST_FILES, _MOST_HITS = 64, 100
_SEARCH_SECONDS = 0.5


class _Part(NamedTuple):
    fd: int
    inode: int
    first: int
    size: int


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


class Window:
    """A log's files, oldest first, as they were when they were opened."""

    def __init__(self, parts: list[_Part]) -> None:
        self._parts, self.size = parts, sum(part.size for part in parts)

    def _placed(self) -> Iterator[tuple[int, _Part]]:
        position = 0
        for part in self._parts:
            yield position, part
            position += part.size

    def read(self, start: int, end: int) -> bytes:
        ranges = ((part, max(start - at, 0), min(end - at, part.size)) for at, part in self._placed())
        return b"".join(
            os.pread(part.fd, high - low, part.first + low) for part, low, high in ranges if low < high
        )

    def cursor(self, position: int) -> str:
        places = [f"{part.inode}-{position - at}" for at, part in self._placed() if at <= position]
        return places[-1] if places else "0-0"

    def position(self, cursor: str) -> int:
        """A place that has been rotated away is taken for the start."""
        inode, offset = (
            map(int, match.groups()) if (match := re.fullmatch(r"(\d{1,20})-(\d{1,20})", cursor)) else (0, 0)
        )
        return next(
            (at + offset for at, part in self._placed() if part.inode == inode and offset <= part.size), 0
        )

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
        data = self.read(start, start + WINDOW)
        is_cut = start + WINDOW < self.size
        return self._window(start, data[: data.rfind(b"\n") + 1 or None] if is_cut else data)

    def before(self, end: int) -> dict[str, Any]:
        data = self.read(start := max(end - WINDOW, 0), end)
        skipped = data.find(b"\n", 0, -1) + 1 if start else 0
        return self._window(start + skipped, data[skipped:])

    def search(self, needle: bytes, end: int) -> dict[str, Any]:
        """Finds lines, last first, whatever their ASCII case. If it stops early, `resume` says where."""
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
    parts: dict[int, _Part] = {}
    with ExitStack() as stack:
        with suppress(FileNotFoundError, NotADirectoryError), folder_beneath(task, log.folders) as folder:
            for number in part_numbers(folder, log.name)[:_MOST_FILES]:
                if (handle := open_part(folder, log.name, number)) is None:
                    continue
                stack.callback(os.close, handle)
                if (file := os.fstat(handle)).st_ino not in parts:
                    stack.callback(os.close, fd := os.open(f"/proc/self/fd/{handle}", os.O_RDONLY))
                    # What the agent wrote before the task began is not the task's.
                    first = 0 if log.folders or number else task.output_offsets.get(log.name, 0)
                    first = first if first <= file.st_size else 0
                    parts[file.st_ino] = _Part(fd, file.st_ino, first, file.st_size - first)
        yield Window(list(reversed(parts.values())))
