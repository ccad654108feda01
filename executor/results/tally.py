"""Measures a folder of any depth: the disk that it takes, and enough to tell whether a file has changed."""

import os
import stat
from collections.abc import Collection
from contextlib import closing
from zlib import crc32

from executor.results.folder import Cursor
from executor.results.tree import Entry, Node, top_folder

_BLOCK = 512
_WORD = 1 << 63
_FEW_ENTRIES, _FEW_BYTES = 1000, 4 << 20


class TooMuch(Exception):
    """A brief Tally has met more files or bytes than it may count."""


class Tally:
    """Adds up the disk space and a fingerprint of all the paths that are added to it.

    `fingerprint` covers the names, sizes and times of files and links, so it survives a move, or a copy that
    keeps times. It is zero if there are no files or links, and None if any could not be read. With
    `is_brief`, `add` raises TooMuch as soon as the count shows that the work will not be quick."""

    def __init__(self, *, is_brief: bool = False) -> None:
        self.size, self._entries, self._is_brief = 0, 0, is_brief
        self.fingerprint: int | None = 0
        self._linked = set[tuple[int, int]]()

    def _count(self, found: os.stat_result, name: str) -> None:
        if (inode := (found.st_dev, found.st_ino)) not in self._linked:
            self.size += found.st_blocks * _BLOCK
        self._entries += 1
        if self._is_brief and (self._entries > _FEW_ENTRIES or self.size > _FEW_BYTES):
            raise TooMuch
        if stat.S_ISREG(found.st_mode) and found.st_nlink > 1:
            self._linked.add(inode)
        if self.fingerprint is not None and (stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode)):
            self.fingerprint = (
                self.fingerprint + found.st_mtime_ns + found.st_size + 1 + crc32(os.fsencode(name))
            ) % _WORD

    def add(self, path: str, left_out: Collection[str] = ()) -> "Tally":
        """Counts the file or folder at `path`, if there is one, without the top-level names in `left_out`."""
        try:
            if not stat.S_ISDIR((found := os.lstat(path)).st_mode):
                self._count(found, "")
                return self
            with closing(Cursor(path)) as cursor:
                self._add_folders(cursor, left_out)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError:
            self.fingerprint = None
        return self

    def _add_folders(self, cursor: Cursor, left_out: Collection[str]) -> None:
        pending = [top_folder()]
        while pending:
            folder = pending.pop()
            try:
                with os.scandir(f"/proc/self/fd/{cursor.at(folder)}") as entries:
                    for entry in entries:
                        if folder.parent or entry.name not in left_out:
                            found = entry.stat(follow_symlinks=False)
                            self._count(found, entry.name)
                            if stat.S_ISDIR(found.st_mode):
                                pending.append(Node(folder, Entry(os.fsencode(entry.name), found.st_mode)))
            except OSError:
                self.fingerprint = None
