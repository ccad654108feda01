"""Writes a copy's entries into a folder. Nothing lands outside it, and no file appears until it is whole."""

import errno
import fcntl
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from executor.results.folder import Cursor
from executor.results.tree import Node, top_folder
from isolators.base import linux, storage
from isolators.errors import Invalid

_PARTIAL = b".gpuexec-partial-"
_WRITEBACK_BYTES = 32 << 20
# A copy belongs to whoever makes it, who may be root, so no program keeps its setuid or setgid bit.
_FILE_BITS = 0o1777

OnPlacing = Callable[[Node, os.stat_result], None]


def _partial_name() -> bytes:
    return _PARTIAL + storage.random_name().encode()


@contextmanager
def _if_the_filesystem_can() -> Iterator[None]:
    """Ignores a refusal to set a mode or a time, or to take a lock.

    Some filesystems have none of those, and a shared folder may belong to another user."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.ENOLCK):
            raise


def _remove_partials(folder: int) -> None:
    """Removes the partial files that killed copies left. A live copy holds a lock on its own, which stay."""
    with suppress(OSError), os.scandir(b"/proc/self/fd/%d" % folder) as entries:
        for entry in (each for each in entries if each.name.startswith(_PARTIAL)):
            with suppress(OSError):
                if entry.is_file(follow_symlinks=False):
                    fd = os.open(entry.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
                    with open(fd, "rb") as file, _if_the_filesystem_can():
                        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                os.unlink(entry.name, dir_fd=folder)


def _write(fd: int, pieces: Iterable[tuple[int, bytes]]) -> None:
    flushed = 0
    for offset, data in pieces:
        if not data:
            os.ftruncate(fd, offset)
        rest = memoryview(data)
        while rest:
            written = os.pwrite(fd, rest, offset)
            rest, offset = rest[written:], offset + written
        # The disk starts writing now, so that the flush at the end has little left to wait for.
        if offset - flushed >= _WRITEBACK_BYTES:
            linux.start_writeback(fd, flushed, offset - flushed)
            flushed = offset


class Destination:
    """The folder that a copy goes to. Each method makes one entry, at the place that its node names.

    `on_placing` is called for each entry that is made, and for a regular file before that has its name."""

    def __init__(self, path: str, on_placing: OnPlacing = lambda *_: None) -> None:
        self.top, self._cursor, self._other_cursor = top_folder(), Cursor(path), Cursor(path)
        self._on_placing = on_placing
        self._folders: list[Node] = []
        _remove_partials(self._cursor.at(self.top))

    def _put(self, node: Node, make: Callable[[bytes, int], None]) -> None:
        """Calls `make(name, folder_fd)` to make an entry, atomically replacing any that has its name."""
        folder = self._cursor.at_parent(node)
        with suppress(FileExistsError):
            make(node.name, folder)
            return
        partial = _partial_name()
        make(partial, folder)
        try:
            os.rename(partial, node.name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(partial, dir_fd=folder)

    def _fill(self, fd: int, node: Node, pieces: Iterable[tuple[int, bytes]]) -> None:
        _write(fd, pieces)
        with _if_the_filesystem_can():
            os.fchmod(fd, node.entry.mode & _FILE_BITS)
        with _if_the_filesystem_can():
            os.utime(fd, ns=(node.entry.modified,) * 2)
        self._on_placing(node, os.fstat(fd))

    def file(self, node: Node, pieces: Iterable[tuple[int, bytes]]) -> None:
        """Writes a file. It has no name until it is whole, so the kernel removes it if we are killed."""
        folder = self._cursor.at_parent(node)
        try:
            fd = os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o600, dir_fd=folder)
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
            self._file_by_partial_name(node, folder, pieces)
            return
        try:
            self._fill(fd, node, pieces)
            self._put(node, lambda name, at: os.link(f"/proc/self/fd/{fd}", name, dst_dir_fd=at))
        finally:
            os.close(fd)

    def _file_by_partial_name(self, node: Node, folder: int, pieces: Iterable[tuple[int, bytes]]) -> None:
        """Writes a file under a temporary name, on a filesystem such as NFS that lacks O_TMPFILE."""
        partial = _partial_name()
        fd = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        try:
            with _if_the_filesystem_can():
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._fill(fd, node, pieces)
            # A network filesystem reports a failed write when a descriptor is closed.
            os.close(os.dup(fd))
            os.rename(partial, node.name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            os.close(fd)
            with suppress(FileNotFoundError):
                os.unlink(partial, dir_fd=folder)

    def _placed(self, node: Node) -> None:
        folder = self._cursor.at_parent(node)
        with _if_the_filesystem_can():
            os.utime(node.name, ns=(node.entry.modified,) * 2, dir_fd=folder, follow_symlinks=False)
        self._on_placing(node, os.lstat(node.name, dir_fd=folder))

    def hard_link(self, node: Node, first: Node) -> None:
        source = self._other_cursor.at_parent(first)
        self._put(
            node,
            lambda name, at: os.link(
                first.name, name, src_dir_fd=source, dst_dir_fd=at, follow_symlinks=False
            ),
        )
        self._placed(node)

    def link(self, node: Node, text: bytes) -> None:
        self._put(node, lambda name, at: os.symlink(text, name, dir_fd=at))
        self._placed(node)

    def special(self, node: Node) -> None:
        """Makes a FIFO or a socket, neither of which gives access to anything. A device is refused."""
        mode = node.entry.mode
        if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
            raise Invalid("it is a device", "")
        self._put(node, lambda name, at: os.mknod(name, stat.S_IFMT(mode), dir_fd=at))
        handle = os.open(node.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self._cursor.at_parent(node))
        try:
            os.chmod(f"/proc/self/fd/{handle}", mode & _FILE_BITS)
        finally:
            os.close(handle)
        self._placed(node)

    def folder(self, node: Node) -> None:
        """Makes a folder, or uses an existing one. `finish` sets its mode, which may forbid writing."""
        parent = self._cursor.at_parent(node)
        try:
            os.mkdir(node.name, 0o700, dir_fd=parent)
            self._on_placing(node, os.lstat(node.name, dir_fd=parent))
        except FileExistsError:
            if not stat.S_ISDIR(mode := os.lstat(node.name, dir_fd=parent).st_mode):
                what = "a link, which is never followed," if stat.S_ISLNK(mode) else "a file"
                raise Invalid(f"the destination has {what} in the place of this folder", "") from None
            if mode & 0o700 != 0o700:
                with _if_the_filesystem_can():
                    os.chmod(f"/proc/self/fd/{self._cursor.at(node)}", mode | 0o700)
            _remove_partials(self._cursor.at(node))
        self._folders.append(node)

    def finish(self) -> Iterator[tuple[Node, Exception]]:
        """Gives the folders their modes and times, the deepest first, and yields any that fail."""
        for node in reversed(self._folders):
            try:
                handle = os.dup(self._cursor.at(node))
                try:
                    self._cursor.at_parent(node)
                    with _if_the_filesystem_can():
                        os.utime(f"/proc/self/fd/{handle}", ns=(node.entry.modified,) * 2)
                        os.chmod(f"/proc/self/fd/{handle}", stat.S_IMODE(node.entry.mode))
                finally:
                    os.close(handle)
            except (OSError, OverflowError) as error:
                yield node, error

    def close(self) -> None:
        self._cursor.close()
        self._other_cursor.close()
