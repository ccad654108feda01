"""Unpacks one layer into a folder of its own, in the form that overlayfs reads.

tarfile only parses here. Every entry is made relative to a descriptor that `Root` found inside the
layer, so no name, link or whiteout can reach outside it.
"""

import errno
import io
import os
import shutil
import stat
import tarfile
from contextlib import ExitStack, closing, suppress
from typing import IO, Any, NamedTuple, cast

from executor.images.model import ImageError
from executor.images.streams import CHUNK
from isolators.base import linux, userns
from isolators.base.rootfs import Location, Root

MAX_ENTRIES = 5_000_000
MAX_HEADER_BYTES = 1 << 20

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_XATTR = "SCHILY.xattr."
# An image that could set these would steer the overlay itself.
_RESERVED_XATTRS = ("trusted.", "user.overlay.", "security.selinux")
# The store ends by flushing the layer, and most of a large file can be on the disk by then.
_WRITEBACK_BYTES = 4 << 20
_LATEST_TIME = 2**63 // 10**9
_MALFORMED = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL)


class Unpacked(NamedTuple):
    size: int
    """The bytes that the layer's files hold."""
    implied: set[str]
    """The folders that the layer has entries in, but no entry for."""


class _Forward:
    """Gives tarfile the little of a seekable file that it needs, to avoid its stream mode's small copies."""

    def __init__(self, stream: "io.BufferedReader[Any]") -> None:
        self._stream = stream
        self._position = 0
        self.last_read = b""

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_HEADER_BYTES:
            raise tarfile.ReadError(f"a header is larger than the limit of {MAX_HEADER_BYTES >> 20} MiB")
        self.last_read = self._stream.read(size)
        self._position += len(self.last_read)
        return self.last_read

    def seek(self, position: int) -> None:
        if position < self._position:
            raise tarfile.ReadError("an entry has a negative size")
        while self._position < position and self.read(min(position - self._position, CHUNK)):
            pass


def _proc_path(at: Location) -> str:
    """Returns a path to the location, for calls that take no folder descriptor."""
    return f"/proc/self/fd/{at.folder_fd}/{at.name}"


def _existing(at: Location) -> os.stat_result | None:
    with suppress(FileNotFoundError):
        return os.stat(at.name, dir_fd=at.folder_fd, follow_symlinks=False)
    return None


def _make_opaque(at: Location) -> None:
    name = f"{'user' if userns.is_inside() else 'trusted'}.overlay.opaque"
    os.setxattr(_proc_path(at), name, b"y", follow_symlinks=False)


def _set_attributes(at: Location, entry: tarfile.TarInfo, keeps_owners: bool) -> None:
    # Changing the owner clears setuid bits and file capabilities, so it comes first.
    if keeps_owners:
        os.chown(at.name, entry.uid, entry.gid, dir_fd=at.folder_fd, follow_symlinks=False)
    if not entry.issym():
        os.chmod(at.name, entry.mode & 0o7777, dir_fd=at.folder_fd)
    for key, value in entry.pax_headers.items():
        if key.startswith(_XATTR) and not (name := key.removeprefix(_XATTR)).startswith(_RESERVED_XATTRS):
            try:
                os.setxattr(
                    _proc_path(at), name, value.encode(errors="surrogateescape"), follow_symlinks=False
                )
            except OSError as error:
                # Docker too passes over attributes that the filesystem or the kind of file cannot hold.
                # Without root, an attribute that names an id, as an ACL does, is passed over too.
                names_an_id = error.errno == errno.EINVAL and not keeps_owners
                if error.errno not in (errno.ENOTSUP, errno.EPERM) and not names_an_id:
                    raise
    mtime = entry.mtime if abs(entry.mtime) < _LATEST_TIME else 0
    os.utime(at.name, (mtime, mtime), dir_fd=at.folder_fd, follow_symlinks=False)


