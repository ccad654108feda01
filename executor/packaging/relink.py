"""Ties a program to the loader and libraries at given paths, so that it runs where there are no others.

Starting the program through the loader would not do for crun or runc: each starts itself again, with an empty
environment, from a copy in memory. Only 64-bit little-endian programs are handled."""

import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

_HEADER, _SEGMENT, _TAG = struct.Struct("<32xQ16xH"), struct.Struct("<IIQQQQQQ"), struct.Struct("<QQ")
_PT_LOAD, _PT_DYNAMIC, _PT_INTERP, _PT_NOTE = 1, 2, 3, 4
_DT_NEEDED, _DT_STRTAB = 1, 5
_READ_WRITE = 6
_LARGEST_PAGE = 1 << 16


class _Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    physical_address: int
    file_size: int
    memory_size: int
    alignment: int


def _page_after(position: int) -> int:
    return -(-position // _LARGEST_PAGE) * _LARGEST_PAGE


def relinked(program: bytes, loader: str, libraries: Sequence[str]) -> bytes:
    """Returns the program, changed to use this loader and these libraries.

    A new segment at its end holds the paths and a longer dynamic table, and takes the place of a note in the
    table of segments. The libraries are named in full, because a search path cannot hold a colon, which a
    sandbox's path may have. They are loaded first, and so answer every later request for their names."""
    table_at, count = _HEADER.unpack_from(program)
    table = slice(table_at, table_at + count * _SEGMENT.size)
    segments = [_Segment(*fields) for fields in _SEGMENT.iter_unpack(program[table])]
    by_kind = {segment.kind: segment for segment in segments}
    dynamic, last_load = by_kind[_PT_DYNAMIC], by_kind[_PT_LOAD]
    tags = program[dynamic.offset : dynamic.offset + dynamic.file_size]
    strings_at = dict(_TAG.iter_unpack(tags))[_DT_STRTAB]
    offset, address = _page_after(len(program)), _page_after(last_load.address + last_load.memory_size)

    tags_size = len(libraries) * _TAG.size + len(tags)
    loader_path = os.fsencode(loader) + b"\0"
    needed, paths = b"", loader_path
    for library in libraries:
        needed += _TAG.pack(_DT_NEEDED, address + tags_size + len(paths) - strings_at)
        paths += os.fsencode(library) + b"\0"

    def added(kind: int, start: int, size: int, alignment: int) -> _Segment:
        at = address + start
        return _Segment(kind, _READ_WRITE, offset + start, at, at, size, size, alignment)

    segments[segments.index(dynamic)] = added(_PT_DYNAMIC, 0, tags_size, 8)
    segments[segments.index(by_kind[_PT_INTERP])] = added(_PT_INTERP, tags_size, len(loader_path), 1)
    segments.remove(by_kind[_PT_NOTE])
    segments.insert(segments.index(last_load) + 1, added(_PT_LOAD, 0, tags_size + len(paths), _LARGEST_PAGE))
    result = bytearray(program.ljust(offset, b"\0") + needed + tags + paths)
    result[table] = b"".join(_SEGMENT.pack(*segment) for segment in segments)
    return bytes(result)
