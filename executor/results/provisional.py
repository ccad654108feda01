"""Keeps an earlier attempt's files from passing for the result of a later one.

A failed attempt's files are delivered, since they may be all that there will be. Each is noted as it is
placed, so that it can be taken back when the instance has run again.
"""

import errno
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
    """Returns what identifies a placed entry. A folder's size and time change, and so are left out."""
    is_folder = stat.S_ISDIR(found.st_mode)
    return _Placed(node.names, found.st_ino, *((0, 0) if is_folder else (found.st_size, found.st_mtime_ns)))


class Provisional:
    """The files that one attempt has put in one folder. The file `path` has a line of JSON for each."""

    def __init__(self, path: str, folder: str) -> None:
        self._path, self._folder = path, folder

    @contextmanager
    def noting(self) -> Iterator[OnPlacing]:
        """Yields the callback with which a delivery notes each entry that it places."""
        with open(self._path, "ab", buffering=0) as file:

            def note(node: Node, found: os.stat_result) -> None:
                file.write(msgspec.json.encode(_facts(node, found)) + b"\n")

            yield note

    def _find(self, cursor: Cursor, placed: _Placed) -> Node | None:
        """Returns the node of a placed entry, or None if the user has changed that entry since."""
        node = top_folder()
        for name in placed.names:
            # A folder's mode may forbid the removal. The next delivery sets the mode again.
            if node.parent and (mode := os.fstat(at := cursor.at(node)).st_mode) & 0o700 != 0o700:
                os.chmod(f"/proc/self/fd/{at}", mode | 0o700)
            node = Node(node, Entry(name, 0))
        found = os.lstat(node.name, dir_fd=cursor.at_parent(node))
        node.entry.mode = found.st_mode
        return node if _facts(node, found) == placed else None

    def _take(self, cursor: Cursor, node: Node, aside: str | None) -> None:
        parent = os.dup(cursor.at_parent(node))
        try:
            if node.is_folder or aside is None:
                (os.rmdir if node.is_folder else os.unlink)(node.name, dir_fd=parent)
                return
            folder = top_folder()
            for name in (os.fsencode(aside), *node.names[:-1]):
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=cursor.at(folder))
                folder = Node(folder, Entry(name, 0))
            os.rename(node.name, node.name, src_dir_fd=parent, dst_dir_fd=cursor.at(folder))
        finally:
            os.close(parent)

    def take_back(self, aside: str | None) -> None:
        """Removes the attempt's files, or moves them to the subfolder `aside`. Changed files stay."""
        with (
            suppress(FileNotFoundError),
            open(self._path, "rb") as file,
            closing(Cursor(self._folder)) as cursor,
        ):
            for line in reversed(file.readlines()):
                try:
                    if node := self._find(cursor, msgspec.json.decode(line, type=_Placed)):
                        self._take(cursor, node, aside)
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENOTEMPTY):
                        raise
                except msgspec.DecodeError:
                    continue
        storage.remove_file(self._path)
