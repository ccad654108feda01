"""How processes with no daemon share the state folder: locks, atomic renames and versioned records."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, TypeVar

import msgspec

from isolators.base import log
from isolators.errors import Failure

if TYPE_CHECKING:
    import socket

FORMAT = 1
BRIEF_LOCK_SECONDS = 30.0
"""How long to wait for a lock that is held only while a few small files are read and written."""
LONG_LOCK_SECONDS = 600.0
"""How long to wait for a lock that may be held while large files are copied."""

_QUIET_SECONDS = 3.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05
_LEAST_STEP = 0.001
_READABLE_BY_OTHERS = 0o044


class Record(msgspec.Struct, kw_only=True):
    """The base of all that is stored. Readers ignore unknown keys, so adding a key needs no new format."""

    format: int = FORMAT


R = TypeVar("R", bound=Record)


def random_name() -> str:
    return os.urandom(6).hex()


def make_folder(path: str) -> str:
    """Makes a private folder, and returns its path. Layers hold setuid programs that no user should reach."""
    os.makedirs(path, 0o700, exist_ok=True)
    return path


def read_text(path: str) -> str:
    """Returns a file's text, or "" if it cannot be read. This suits the kernel's files, which may vanish."""
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def list_folder(path: str) -> list[str]:
    """Lists what is finished: work in progress has a name that starts with a dot."""
    try:
        return sorted(name for name in os.listdir(path) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []


class LockTimeout(Failure):
    """Another process has held a lock for longer than its work should take."""


def take_lock(fd: int, folder: str, *, shared: bool, patience: float) -> None:
    """Locks a descriptor, or raises LockTimeout after `patience` seconds. A long wait is announced.

    flock(2) has no time limit, so it is tried again and again. With no patience this never blocks."""
    began, pause, has_said = time.monotonic(), _FIRST_PAUSE, False
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            return
        if (waited := time.monotonic() - began) >= patience:
            raise LockTimeout(
                f"another process has kept {folder} locked for {patience:g} s",
                "`lslocks` shows which. Resume it if it is suspended, or end it.",
            )
        if waited >= _QUIET_SECONDS and not has_said:
            has_said = True
            log.warning("waiting up to %g s for another process to unlock %s", patience, folder)
        time.sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE)


@contextmanager
def locked(folder: str, *, shared: bool = False, patience: float = LONG_LOCK_SECONDS) -> Iterator[None]:
    """Locks a folder for the block, and makes the folder if it is missing.

    Any user who can read a folder can lock it. So in a folder that others can read, a private file is locked
    in the folder's place."""
    with ExitStack() as held:
        fd = os.open(make_folder(folder), os.O_RDONLY | os.O_DIRECTORY)
        held.callback(os.close, fd)
        if os.fstat(fd).st_mode & _READABLE_BY_OTHERS:
            fd = os.open(".lock", os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=fd)
            held.callback(os.close, fd)
        take_lock(fd, folder, shared=shared, patience=patience)
        yield


def later_than(*stamps: float) -> float:
    """Returns the time, or a moment after the last of `stamps` if the clock has been set back."""
    return max([time.time(), *(stamp + _LEAST_STEP for stamp in stamps)])


