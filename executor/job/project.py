"""A project's files, as `--code` sends them: their limits, and the archive that holds them."""

import gzip
import os
import re
import stat
import tarfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, BinaryIO, NamedTuple

from isolators.base.units import Size
from isolators.errors import EXIT_USAGE, Invalid, one_line

MAX_BYTES = Size(1 << 30)
MAX_ENTRIES = 100_000
_MAX_DEPTH = 64
_LEAVE_OUT = (
    "List what the task does not need in .gitignore, or in `code.without` if Git tracks it, "
    "and give it data as a volume."
)
# The archive is unpacked as an image's layer, in which a name that starts with `.wh.` deletes a file. So
# `.wh.NAME` is packed as `.git/wh.NAME`, which cannot clash, since no project is sent with a `.git`.
_ESCAPE_FOLDER = ".git"


class Entry(NamedTuple):
    """A file, folder or link of the project."""

    path: str
    """The path relative to the project's folder."""
    mode: int
    size: int


class Folder:
    """A project's folder, held open so that a path in it may be as long as the kernel allows any path."""

    def __init__(self, path: str) -> None:
        self.fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)

    def __enter__(self) -> "Folder":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)

    def open(self, path: str, mode: str = "rb") -> BinaryIO:
        def opener(name: str, flags: int) -> int:
            return os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=self.fd)

        return open(path, mode, opener=opener)  # type: ignore[return-value]

    def entries_in(self, inside: str) -> Iterator[Entry]:
        """Yields the files, folders and links in the project's folder `inside`.

        A mode keeps only its permissions, so that no project brings a setuid file. A folder's owner may
        always fill and empty it."""
        fd = os.open(inside or ".", os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=self.fd)
        try:
            names = sorted(os.listdir(fd))
            for name in names:
                found, path = os.lstat(name, dir_fd=fd), os.path.join(inside, name)
                if stat.S_ISDIR(found.st_mode):
                    yield Entry(path, stat.S_IFDIR | found.st_mode & 0o777 | 0o700, 0)
                elif stat.S_ISLNK(found.st_mode):
                    yield Entry(path, stat.S_IFLNK | 0o777, 0)
                elif stat.S_ISREG(found.st_mode):
                    yield Entry(path, stat.S_IFREG | found.st_mode & 0o777, found.st_size)
        finally:
            os.close(fd)


def packed_path(path: str) -> str:
    """Returns the path at which the archive keeps the project's file `path`."""
    return re.sub(r"(^|/)\.wh\.", rf"\1{_ESCAPE_FOLDER}/wh.", path)


def largest(entries: Sequence[Entry]) -> str:
    sizes = Counter[str]()
    for entry in entries:
        sizes[entry.path.partition("/")[0]] += entry.size
    return ", ".join(f"{one_line(name)} ({Size(size)})" for name, size in sizes.most_common(3) if size)


def within_limits(folder: str, walk: Iterable[Entry]) -> list[Entry]:
    """Returns the walk's entries, with each folder before its contents.

    Raises Invalid at the first entry that is over a limit, without walking further."""
    entries, size = list[Entry](), 0
    for entry in walk:
        entries.append(entry)
        if (size := size + entry.size) > MAX_BYTES:
            problem = f"the code in {folder} is over the limit of {MAX_BYTES}, with {largest(entries)}"
            raise Invalid(problem, _LEAVE_OUT, EXIT_USAGE)
        if len(entries) > MAX_ENTRIES:
            raise Invalid(f"{folder} has over {MAX_ENTRIES} files and folders", _LEAVE_OUT, EXIT_USAGE)
        if stat.S_ISDIR(entry.mode) and entry.path.count("/") >= _MAX_DEPTH:
            raise Invalid(f"{folder} nests more than {_MAX_DEPTH} folders deep", _LEAVE_OUT, EXIT_USAGE)
    return sorted(entries, key=lambda entry: entry.path.split("/"))


def _unpacked_in(folder: Folder, inside: str) -> Iterator[Entry]:
    for entry in folder.entries_in(packed_path(inside)):
        name, children = os.path.basename(entry.path), []
        if name == _ESCAPE_FOLDER and stat.S_ISDIR(entry.mode):
            children = [
                child._replace(path=os.path.basename(child.path)) for child in folder.entries_in(entry.path)
            ]
        if children and all(child.path.startswith("wh.") for child in children):
            yield from (child._replace(path=os.path.join(inside, f".{child.path}")) for child in children)
        else:
            yield entry._replace(path=os.path.join(inside, name))


def unpacked_entries(path: str) -> list[Entry]:
    """Lists the project in an archive that was unpacked at `path`. Each entry lies at its `packed_path`."""

    def walk(inside: str) -> Iterator[Entry]:
        for entry in _unpacked_in(folder, inside):
            yield entry
            if stat.S_ISDIR(entry.mode):
                yield from walk(entry.path)

    with Folder(path) as folder:
        return within_limits("the job's archive", walk(""))


def write_archive(path: str, entries: Sequence[Entry], target: IO[bytes]) -> None:
    """Writes the entries as a tar.gz with no times or owners, so the same files give the same digest."""
    with (
        Folder(path) as folder,
        gzip.GzipFile("", "wb", 3, target, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w") as tar,
    ):
        for entry in entries:
            header = tarfile.TarInfo(packed_path(entry.path))
            header.mode = stat.S_IMODE(entry.mode)
            if os.path.basename(entry.path).startswith(".wh."):
                escape = tarfile.TarInfo(os.path.dirname(header.name))
                escape.type, escape.mode = tarfile.DIRTYPE, 0o755
                tar.addfile(escape)
            if stat.S_ISREG(entry.mode):
                with folder.open(entry.path) as file:
                    header.size = os.fstat(file.fileno()).st_size
                    tar.addfile(header, file)
                continue
            header.type = tarfile.DIRTYPE if stat.S_ISDIR(entry.mode) else tarfile.SYMTYPE
            header.linkname = os.readlink(entry.path, dir_fd=folder.fd) if header.issym() else ""
            tar.addfile(header)
