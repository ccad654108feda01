"""Reads an ended task's files through the list that its executor wrote, and checks each against that list.

The list comes from a machine that ran the task, so it is trusted no more than the task is."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Protocol, TypeVar

import msgspec

from executor.results.list_writer import LENGTH_BYTES, LIST_FILE, Block, Head
from executor.results.tree import Entry, Node
from isolators.base import storage
from isolators.errors import Failure

T = TypeVar("T")

_PAGE = 64 << 10
_LARGEST_PART = 4 << 20
# Reading at an offset is about this many times slower than a download, which cannot skip a hole.
_COST_OF_OFFSETS = 16


class Files(Protocol):
    """Access to the folder that holds the list and the task's files, such as through a Mesos agent."""

    def size(self, path: str) -> int: ...

    def read(self, path: str, offset: int) -> bytes:
        """Returns some bytes from the offset on. The answer is empty only at the end of the file."""

    def download(self, path: str) -> Iterator[bytes]: ...


def _damaged() -> Failure:
    return Failure("the list of the task's files is damaged", "")


def _differs() -> Failure:
    return Failure("it is not as it was when the task ended", "")


def _read_at(files: Files, path: str, offset: int, length: int) -> Iterator[tuple[int, bytes]]:
    end = offset + length
    while offset < end and (data := files.read(path, offset)[: end - offset]):
        yield offset, data
        offset += len(data)


def _cut_to(extents: Sequence[tuple[int, int]], chunks: Iterator[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yields, with their offsets, the parts of a downloaded file that lie within the extents."""
    position, index = 0, 0
    for chunk in chunks:
        end = position + len(chunk)
        while index < len(extents) and (start := max(extents[index][0], position)) < end:
            yield start, chunk[start - position : (stop := sum(extents[index])) - position]
            if stop > end:
                break
            index += 1
        position = end


class FileList:
    """The list of a task's files in `folder`. Its parts are fetched only when they are needed."""

    def __init__(self, files: Files, folder: str) -> None:
        self.files, self.folder = files, folder
        self._page = lru_cache(maxsize=64)(self._read_page)
        end = files.size(f"{folder}/{LIST_FILE}") - LENGTH_BYTES
        length = int.from_bytes(self.part((end, LENGTH_BYTES)))
        if (stored := self.decoded((end - length, length), storage.Record).format) > storage.FORMAT:
            raise Failure(f"the list of the task's files has format {stored}", "Upgrade gpuexec here.")
        self.head = self.decoded((end - length, length), Head)

    def _read_page(self, number: int) -> bytes:
        pieces = _read_at(self.files, f"{self.folder}/{LIST_FILE}", number * _PAGE, _PAGE)
        return b"".join(data for _, data in pieces)

    def part(self, place: tuple[int, int]) -> bytes:
        offset, length = place
        if offset < 0 or not 0 < length <= _LARGEST_PART:
            raise _damaged()
        numbers = range(offset // _PAGE, (offset + length - 1) // _PAGE + 1)
        return b"".join(map(self._page, numbers))[offset % _PAGE :][:length]

    def decoded(self, place: tuple[int, int], kind: type[T]) -> T:
        try:
            return msgspec.msgpack.decode(self.part(place), type=kind)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise _damaged() from error


class ListedTree:
    """A Tree of the sandbox or the kept root in a FileList. The files' data is served below `path`."""

    def __init__(self, listed: FileList, top: Entry, path: str, seen_at: Sequence[str]) -> None:
        self._list, self._path = listed, path
        self.top, self.seen_at = Node(None, top), seen_at
        self._by_name = lru_cache(maxsize=16)(lambda place: {e.name: e for e in self._entries(place)})

    def _entries(self, place: tuple[int, int] | None) -> Iterator[Entry]:
        while place:
            block = self._list.decoded(place, Block)
            # All that a block refers to comes before it, so no list can lead round in a circle.
            referred_to = block.earlier, *(entry.place for entry in block.entries)
            if any(other and other[0] >= place[0] for other in referred_to):
                raise _damaged()
            yield from block.entries
            place = block.earlier

    def children(self, folder: Node) -> Iterator[Node]:
        yield from (Node(folder, entry) for entry in self._entries(folder.entry.place))
        if folder.entry.problem:
            raise Failure(folder.entry.problem, "")

    def child(self, folder: Node, name: bytes) -> Node | None:
        if entry := self._by_name(folder.entry.place).get(name):
            return Node(folder, entry)
        if folder.entry.problem:
            raise Failure(f"cannot read {folder.path}: {folder.entry.problem}", "")
        return None

    def _pieces(self, file: Node, data_bytes: int) -> Iterator[tuple[int, bytes]]:
        entry, files = file.entry, self._list.files
        if entry.place:
            yield 0, self._list.part(entry.place)
            return
        if not re.fullmatch(r"\w*", entry.alias) or b".." in file.names:
            raise _damaged()
        path = f"{self._list.folder}/{entry.alias}" if entry.alias else f"{self._path}/{file.path}"
        if entry.extents is None:
            position = 0
            for chunk in files.download(path):
                yield position, chunk
                position += len(chunk)
        elif data_bytes * _COST_OF_OFFSETS > entry.size:
            yield from _cut_to(entry.extents, files.download(path))
        else:
            for offset, length in entry.extents:
                yield from _read_at(files, path, offset, length)

    def read(self, file: Node) -> Iterator[tuple[int, bytes]]:
        entry, digest, end = file.entry, hashlib.sha256(), 0
        if entry.problem:
            raise Failure(entry.problem, "")
        left = entry.size if entry.extents is None else sum(length for _, length in entry.extents)
        for offset, data in self._pieces(file, left) if left else ():
            if offset < end or (end := offset + len(data)) > entry.size or not data:
                raise _differs()
            left -= len(data)
            if entry.digest:
                digest.update(data)
            yield offset, data
        if left or entry.digest not in (b"", digest.digest()):
            raise _differs()
        if end < entry.size:
            yield entry.size, b""
