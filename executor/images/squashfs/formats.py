"""Finds the squashfs filesystem in an image file: a bare one, or the system partition of a SIF."""

import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from executor.images.model import MAX_METADATA_BYTES, ImageError

_SQUASHFS_MAGIC = b"hsqs"
# Magic, compression, major version, bytes used.
_SUPERBLOCK = struct.Struct("<4s16xH6xH10xQ")
_COMPRESSIONS = {1: "gzip", 2: "lzma", 3: "lzo", 4: "xz", 5: "lz4", 6: "zstd"}
# Magic, the number of descriptors, and where they are.
_SIF_HEADER = struct.Struct("<32x9s47xQQ")
# Type, whether in use, offset, size, name; and for a partition its filesystem, role and architecture.
_SIF_DESCRIPTOR = struct.Struct("<i?12xqq40x128sii2s374x")
_MAX_DESCRIPTORS = 4096
_PARTITION, _JSON = 0x4004, 0x4006
_SQUASHFS = 1
_SYSTEM, _OVERLAY = 2, 4
_MACHINES = {b"02": "x86_64", b"04": "aarch64", b"06": "ppc64le"}
_AGAIN = "Copy or build it again."


class Filesystem(NamedTuple):
    offset: int
    size: int
    compression: str
    oci_config: bytes | None = None
    """The config of the Docker image that a SIF was built from, if Apptainer kept that."""


class _Descriptor(NamedTuple):
    kind: int
    is_used: bool
    offset: int
    size: int
    name: bytes
    filesystem: int
    role: int
    machine: bytes


def _exactly(fd: int, size: int, offset: int) -> bytes:
    if not 0 <= offset <= offset + size <= os.fstat(fd).st_size:
        raise ImageError("it is cut short or damaged", _AGAIN)
    return os.pread(fd, size, offset)


def _squashfs_at(fd: int, offset: int) -> Filesystem:
    magic, compression, version, size = _SUPERBLOCK.unpack(_exactly(fd, _SUPERBLOCK.size, offset))
    if magic != _SQUASHFS_MAGIC or version != 4:
        raise ImageError("it holds no squashfs of version 4", _AGAIN)
    if offset + size > (have := os.fstat(fd).st_size):
        raise ImageError(f"it is cut short, at {have} of {offset + size} bytes", _AGAIN)
    return Filesystem(offset, size, _COMPRESSIONS.get(compression, "unknown"))


def _descriptors(fd: int) -> Iterator[_Descriptor]:
    _, count, offset = _SIF_HEADER.unpack(_exactly(fd, _SIF_HEADER.size, 0))
    if count > _MAX_DESCRIPTORS:
        raise ImageError(f"it has more than the limit of {_MAX_DESCRIPTORS} parts", _AGAIN)
    table = _exactly(fd, count * _SIF_DESCRIPTOR.size, offset)
    return (each for each in map(_Descriptor._make, _SIF_DESCRIPTOR.iter_unpack(table)) if each.is_used)


def _in_sif(fd: int) -> Filesystem:
    parts = list(_descriptors(fd))
    by_role = {part.role: part for part in parts if part.kind == _PARTITION}
    if (system := by_role.get(_SYSTEM)) is None or system.filesystem != _SQUASHFS:
        raise ImageError(
            "this SIF is encrypted, or has no squashfs for its system",
            "Build it with a plain `apptainer build`.",
        )
    if _OVERLAY in by_role:
        raise ImageError(
            "this SIF has a writable overlay, whose files would be missed",
            "Build one that holds those files itself.",
        )
    if (machine := _MACHINES.get(system.machine)) not in (None, os.uname().machine):
        raise ImageError(f"it is for {machine}", f"Use one for {os.uname().machine}.")
    found = _squashfs_at(fd, system.offset)
    for part in parts:
        if part.kind == _JSON and part.name.rstrip(b"\0") == b"oci-config.json":
            return found._replace(oci_config=_exactly(fd, min(part.size, MAX_METADATA_BYTES), part.offset))
    return found


def find_filesystem(fd: int) -> Filesystem:
    return _squashfs_at(fd, 0) if os.pread(fd, 4, 0) == _SQUASHFS_MAGIC else _in_sif(fd)
