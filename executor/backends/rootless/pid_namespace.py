"""Finds and measures the processes of a task without root, which has no cgroup to list them.

They are those of its PID namespace. A locked file, which its init holds open as standard input, tells whether
any are left.
"""

import fcntl
import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress

from isolators.base.child import wait_readable
from isolators.base.storage import read_text

_INIT_LOCK = "init.lock"


def _having(link: str, wanted: os.stat_result) -> Iterator[tuple[int, int]]:
    """Yields each process whose /proc/PID/`link` leads to `wanted`, with a pidfd for it."""

    def has_it(pid: str) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.stat(f"/proc/{pid}/{link}"), wanted)
        return False

    for pid in filter(has_it, filter(str.isdecimal, os.listdir("/proc"))):
        try:
            pidfd = os.pidfd_open(int(pid))
        except ProcessLookupError:
            continue
        try:
            # The number may have passed to another process before its pidfd was opened.
            if has_it(pid) and not wait_readable(pidfd, 0):
                yield int(pid), pidfd
        finally:
            os.close(pidfd)


class PidNamespace:
    """Lists and measures a rootless task's processes, as a cgroup does for any other task."""

    def __init__(self, init: int) -> None:
        # While this descriptor is open, no other namespace can get the same inode number.
        self._fd = os.open(f"/proc/{init}/ns/pid", os.O_RDONLY)

    def close(self) -> None:
        os.close(self._fd)

    def members(self) -> list[int]:
        return [pid for pid, _ in _having("ns/pid", os.fstat(self._fd))]

    def _sum(self, fields: slice) -> int:
        stats = (read_text(f"/proc/{pid}/stat").rpartition(")")[2].split() for pid in self.members())
        return sum(int(value) for stat in stats for value in stat[fields])

    def cpu_seconds(self) -> float:
        """Returns the CPU time of the live processes, and of the children that they have waited for."""
        return self._sum(slice(11, 15)) / os.sysconf("SC_CLK_TCK")

    def memory_used(self) -> int:
        return self._sum(slice(21, 22)) * os.sysconf("SC_PAGE_SIZE")


def make_init_lock(folder: str) -> int:
    """Makes and locks the file that the init is to hold as its standard input."""
    fd = os.open(f"{folder}/{_INIT_LOCK}", os.O_RDONLY | os.O_CREAT, 0o600)
    fcntl.flock(fd, fcntl.LOCK_EX)
    return fd


def end_lock_holders(folder: str, seconds: float) -> bool:
    """Kills the processes that hold the init's lock, and returns whether they are gone. The lock tells that
    even of processes that this one cannot see."""
    deadline = time.monotonic() + seconds
    try:
        with open(f"{folder}/{_INIT_LOCK}") as lock:
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    return True
                if time.monotonic() > deadline:
                    return False
                for _, pidfd in _having("fd/0", os.fstat(lock.fileno())):
                    with suppress(ProcessLookupError):
                        signal.pidfd_send_signal(pidfd, signal.SIGKILL)
                # A lock's release gives no notice that can be waited for with a time limit.
                time.sleep(0.01)
    except FileNotFoundError:
        return True
