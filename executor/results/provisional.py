"""Keeps a failed attempt's files from passing for the result of a later one.

Its files are delivered, since they may be all that there will be. Each is noted as it is placed, so that it
can be taken back when the instance has run again. The agent still has them.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import msgspec

from executor.results.destination import OnPlacing
from executor.results.folder import Cursor
from executor.results.tree import Entry, Node, top_folder
from isolators.base import storage


class _Placed(msgspec.Struct, array_like=True):
    names: tuple[bytes, ...]
    inode: int
    size: int
    modified: int


def _facts(node: Node, found: os.stat_result) -> _Placed:
    """A folder's size and time change as it is filled."""
    is_folder = stat.S_ISDIR(found.st_mode)
    return _Placed(node.names, found.st_ino, *((0, 0) if is_folder else (found.st_size, found.st_mtime_ns)))


class Provisional:
    """The files that failed attempts have put in one folder. `path` has a line of JSON for each."""

    def __init__(self, path: str, folder: str) -> None:
        self._path, self._folder = path, folder

    @contextmanager
    def noting(self) -> Iterator[OnPlacing]:
        with open(self._path, "ab", buffering=0) as file:

            def note(node: Node, found: os.stat_result) -> None:
                file.write(msgspec.json.encode(_facts(node, found)) + b"\n")

            yield note

    def _remove(self, cursor: Cursor, placed: _Placed) -> None:
        node = top_folder()
        for name in placed.names:
            # Its mode may forbid the removal. The next delivery sets that anew.
            if node.parent and (mode := os.fstat(at := cursor.at(node)).st_mode) & 0o700 != 0o700:
                os.chmod(f"/proc/self/fd/{at}", mode | 0o700)
            node = Node(node, Entry(name, 0))
        found = os.lstat(node.name, dir_fd=(beside := cursor.beside(node)))
        if _facts(node, found) == placed:
            (os.rmdir if stat.S_ISDIR(found.st_mode) else os.unlink)(node.name, dir_fd=beside)

    def take_back(self) -> None:
        """What the user has changed or added since stays."""
        with (
            suppress(FileNotFoundError),
            open(self._path, "rb") as file,
            closing(Cursor(self._folder)) as cursor,
        ):
            for line in reversed(file.readlines()):
                try:
                    self._remove(cursor, msgspec.json.decode(line, type=_Placed))
                except PermissionError:
                    raise
                except (OSError, msgspec.DecodeError):
                    continue
        storage.remove_file(self._path)
