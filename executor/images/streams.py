"""Layers as streams: decompressed and hashed as they are read, in bounded memory."""

import hashlib
import io
from collections.abc import Callable
from typing import Any, cast

from executor.images.model import ImageError
from executor.images.source import Readable

CHUNK = 1 << 18
# What `zstd --long=31` asks for. Only as much of it is touched as the data unpacks to.
_MAX_ZSTD_WINDOW = 1 << 31


class Hashed(io.RawIOBase):
    """A stream that works out the digest of what is read through it."""

    def __init__(self, source: Readable, progress: Callable[[int], None] | None = None) -> None:
        self._source, self._progress = source, progress
        self._hash = hashlib.sha256()
        self.position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._source.read(len(buffer))
        buffer[: len(data)] = data
        self._hash.update(data)
        self.position += len(data)
        if self._progress:
            self._progress(self.position)
        return len(data)

    def digest(self) -> str:
        """Reads to the end first."""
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
    """Goes by the first bytes, since media types and file names are often wrong. Returns `stream`
    itself if it is not compressed."""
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
