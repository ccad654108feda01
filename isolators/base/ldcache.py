"""Reads and writes glibc's ld.so.cache, so that no ldconfig ever runs on an image."""

import re
import struct
from collections.abc import Iterable
from typing import NamedTuple

PATH = "/etc/ld.so.cache"

# How the loader tells the libraries of one architecture from another's: (ELF machine, bits).
FLAGS = {(62, 64): 0x0303, (183, 64): 0x0A03, (3, 32): 0x0003}

_OLD_MAGIC = b"ld.so-1.7.0"
_MAGIC = b"glibc-ld.so.cache1.1"
_HEADER = struct.Struct("<20sIIB3xI12x")  # magic, entries, string bytes, byte order, extension offset
_ENTRY = struct.Struct("<iIIIQ")  # flags, name, path, OS version, hardware capabilities
_LITTLE_ENDIAN = 2
_EXTENSION_MAGIC = 0xEAA42174
_HWCAPS_SECTION = 1
_MAX_ENTRIES = 100_000
_MAX_STRING = 4096
_MAX_TEXT = 4 << 20


class CacheError(ValueError):
    pass


class Entry(NamedTuple):
    """One library in the cache: its name, and the file that the loader takes for it."""

    name: bytes
    path: bytes
    flags: int
    os_version: int = 0
    hwcap: int = 0


class Cache(NamedTuple):
    entries: list[Entry]
    hwcaps: list[bytes]
    """The glibc-hwcaps subfolders that entries refer to by index."""


def parse(data: bytes) -> Cache:
    try:
        return _parse(data)
    except struct.error as error:
        raise CacheError("the cache is cut short") from error


def _parse(data: bytes) -> Cache:
    start = 0
    if data.startswith(_OLD_MAGIC):
        start = (16 + 12 * struct.unpack_from("<I", data, 12)[0] + 7) // 8 * 8
    magic, count, _, _, extension = _HEADER.unpack_from(data, start)
    if magic != _MAGIC or count > _MAX_ENTRIES:
        raise CacheError("not an ld.so.cache")
    budget = _MAX_TEXT

    def string(offset: int) -> bytes:
        nonlocal budget
        begin = start + offset
        end = data.find(b"\0", begin, begin + _MAX_STRING)
        if end < 0:
            raise CacheError("a name in the cache is cut short or too long")
        # Entries may share a string, so the file's size does not bound their total.
        if (budget := budget - (end - begin)) < 0:
            raise CacheError(f"the cache's names pass the limit of {_MAX_TEXT >> 20} MiB")
        return data[begin:end]

    table = (_ENTRY.unpack_from(data, start + _HEADER.size + n * _ENTRY.size) for n in range(count))
    entries = [Entry(string(name), string(path), flags, *rest) for flags, name, path, *rest in table]
    hwcaps = []
    if extension and struct.unpack_from("<I", data, extension)[0] == _EXTENSION_MAGIC:
        for index in range(min(struct.unpack_from("<I", data, extension + 4)[0], 16)):
            tag, _, offset, size = struct.unpack_from("<4I", data, extension + 8 + 16 * index)
            if tag == _HWCAPS_SECTION:
                hwcaps = [string(at) for at in struct.unpack_from(f"<{min(size // 4, 256)}I", data, offset)]
    return Cache(entries, hwcaps)


def _loader_order(entry: Entry) -> bytes:
    """Returns the key that sorts entries as the loader's binary search expects.

    The loader compares runs of digits as numbers, and puts digits after other characters."""
    return re.sub(rb"[0-9]+", lambda run: b"\xff" + run[0].rjust(20, b"0"), entry.name)


def with_entries(cache: Cache, added: Iterable[Entry]) -> Cache:
    """Returns the cache with entries added. They replace those of the same name and kind, and among the
    added entries the first wins."""
    winners: dict[tuple[bytes, int], Entry] = {}
    for entry in added:
        winners.setdefault((entry.name, entry.flags), entry)
    kept = [entry for entry in cache.entries if (entry.name, entry.flags) not in winners]
    return Cache(sorted([*winners.values(), *kept], key=_loader_order, reverse=True), cache.hwcaps)


def serialize(cache: Cache) -> bytes:
    strings = bytearray()
    strings_at = _HEADER.size + _ENTRY.size * len(cache.entries)

    def offset(text: bytes) -> int:
        strings.extend(text + b"\0")
        return strings_at + len(strings) - len(text) - 1

    table = b"".join(
        _ENTRY.pack(entry.flags, offset(entry.name), offset(entry.path), entry.os_version, entry.hwcap)
        for entry in cache.entries
    )
    hwcaps = [offset(name) for name in cache.hwcaps]
    strings.extend(bytes(-len(strings) % 4))
    extension_at, extension = 0, b""
    if hwcaps:
        extension_at = strings_at + len(strings)
        section = _HWCAPS_SECTION, 0, extension_at + 24, 4 * len(hwcaps)
        extension = struct.pack(f"<{6 + len(hwcaps)}I", _EXTENSION_MAGIC, 1, *section, *hwcaps)
    header = _HEADER.pack(_MAGIC, len(cache.entries), len(strings), _LITTLE_ENDIAN, extension_at)
    return header + table + strings + extension
