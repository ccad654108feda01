"""Finds the parts of a gzip squashfs file that the kernel reads without checking them.

Each compressed block ends in a checksum, which the kernel tests whenever it reads that block. A block that
would not shrink is stored as it is, with no checksum. Only files that mksquashfs has just written come here.
"""

import os
import struct
import zlib
from collections.abc import Iterator

Span = tuple[int, int]
"""An offset and a length."""

# The number of inodes, the block size, the number of fragments, and where the inode, folder and fragment
# tables start.
_SUPERBLOCK = struct.Struct("<4xI4xII44xQQQ")
_INODE_HEADER = struct.Struct("<H14x")
# A file's first block, fragment and size; the long form has them in another order.
_FILE, _LONG_FILE = struct.Struct("<II4xI"), struct.Struct("<QQ12xI8x")
_LINK, _LONG_FOLDER, _FOLDER_INDEX = struct.Struct("<4xI"), struct.Struct("<16xH6x"), struct.Struct("<8xI")
_FRAGMENT = struct.Struct("<QI4x")
_FILES, _LINKS, _LONG_FOLDER_KIND = (2, 9), (3, 10), 8
# The lengths of the other kinds of inode: short folders, devices, pipes and sockets.
_FIXED_LENGTHS = {1: 16, 4: 8, 5: 8, 6: 4, 7: 4, 11: 12, 12: 12, 13: 8, 14: 8}
_NO_FRAGMENT = 0xFFFFFFFF
_PLAIN_DATA, _PLAIN_TABLE = 1 << 24, 1 << 15
_TABLE_BLOCK = 8192


def _table_block(fd: int, offset: int) -> tuple[bytes, int]:
    """Returns one block of a table, and where the next block starts."""
    header = int.from_bytes(os.pread(fd, 2, offset), "little")
    data = os.pread(fd, header & ~_PLAIN_TABLE, offset + 2)
    return data if header & _PLAIN_TABLE else zlib.decompress(data), offset + 2 + len(data)


def _table(fd: int, start: int, end: int) -> bytes:
    parts = []
    while start < end:
        part, start = _table_block(fd, start)
        parts.append(part)
    return b"".join(parts)


def _blocks_of_files(inodes: bytes, count: int, block_size: int) -> Iterator[tuple[int, int]]:
    """Yields the offset of each block of each file, and the word that has its length and its flag."""
    at = 0
    for _ in range(count):
        [kind] = _INODE_HEADER.unpack_from(inodes, at)
        at += _INODE_HEADER.size
        if kind in _FILES:
            if kind == _FILES[0]:
                (offset, fragment, size), at = _FILE.unpack_from(inodes, at), at + _FILE.size
            else:
                (offset, size, fragment), at = _LONG_FILE.unpack_from(inodes, at), at + _LONG_FILE.size
            blocks, tail = divmod(size, block_size)
            if tail and fragment == _NO_FRAGMENT:
                blocks += 1
            for word in struct.unpack_from(f"<{blocks}I", inodes, at):
                yield offset, word
                offset += word & ~_PLAIN_DATA
            at += 4 * blocks
        elif kind in _LINKS:
            at += _LINK.size + _LINK.unpack_from(inodes, at)[0] + (4 if kind == _LINKS[1] else 0)
        elif kind == _LONG_FOLDER_KIND:
            [indexes], at = _LONG_FOLDER.unpack_from(inodes, at), at + _LONG_FOLDER.size
            for _ in range(indexes):
                at += _FOLDER_INDEX.size + _FOLDER_INDEX.unpack_from(inodes, at)[0] + 1
        else:
            at += _FIXED_LENGTHS[kind]


def _fragments(fd: int, index: int, count: int) -> Iterator[tuple[int, int]]:
    tables = -(-count * _FRAGMENT.size // _TABLE_BLOCK)
    for offset in struct.unpack(f"<{tables}Q", os.pread(fd, 8 * tables, index)):
        yield from _FRAGMENT.iter_unpack(_table_block(fd, offset)[0])


def unchecked_spans(fd: int) -> list[Span]:
    """Returns all of the file but its compressed data: the superblock, the tables and the plain blocks."""
    inodes, block_size, fragments, inode_table, folder_table, fragment_table = _SUPERBLOCK.unpack(
        os.pread(fd, _SUPERBLOCK.size, 0)
    )
    blocks = {
        *_blocks_of_files(_table(fd, inode_table, folder_table), inodes, block_size),
        *_fragments(fd, fragment_table, fragments),
    }
    # A hole in a file is a block of no length.
    compressed = sorted((offset, word) for offset, word in blocks if word and not word & _PLAIN_DATA)
    spans, reached = [], 0
    for offset, length in (*compressed, (os.fstat(fd).st_size, 0)):
        if offset > reached:
            spans.append((reached, offset - reached))
        reached = max(reached, offset + length)
    return spans
