"""The seal at the end of a published file, which says what image the file is and shows damage to it.

Hashing a whole image would take as long as a pull. So a launch checks only what the kernel will not, and
every byte that a task reads has still been checked by one or the other. The checksums are against accidents:
only root can write these files.
"""

import os
import stat
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import msgspec

from executor.images.shared import folder
from executor.images.shared.blocks import unchecked_spans
from isolators.base import storage
from isolators.errors import Failure

# The length and the checksum of the seal's JSON, which comes just before.
_FOOTER = struct.Struct("<II8s")
_MAGIC = b"gpuexec\n"
_CHUNK = 1 << 20
_READ_AHEAD = 64


class Damaged(Failure):
    """A file in the store is not what was published, so another must take its place."""

    def __init__(self, how: str) -> None:
        super().__init__(how, "")


class Seal(msgspec.Struct, frozen=True):
    key: str
    reference: str
    """The name by which the image was first pulled."""
    size: int
    """The length of the squashfs filesystem, which is all that comes before the seal."""
    checksum: int
    spans: list[tuple[int, int]]
    """The offset and length of each part that the kernel reads without checking it."""
    checksum_of_spans: int


def _checksum(fd: int, spans: Sequence[tuple[int, int]], on_progress: Callable[[], None]) -> int:
    chunks = [
        (at, min(_CHUNK, offset + length - at))
        for offset, length in spans
        for at in range(offset, offset + length, _CHUNK)
    ]
    checksum = 0
    for first in range(0, len(chunks), _READ_AHEAD):
        # Asked for together, scattered parts cost a network filesystem one round trip, and not one each.
        for offset, length in (batch := chunks[first : first + _READ_AHEAD]):
            os.posix_fadvise(fd, offset, length, os.POSIX_FADV_WILLNEED)
        for offset, length in batch:
            checksum = zlib.crc32(os.pread(fd, length, offset), checksum)
            on_progress()
    return checksum


def append(fd: int, key: str, reference: str, on_progress: Callable[[], None]) -> None:
    size, spans = os.fstat(fd).st_size, unchecked_spans(fd)
    whole, of_spans = _checksum(fd, [(0, size)], on_progress), _checksum(fd, spans, on_progress)
    data = msgspec.json.encode(Seal(key, reference, size, whole, spans, of_spans))
    with open(fd, "ab", closefd=False) as file:
        file.write(data + _FOOTER.pack(len(data), zlib.crc32(data), _MAGIC))


def read(fd: int, key: str) -> Seal:
    end = os.fstat(fd).st_size - _FOOTER.size
    length, checksum, magic = _FOOTER.unpack(os.pread(fd, _FOOTER.size, max(end, 0)).ljust(_FOOTER.size))
    if magic != _MAGIC or length > end or zlib.crc32(data := os.pread(fd, length, end - length)) != checksum:
        raise Damaged("is cut short, or has lost its seal")
    seal = msgspec.json.decode(data, type=Seal)
    if seal.key != key:
        raise Damaged("holds another image")
    if seal.size != end - length:
        raise Damaged("is not as long as it was")
    return seal


def check(fd: int, key: str, on_progress: Callable[[], None], *, whole: bool = False) -> None:
    """Raises Damaged unless the file is this image. Compressed data is read only with `whole`."""
    seal = read(fd, key)
    spans, wanted = ([(0, seal.size)], seal.checksum) if whole else (seal.spans, seal.checksum_of_spans)
    if _checksum(fd, spans, on_progress) != wanted:
        raise Damaged("does not match its checksum")


@contextmanager
def opened(image_folder: str) -> Iterator[int]:
    """Opens a published file, which no host can remove until this descriptor and its copies are closed.

    Raises FileNotFoundError if there is no file."""
    path = f"{image_folder}/{folder.IMAGE}"
    if not stat.S_ISREG((found := os.lstat(path)).st_mode) or not folder.is_only_roots(found):
        raise Damaged("is not a file that only root can write")
    with open(path, "rb", buffering=0) as file:
        storage.take_lock(fd := file.fileno(), path, shared=True, patience=storage.BRIEF_LOCK_SECONDS)
        # A removal may have come between the opening and the locking.
        if not os.path.samestat(os.fstat(fd), os.stat(path)):
            raise FileNotFoundError(path)
        yield fd
