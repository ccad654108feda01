"""A container that another engine runs, as the holder of a lease."""

import os

from msgspec import Struct

from isolators.base import linux
from isolators.base.storage import read_text

# Counted from the field after the command's name in /proc/PID/stat.
_START_TIME = 19


def _namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def _start_time(pid: int) -> int | None:
    fields = read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return int(fields[_START_TIME]) if fields else None


class ProcessId(Struct, frozen=True):
    """A PID, with all that keeps it from being taken for another process."""

    boot_id: str
    namespace: int
    pid: int
    started: int | None

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        return cls(linux.boot_id(), _namespace(), pid, _start_time(pid))

    def has_ended(self) -> bool:
        """False where that cannot be told, as from another PID namespace."""
        if self.boot_id != linux.boot_id() or self.started is None:
            return True
        return self.namespace == _namespace() and _start_time(self.pid) != self.started


class Tenant(Struct, frozen=True):
    """What a lease records of another engine's container, so that its end can be noticed."""

    process: ProcessId
    """The container's first process. The kernel ends the others of its PID namespace before it."""
    shares: bool
    """Two tenants that both share may hold one GPU."""
    volume: str | None
    container: str = ""
    driver: str = ""
    """These two are for the ledger: the container's short id, and the driver's version."""
