"""Paths inside a tree that cannot be trusted, such as an image.

Every path is walked one name at a time from a held descriptor. Links and `..` mean what they would
mean after a chroot, so nothing in the tree can lead a read or a write out of it.
"""

import errno
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import NamedTuple

_MAX_LINKS = 40
_MAX_DEPTH = 256
_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


class Location(NamedTuple):
    folder_fd: int
    name: str
    path: str


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def _link_target(name: str, folder_fd: int) -> str | None:
    try:
        return os.readlink(name, dir_fd=folder_fd)
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.ENOENT):
            return None
        raise


def _enter(name: str, folder_fd: int, create: bool) -> int:
    try:
        return os.open(name, _FOLDER, dir_fd=folder_fd)
    except FileNotFoundError:
        if not create:
            raise
    os.mkdir(name, dir_fd=folder_fd)
    os.chmod(name, 0o755, dir_fd=folder_fd)
    return os.open(name, _FOLDER, dir_fd=folder_fd)


class Root:
    """A tree that cannot be trusted, with ways to read and write it that never lead outside."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._fd = os.open(path, os.O_PATH | os.O_DIRECTORY)

    def __enter__(self) -> "Root":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)

    @contextmanager
    def locate(self, path: str, *, follow: bool = True, create: bool = False) -> Iterator[Location]:
        """Yields the folder that holds `path`. The last name need not exist; `create` makes the others."""
        pending = [name for name in reversed(path.split("/")) if name not in ("", ".")]
        fds, names, last, links = [self._fd], list[str](), ".", 0
        try:
            while pending:
                name = pending.pop()
                if name == "..":
                    if names:
                        names.pop()
                        os.close(fds.pop())
                elif (pending or follow) and (target := _link_target(name, fds[-1])) is not None:
                    if (links := links + 1) > _MAX_LINKS:
                        raise _error(errno.ELOOP, path)
                    pending += [part for part in reversed(target.split("/")) if part not in ("", ".")]
                    if target.startswith("/"):
                        pending += [".."] * len(names)
                elif not pending:
                    last = name
                elif len(names) >= _MAX_DEPTH:
                    raise _error(errno.ENAMETOOLONG, path)
                else:
                    fds.append(_enter(name, fds[-1], create))
                    names.append(name)
            yield Location(fds[-1], last, os.path.normpath("/" + "/".join([*names, last])))
        except OSError as error:
            error.filename = path
            raise
        finally:
            for fd in fds[1:]:
                os.close(fd)

    def find(self, path: str, *, follow: bool = True) -> tuple[str, os.stat_result] | None:
        """Returns the path with its links resolved, and what is there; None if nothing is."""
        try:
            with self.locate(path, follow=follow) as at:
                return at.path, os.stat(at.name, dir_fd=at.folder_fd, follow_symlinks=False)
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise

    def resolved(self, path: str) -> str:
        """Returns the path with its links followed, as far as the path exists."""
        folder, name = os.path.split(path)
        try:
            with self.locate(path) as at:
                return at.path
        except OSError:
            return os.path.join(self.resolved(folder), name) if name else folder

    def is_folder(self, path: str) -> bool:
        found = self.find(path)
        return found is not None and stat.S_ISDIR(found[1].st_mode)

    def is_file(self, path: str) -> bool:
        found = self.find(path)
        return found is not None and stat.S_ISREG(found[1].st_mode)

    @contextmanager
    def open(self, path: str) -> Iterator[int]:
        """Opens a regular file, and nothing else: opening a FIFO or a device could block or act."""
        with self.locate(path) as at:
            handle = os.open(at.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=at.folder_fd)
        try:
            if not stat.S_ISREG(os.fstat(handle).st_mode):
                raise OSError(errno.EINVAL, "Not a regular file", path)
            fd = os.open(f"/proc/self/fd/{handle}", os.O_RDONLY)
        finally:
            os.close(handle)
        try:
            yield fd
        finally:
            os.close(fd)

    def read(self, path: str, limit: int = 16 << 20) -> bytes | None:
        if not self.is_file(path):
            return None
        with self.open(path) as fd:
            if (size := os.fstat(fd).st_size) > limit:
                raise OSError(errno.EFBIG, f"Larger than the limit of {limit} bytes", path)
            return os.pread(fd, size, 0)

    def names(self, path: str) -> list[str]:
        if not self.is_folder(path):
            return []
        with self.locate(path) as at:
            fd = os.open(at.name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=at.folder_fd)
        try:
            return os.listdir(fd)
        finally:
            os.close(fd)

    def write(self, path: str, content: bytes) -> None:
        """Puts a new file in place of whatever is at `path`. A link there is replaced, not followed."""
        with self.locate(path, follow=False, create=True) as at:
            with suppress(FileNotFoundError):
                os.unlink(at.name, dir_fd=at.folder_fd)
            fd = os.open(at.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=at.folder_fd)
        with open(fd, "wb") as file:
            os.fchmod(fd, 0o644)
            file.write(content)

    def link(self, links: Mapping[str, str], *, keep_files: bool = False) -> list[str]:
        """Makes symbolic links in place of what is there, unless that is a folder. With `keep_files`, a
        file that has content stays too, and those paths are returned."""
        kept = []
        for folder, paths in groupby(sorted(links, key=os.path.dirname), os.path.dirname):
            with self.locate(f"{folder}/-", follow=False, create=True) as at:
                for path in paths:
                    name, fd = os.path.basename(path), at.folder_fd
                    try:
                        os.symlink(links[path], name, dir_fd=fd)
                    except FileExistsError:
                        found = os.stat(name, dir_fd=fd, follow_symlinks=False)
                        if keep_files and stat.S_ISREG(found.st_mode) and found.st_size:
                            kept.append(path)
                        elif not stat.S_ISDIR(found.st_mode):
                            os.unlink(name, dir_fd=fd)
                            os.symlink(links[path], name, dir_fd=fd)
        return kept

    def make_folder(self, path: str) -> None:
        with self.locate(path, create=True) as at:
            os.close(_enter(at.name, at.folder_fd, create=True))

    def make_file(self, path: str) -> None:
        with self.locate(path, create=True) as at, suppress(FileExistsError):
            os.mknod(at.name, stat.S_IFREG | 0o644, dir_fd=at.folder_fd)