class _Layer:
    """Writes the entries of one layer's tar into its folder."""

    def __init__(self, root: Root, stream: _Forward) -> None:
        self._root, self._stream = root, stream
        self._keeps_owners = not userns.is_inside()
        self.size = 0
        self._is_listed = {"/": True}
        self._held = ExitStack()
        self._last: Location | None = None

    def close(self) -> None:
        self._last = None
        self._held.close()

    def _locate(self, path: str, name: str) -> Location:
        """Finds where an entry goes. A tar lists a folder's files together, so the last folder is kept open.

        A path through a link never equals the path that it resolved to, so such a path is walked each
        time."""
        if (last := self._last) and last.path.removesuffix(last.name) == path.removesuffix(name):
            return Location(last.folder_fd, name, path)
        self.close()
        at = self._held.enter_context(self._root.locate(path, follow=False, create=True))
        # Adding an entry would otherwise give its folder the time of the unpacking.
        before = os.fstat(at.folder_fd)
        self._held.callback(os.utime, ".", ns=(before.st_atime_ns, before.st_mtime_ns), dir_fd=at.folder_fd)
        self._last = at
        return at

    @property
    def result(self) -> Unpacked:
        return Unpacked(self.size, {path for path, is_listed in self._is_listed.items() if not is_listed})

    def _note_folders(self, path: str, is_folder: bool) -> None:
        if is_folder:
            self._is_listed[path] = True
        while (path := os.path.dirname(path)) not in self._is_listed:
            self._is_listed[path] = False

    def add(self, entry: tarfile.TarInfo) -> None:
        path = os.path.normpath("/" + entry.name.lstrip("/"))
        name = os.path.basename(path)
        if path == "/" or entry.ischr() or entry.isblk() or (f"/{_WHITEOUT * 2}" in path and name != _OPAQUE):
            return
        at = self._locate(path, name)
        self._note_folders(at.path, entry.isdir())
        if name == _OPAQUE:
            _make_opaque(at._replace(name="."))
        elif name.startswith(_WHITEOUT):
            self._white_out(at._replace(name=name.removeprefix(_WHITEOUT)))
        else:
            self._create(at, entry)

    def _white_out(self, at: Location) -> None:
        if at.name in ("", ".", ".."):
            raise ValueError("it is a whiteout of no file")
        # A whiteout hides only what lower layers have, never this layer's own entry.
        if (existing := _existing(at)) is None:
            os.mknod(at.name, stat.S_IFCHR, 0, dir_fd=at.folder_fd)
        elif stat.S_ISDIR(existing.st_mode):
            _make_opaque(at)

    def _create(self, at: Location, entry: tarfile.TarInfo) -> None:
        existing = _existing(at)
        was_folder = existing is not None and stat.S_ISDIR(existing.st_mode)
        if was_folder and not entry.isdir():
            shutil.rmtree(at.name, dir_fd=at.folder_fd)
        elif existing and not was_folder:
            os.unlink(at.name, dir_fd=at.folder_fd)
        if entry.islnk():
            self._link(at, entry)
            return
        if entry.isdir():
            if not was_folder:
                os.mkdir(at.name, 0o700, dir_fd=at.folder_fd)
            if existing and not was_folder:
                _make_opaque(at)
        elif entry.issym():
            os.symlink(entry.linkname, at.name, dir_fd=at.folder_fd)
        elif entry.isfifo():
            os.mkfifo(at.name, 0o600, dir_fd=at.folder_fd)
        elif entry.isreg():
            self._write(at, entry)
        else:
            raise ValueError(f"its type {entry.type!r} is unknown")
        _set_attributes(at, entry, self._keeps_owners)

    def _link(self, at: Location, entry: tarfile.TarInfo) -> None:
        if (found := self._root.find(entry.linkname, follow=False)) is None or stat.S_ISDIR(found[1].st_mode):
            raise ValueError(f"it is a hard link to {entry.linkname!r}, which is no file of this layer")
        with self._root.locate(entry.linkname, follow=False) as source:
            folders = {"src_dir_fd": source.folder_fd, "dst_dir_fd": at.folder_fd}
            os.link(source.name, at.name, **folders, follow_symlinks=False)

    def _write(self, at: Location, entry: tarfile.TarInfo) -> None:
        fd = os.open(at.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=at.folder_fd)
        extents = cast(list[tuple[int, int]], entry.sparse) if entry.issparse() else [(0, entry.size)]
        try:
            for offset, length in extents:
                self.size += length
                flushed = offset
                while length > 0:
                    if not (data := self._stream.read(min(length, CHUNK))):
                        raise tarfile.ReadError("it ends inside a file")
                    length -= len(data)
                    while data:
                        written = os.pwrite(fd, data, offset)
                        data, offset = data[written:], offset + written
                    if offset - flushed >= _WRITEBACK_BYTES:
                        linux.start_writeback(fd, flushed, _WRITEBACK_BYTES)
                        flushed += _WRITEBACK_BYTES
            if entry.issparse():
                os.ftruncate(fd, entry.size)
        finally:
            os.close(fd)


def unpack(stream: "io.BufferedReader[Any]", folder: str) -> Unpacked:
    forward, name = _Forward(stream), ""
    if not stream.peek(1):
        return Unpacked(0, set())
    try:
        with (
            Root(folder) as root,
            tarfile.TarFile(fileobj=cast(IO[bytes], forward), encoding="utf-8") as tar,
            closing(_Layer(root, forward)) as layer,
        ):
            for _ in range(MAX_ENTRIES):
                if (entry := tar.next()) is None:
                    if forward.last_read.strip(b"\0"):
                        raise tarfile.ReadError("a header is damaged")
                    return layer.result
                # tarfile would keep every header.
                tar.members.clear()  # type: ignore[attr-defined]
                name = entry.name
                layer.add(entry)
                # Some tools end a layer at its last file's last byte.
                if not stream.peek(1):
                    return layer.result
    except (tarfile.TarError, RecursionError) as error:
        raise ImageError(f"it is not a whole tar archive: {error}") from error
    except (ValueError, OverflowError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _MALFORMED:
            raise
        reason = error.strerror if isinstance(error, OSError) else error
        raise ImageError(f"its entry {name[:200]!r} cannot be made: {reason}") from error
    raise ImageError(f"it has more than the limit of {MAX_ENTRIES} entries", "Split the layer.")