def next_stamp(state_dir: str) -> float:
    """Returns a time later than any that this state folder has given. Callers at the same moment may tie."""
    stamp = time.time()
    # A full disk or a damaged file leaves only the clock to go by.
    with suppress(OSError), open(os.open(f"{state_dir}/stamp", os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
        if (last := file.read(16)).isdigit():
            stamp = later_than(int(last) / 1e6)
        file.seek(0)
        file.write(b"%016d" % round(stamp * 1e6))
    return stamp


def write_atomically(path: str, content: bytes) -> None:
    folder, name = os.path.split(path)
    temporary = os.path.join(folder, f".{name}.{random_name()}")
    try:
        with open(temporary, "xb") as file:
            file.write(content)
        os.rename(temporary, path)
    finally:
        remove_file(temporary)


def remove_unfinished(path: str) -> None:
    """Removes what a writer of that file left if it was killed. The file must have no writer now."""
    folder, name = os.path.split(path)
    with suppress(OSError):
        for entry in os.listdir(folder):
            if entry.startswith(f".{name}."):
                remove_file(f"{folder}/{entry}")


def write_record(path: str, record: Record) -> None:
    write_atomically(path, msgspec.json.encode(record))


def read_record(path: str, kind: type[R]) -> R | None:
    """Reads a record. Returns None if it is absent, or torn, as a power cut can leave it."""
    try:
        with open(path, "rb") as file:
            content = file.read()
        if (stored := msgspec.json.decode(content, type=Record).format) > FORMAT:
            raise Failure(
                f"{path} has format {stored}, and this gpuexec reads formats up to {FORMAT}",
                "Upgrade gpuexec, or give this one its own GPUEXEC_STATE_DIR.",
            )
        return msgspec.json.decode(content, type=kind)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        return None


def remove_file(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def _enter(name: str, parent: int | None, device: int | None) -> int:
    """Opens a folder that is to be emptied, following no link and staying on the device."""
    handle = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        found = os.fstat(handle)
        if device not in (None, found.st_dev):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV), name)
        # Only root can empty a folder whatever its mode, and images and overlays have closed ones.
        if found.st_mode & 0o700 != 0o700:
            with suppress(OSError):
                os.chmod(f"/proc/self/fd/{handle}", 0o700)
        return os.open(".", os.O_RDONLY, dir_fd=handle)
    finally:
        os.close(handle)


def _remove_files_in(fd: int) -> list[str]:
    """Removes the files in a folder, and returns the names that are left, which are its subfolders."""
    left = []
    with suppress(OSError):
        for name in os.listdir(fd):
            try:
                os.unlink(name, dir_fd=fd)
            except OSError:
                left.append(name)
    return left


def remove_tree(path: str) -> None:
    """Removes what it can of a folder. Safe to repeat, and to run in two processes at once.

    A task can nest folders deeper than Python recurses, than a path is long and than descriptors last, so
    this holds one folder at a time and climbs back through `..`."""
    try:
        fd = _enter(path, None, None)
    except OSError:
        return
    try:
        trail = [(path, top := os.fstat(fd), _remove_files_in(fd))]
        while len(trail) > 1 or trail[0][2]:
            name, _, folders = trail[-1]
            if folders:
                with suppress(OSError):
                    fd, left = _enter(below := folders.pop(), fd, top.st_dev), fd
                    os.close(left)
                    trail.append((below, os.fstat(fd), _remove_files_in(fd)))
                continue
            trail.pop()
            fd, left = os.open("..", os.O_RDONLY, dir_fd=fd), fd
            os.close(left)
            # If the folder has been moved meanwhile, `..` is not ours to empty.
            if not os.path.samestat(os.fstat(fd), trail[-1][1]):
                return
            with suppress(OSError):
                os.rmdir(name, dir_fd=fd)
        os.rmdir(path)
    except OSError:
        pass
    finally:
        os.close(fd)


def mount_of(path: str) -> str:
    """Returns the id of the mount that holds a path. Unlike a device number, it tells bind mounts apart."""
    fd = os.open(path, os.O_PATH)
    try:
        return read_text(f"/proc/self/fdinfo/{fd}").partition("mnt_id:")[2].split()[0]
    finally:
        os.close(fd)


@contextmanager
def building(final: str) -> Iterator[str]:
    """Yields a folder that becomes `final` only if the block succeeds. The caller holds a lock that
    excludes other builders in the same parent, so the one staging name also clears a killed build."""
    staging = os.path.join(os.path.dirname(final), ".building")
    remove_tree(staging)
    os.mkdir(staging)
    os.chmod(staging, 0o755)
    try:
        yield staging
        os.rename(staging, final)
    finally:
        remove_tree(staging)


@contextmanager
def short_path(path: str) -> Iterator[str]:
    """Yields a short path to the same file.

    A socket's path may have only 107 bytes, and the path of a Mesos sandbox has more."""
    fd = os.open(os.path.dirname(path), os.O_PATH)
    try:
        yield f"/proc/self/fd/{fd}/{os.path.basename(path)}"
    finally:
        os.close(fd)


def listen(path: str, kind: "socket.SocketKind") -> "socket.socket":
    import socket

    listener = socket.socket(socket.AF_UNIX, kind)
    with short_path(path) as short:
        listener.bind(short)
    listener.listen()
    listener.setblocking(False)
    return listener
