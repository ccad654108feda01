"""A folder on this host, read as a tree: a sandbox, a kept root, or the root of a running task."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Self

from executor.results.tree import CHUNK, Entry, Node, top_folder, walk
from isolators.errors import EXIT_USAGE, Invalid

_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_MOST_EXTENTS = 100_000


class Cursor:
    """Moves through a folder tree with one folder open at a time, so no depth runs out of descriptors.

    A cursor follows no link, and so never leaves the tree."""

    def __init__(self, path: str) -> None:
        self._top = os.open(path, os.O_PATH | os.O_DIRECTORY)
        self._fd = os.dup(self._top)
        self._trail: list[tuple[Node, os.stat_result]] = []

    def _move(self, fd: int) -> None:
        os.close(self._fd)
        self._fd = fd

    def _climb(self) -> None:
        """Goes up one folder, or back to the top if the parent has been replaced or cannot be opened."""
        self._trail.pop()
        with suppress(OSError):
            if self._trail:
                self._move(os.open("..", _FOLDER, dir_fd=self._fd))
                if os.path.samestat(os.fstat(self._fd), self._trail[-1][1]):
                    return
        self._trail.clear()
        self._move(os.dup(self._top))

    def at(self, folder: Node) -> int:
        """Returns a descriptor of the folder, which is valid until the cursor's next move."""
        way_down = []
        while True:
            while len(self._trail) > folder.depth:
                self._climb()
            if folder.parent is None or (len(self._trail) == folder.depth and self._trail[-1][0] is folder):
                break
            way_down.append(folder)
            folder = folder.parent
        for each in reversed(way_down):
            self._move(os.open(each.name, _FOLDER, dir_fd=self._fd))
            self._trail.append((each, os.fstat(self._fd)))
        return self._fd

    def at_parent(self, node: Node) -> int:
        """Returns a descriptor of the folder that holds the node, valid until the cursor's next move."""
        assert node.parent
        return self.at(node.parent)

    def close(self) -> None:
        os.close(self._fd)
        os.close(self._top)


def extents_of(fd: int) -> list[tuple[int, int]] | None:
    """Returns the offset and length of each part of a file that has data, or None if it has no holes.

    After _MOST_EXTENTS parts, the rest of the file counts as data."""
    size = os.fstat(fd).st_size
    if not size or os.lseek(fd, 0, os.SEEK_HOLE) >= size:
        return None
    extents, end = list[tuple[int, int]](), 0
    while end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break
        end = os.lseek(fd, start, os.SEEK_HOLE) if len(extents) < _MOST_EXTENTS else size
        extents.append((start, end - start))
    return extents


class FolderTree:
    """A Tree that reads a folder of this host.

    `is_overlay` says that the folder is an overlay's upper layer. There a device with the number 0 stands for
    a deleted file, and is left out. `volumes` are the relative paths at which the task had a volume. Only the
    task saw those files, so reading there is an error, and does not give an empty folder."""

    def __init__(
        self, path: str, seen_at: Sequence[str] = (), *, is_overlay: bool = False, volumes: Sequence[str] = ()
    ) -> None:
        self._volumes = set(volumes)
        self.top, self.seen_at, self.cursor = top_folder(), seen_at, Cursor(path)
        self._is_overlay = is_overlay
        self._kernel_filesystems = set[int]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cursor.close()

    def keep_out_of_the_kernel(self) -> None:
        """Refuses from now on to read the /proc and /sys of a running task's root.

        Reading those as root can block, or take data that is the host's."""
        top = self.cursor.at(self.top)
        mounted = {os.lstat(name, dir_fd=top).st_dev for name in ("proc", "sys")}
        self._kernel_filesystems = mounted - {os.fstat(top).st_dev}

    def _check(self, fd: int) -> int:
        if self._kernel_filesystems and os.fstat(fd).st_dev in self._kernel_filesystems:
            raise Invalid("it is the kernel's", "Read it with `gpuexec exec`.", EXIT_USAGE)
        return fd

    def _check_is_no_volume(self, folder: Node) -> None:
        if self._volumes and folder.path in self._volumes:
            raise OSError(errno.EXDEV, "it is a volume, so its files are in the volume's own folder")

    def child(self, folder: Node, name: bytes) -> Node | None:
        at = self._check(self.cursor.at(folder))
        try:
            found = os.lstat(name, dir_fd=at)
            link = os.readlink(name, dir_fd=at) if stat.S_ISLNK(found.st_mode) else b""
        except FileNotFoundError:
            self._check_is_no_volume(folder)
            return None
        if self._is_overlay and stat.S_ISCHR(found.st_mode) and not found.st_rdev:
            return None
        inode = (found.st_dev, found.st_ino) if found.st_nlink > 1 and stat.S_ISREG(found.st_mode) else None
        return Node(folder, Entry(name, found.st_mode, found.st_size, found.st_mtime_ns, inode, link))

    def children(self, folder: Node) -> Iterator[Node]:
        if not (names := os.listdir(b"/proc/self/fd/%d" % self._check(self.cursor.at(folder)))):
            self._check_is_no_volume(folder)
        for name in names:
            if node := self.child(folder, name):
                yield node

    @contextmanager
    def opened(self, file: Node) -> Iterator[int]:
        """Opens a regular file. Anything else is refused, as opening a FIFO or device could block or act."""
        handle = os.open(file.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self.cursor.at_parent(file))
        try:
            if not stat.S_ISREG(os.fstat(self._check(handle)).st_mode):
                raise OSError(errno.EINVAL, "Not a regular file")
            fd = os.open(f"/proc/self/fd/{handle}", os.O_RDONLY)
        finally:
            os.close(handle)
        try:
            yield fd
        finally:
            os.close(fd)

    def read(self, file: Node) -> Iterator[tuple[int, bytes]]:
        with self.opened(file) as fd:
            yield from pieces_of(fd, extents_of(fd))


def pieces_of(fd: int, extents: Sequence[tuple[int, int]] | None) -> Iterator[tuple[int, bytes]]:
    """Yields a file's data as `Tree.read` does. A growing file is read only to the size it had at first."""
    size = os.fstat(fd).st_size
    for offset, length in [(0, size)] if extents is None else extents:
        end = offset + length
        while offset < end and (data := os.pread(fd, min(CHUNK, end - offset), offset)):
            yield offset, data
            offset += len(data)
    if extents is not None:
        yield size, b""


def open_to_owner(path: str) -> None:
    """Lets the owner of a folder read all that is in it. This is for a caller that is not root."""
    with suppress(OSError), FolderTree(path) as tree:
        for node in walk(tree, tree.top):
            needed = 0o500 if node.is_folder else 0o400 if node.is_file else 0
            if node.entry.mode & needed != needed:
                os.chmod(
                    node.name, stat.S_IMODE(node.entry.mode) | needed, dir_fd=tree.cursor.at_parent(node)
                )
