"""Lends a process's standard streams to the runtime, which gives them to the task's user."""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress

_NULL = os.makedev(1, 3)


def _is_null(found: os.stat_result) -> bool:
    return stat.S_ISCHR(found.st_mode) and found.st_rdev == _NULL


def open_containers_null(init: int) -> int | None:
    """Opens the /dev/null of the container that has this init. Returns None if a volume has replaced it."""
    with suppress(OSError):
        path = os.open(f"/proc/{init}/root/dev/null", os.O_PATH)
        try:
            if _is_null(os.fstat(path)):
                return os.open(f"/proc/self/fd/{path}", os.O_RDWR)
        finally:
            os.close(path)
    return None


class LentStreams:
    """The descriptors that the runtime gets for one process of the user `uid`.

    crun would give the host's /dev/null to that user, so the container's own, `null`, takes its place. With
    no `stdio` the process gets a new terminal, and the runtime needs no streams."""

    def __init__(self, stdio: Sequence[int] | None, uid: int, null: int | None) -> None:
        self._uid = uid
        self._devices: list[tuple[int, os.stat_result]] = []
        self.fds: list[int | None] = [null] * 3
        for number, fd in enumerate(stdio or ()):
            found = os.fstat(fd)
            if _is_null(found) and null is not None:
                continue
            self.fds[number] = fd
            if stat.S_ISCHR(found.st_mode) and found.st_uid != uid:
                self._devices.append((os.dup(fd), found))
            elif stat.S_ISFIFO(found.st_mode) and uid and os.geteuid() == 0:
                # The process can then open /dev/stderr and the like. crun 0.17 does not do this itself.
                with suppress(OSError):
                    os.fchown(fd, uid, -1)

    def take_back(self) -> None:
        """Returns the caller's terminal to its owner. Call this once the runtime has returned."""
        for fd, before in self._devices:
            if os.fstat(fd).st_uid == self._uid:
                with suppress(OSError):
                    os.fchown(fd, before.st_uid, before.st_gid)
            os.close(fd)
