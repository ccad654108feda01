"""Reads the workspace of one of the scheduler's tasks on this host.

The task has chosen the names and links in it, and the reader may be root. So every path is resolved inside
the workspace, and only regular files are opened.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from executor.scheduler.protocol import CHUNK, FileEntry, NoSuchFile
from isolators.base.rootfs import Root
from isolators.errors import Failure, brief

_READ_BYTES = 256 << 10


class WorkspaceFiles:
    """Does for a task of this host what `Files` describes."""

    def __init__(self, workspace: str, task_id: str) -> None:
        self._workspace, self._task_id = workspace, task_id

    @contextmanager
    def _root(self, path: str) -> Iterator[Root]:
        try:
            with Root(self._workspace) as root:
                yield root
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR):
                raise NoSuchFile(f"{self._task_id} has no {brief(path)}", "Check the path.") from error
            raise Failure(f"cannot read {brief(path)}: {error.strerror}", "") from error

    def size(self, path: str) -> int:
        with self._root(path) as root, root.open(path) as fd:
            return os.fstat(fd).st_size

    def read(self, path: str, offset: int) -> bytes:
        with self._root(path) as root, root.open(path) as fd:
            return os.pread(fd, _READ_BYTES, offset)

    def download(self, path: str) -> Iterator[bytes]:
        """Yields a file's bytes. A file that is growing is read only to the size that it had at first."""
        with self._root(path) as root, root.open(path) as fd:
            left = os.fstat(fd).st_size
            while left and (data := os.read(fd, min(CHUNK, left))):
                left -= len(data)
                yield data

    def entries(self, path: str) -> list[FileEntry]:
        entries = []
        with self._root(path) as root, root.locate(path) as at:
            folder = os.open(at.name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=at.folder_fd)
            try:
                for name in map(os.fsencode, os.listdir(folder)):
                    with suppress(FileNotFoundError):
                        found = os.lstat(name, dir_fd=folder)
                        link = os.readlink(name, dir_fd=folder) if stat.S_ISLNK(found.st_mode) else b""
                        entries.append(FileEntry(name, found.st_mode, found.st_size, found.st_mtime_ns, link))
            finally:
                os.close(folder)
        return entries

    def close(self) -> None:
        """Does nothing, because nothing is held between calls."""
