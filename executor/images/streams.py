"""Layers as streams: decompressed and hashed as they are read, in bounded memory."""

import hashlib
import io
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

from executor.images.model import ImageError
from executor.images.source import Readable

T = TypeVar("T")

CHUNK = 1 << 18
# The queues are short, since each layer in flight has its own, and all count towards a pull's memory.
_CHUNKS_AHEAD = 4
# This is the window that `zstd --long=31` asks for. Only as much memory is touched as the data unpacks to.
_MAX_ZSTD_WINDOW = 1 << 31


class _Raw(io.RawIOBase):
    """Lets `io.BufferedReader` take a stream that has only `read`."""

    def __init__(self, source: Readable) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._source.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def buffered(source: Readable) -> "io.BufferedReader[Any]":
    return io.BufferedReader(_Raw(source), CHUNK)


class Hashed:
    """A stream that works out the digest of what is read through it."""

    def __init__(self, source: Readable, progress: Callable[[int], None] | None = None) -> None:
        self._source, self._progress = source, progress
        self._hash = hashlib.sha256()
        self.position = 0

    def read(self, size: int, /) -> bytes:
        self._hash.update(data := self._source.read(size))
        self.position += len(data)
        if self._progress:
            self._progress(self.position)
        return data

    def digest(self) -> str:
        """Reads the rest of the stream, and returns the digest of all of it."""
        while self.read(CHUNK):
            pass
        return f"sha256:{self._hash.hexdigest()}"


class _Decompressed:
    """Gives every library's error for damaged data one type."""

    def __init__(self, stream: Any, errors: tuple[Any, ...]) -> None:
        self._stream, self._errors = stream, errors

    def read(self, size: int, /) -> bytes:
        try:
            return cast(bytes, self._stream.read(size))
        except self._errors as error:
            raise ImageError(f"the compressed data is corrupt or cut short: {error}") from error


def decompressed(stream: "io.BufferedReader[Any]") -> Readable:
    """Returns the decompressed stream, or `stream` itself if it is not compressed.

    The first bytes tell the compression, since media types and file names are often wrong."""
    start = stream.peek(6)
    if start.startswith(b"\x1f\x8b"):
        from isal import igzip, isal_zlib

        return _Decompressed(igzip.open(stream), (EOFError, igzip.BadGzipFile, isal_zlib.error))  # type: ignore[no-untyped-call]
    if start.startswith(b"\x28\xb5\x2f\xfd") or start[1:4] == b"\x2a\x4d\x18":
        import zstandard

        decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_ZSTD_WINDOW)
        return _Decompressed(
            decompressor.stream_reader(stream, read_across_frames=True), (zstandard.ZstdError,)
        )
    if start.startswith(b"\xfd7zXZ\0") or (start.startswith(b"BZh") and start[4:6] == b"1A"):
        raise ImageError("the data is compressed with xz or bzip2", "Use gzip, zstd or no compression.")
    return stream


class _Relayed:
    """Reads a queue of chunks as a stream. An empty chunk marks the end."""

    def __init__(self) -> None:
        self.chunks = queue.Queue[bytes](_CHUNKS_AHEAD)
        self._rest, self.has_ended = b"", False
        self._offset = 0

    def read(self, size: int, /) -> bytes:
        if self._offset >= len(self._rest) and not self.has_ended:
            self._rest, self._offset = self.chunks.get(), 0
            self.has_ended = not self._rest
        self._offset += size
        return self._rest[self._offset - size : self._offset]


def relay(source: Readable, consume: Callable[[Readable], T]) -> T:
    """Reads `source` in this thread and runs `consume` in another, so that each has a processor.

    If the source fails, the consumer sees an early end, and the source's error is raised."""
    relayed, is_done = _Relayed(), False

    def consumer() -> T:
        nonlocal is_done
        try:
            return consume(relayed)
        finally:
            is_done = True
            while relayed.read(CHUNK):
                pass

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(consumer)
        try:
            while not is_done and (chunk := source.read(CHUNK)):
                relayed.chunks.put(chunk)
        finally:
            relayed.chunks.put(b"")
    return outcome.result()
