"""Locks on single bytes of a file on shared storage, and the check that other hosts will see them.

They are the locks of an open file description, so each lasts until its descriptor's last copy is closed.
"""

import errno
import fcntl
import os
import struct
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from isolators.base import mount_table, storage
from isolators.errors import Failure

_FLOCK = struct.Struct("hhqqi4x")
_GATE, _FIRST_SEAT, _SEATS = 0, 2, 1 << 60
_GATE_PAUSE = 0.01
_UNSUPPORTED = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL
# With these options of NFS, Lustre and SMB a lock succeeds, but only this host knows of it.
_LOCAL_ONLY = "nolock", "local_lock=all", "local_lock=posix", "localflock", "nobrl"
_REMEDY = (
    "Mount it with locks that all hosts share: NFS without nolock or local_lock, Lustre with flock, or SMB "
    "without nobrl. Or give the folder as a volume, which gpuexec does not lock."
)


def check_options(options: Collection[str]) -> None:
    """Refuses a filesystem whose mount options keep its locks from other hosts."""
    for option in _LOCAL_ONLY:
        if option in options:
            raise Failure(f"`resume` is mounted with {option}, so other hosts do not see its locks", _REMEDY)


def check_filesystem(fd: int) -> None:
    if mounted := mount_table.of_descriptor(fd):
        check_options(mounted.options)


def _call(fd: int, command: int, kind: int, start: int, length: int) -> int:
    try:
        answer = fcntl.fcntl(fd, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            raise Failure(f"the filesystem of `resume` has no locks: {error.strerror}", _REMEDY) from error
        raise
    return int(_FLOCK.unpack(answer)[0])


def _set(fd: int, kind: int, byte: int) -> bool:
    try:
        _call(fd, fcntl.F_OFD_SETLK, kind, byte, 1)
    except (BlockingIOError, PermissionError):
        return False
    return True


@contextmanager
def gate(fd: int, path: str) -> Iterator[None]:
    """Runs a short block while no other launch, even of the same gang, runs such a block on this file."""
    deadline = time.monotonic() + storage.BRIEF_LOCK_SECONDS
    while not _set(fd, fcntl.F_WRLCK, _GATE):
        if time.monotonic() > deadline:
            raise Failure(
                f"another launch has kept {path} locked for {storage.BRIEF_LOCK_SECONDS:g} s",
                "Check that the storage answers on every host, and try again.",
            )
        time.sleep(_GATE_PAUSE)
    try:
        yield
    finally:
        _set(fd, fcntl.F_UNLCK, _GATE)


def try_to_hold(fd: int, party: int) -> bool:
    """Holds the file together with others of the same `party`, unless someone of another party holds it.

    Each party shares the lock of one byte. A newcomer locks its byte before it looks at all the others, so of
    two that come at once at least one sees the other and steps back."""
    seat = _FIRST_SEAT + party % _SEATS
    if not _set(fd, fcntl.F_RDLCK, seat):
        return False
    # A length of zero reaches to the last possible byte.
    others = (_GATE + 1, seat - _GATE - 1), (seat + 1, 0)
    if all(_call(fd, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, *span) == fcntl.F_UNLCK for span in others):
        return True
    _set(fd, fcntl.F_UNLCK, seat)
    return False
