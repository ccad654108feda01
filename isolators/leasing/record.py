"""What a lease records, and the folders in which users show their leases to each other."""

import os

from msgspec import Struct

from isolators.base import linux
from isolators.base.storage import Record, read_text

ROOTS_STATE = "/var/lib/gpuexec"
SHARED_FOLDER = f"{ROOTS_STATE}-leases"
NOT_SHARED = f"{ROOTS_STATE}/leases-not-shared"
"""This file says that the operator has turned sharing off."""
ROOTS_FOLDER, USERS_FOLDER = f"{SHARED_FOLDER}/root", f"{SHARED_FOLDER}/users"

PROMISE = "promise-"
"""Starts the id of a lease by which a scheduler keeps GPUs for its queue. If a task's id follows, that task
takes the promise over."""

# Counted from the field after the command's name in /proc/PID/stat.
_START_TIME = 19


def own_shared_folder() -> str:
    """Returns the folder in which this process publishes its leases.

    Write access decides, because inside a user namespace anyone's user id is 0."""
    return ROOTS_FOLDER if os.access(ROOTS_FOLDER, os.W_OK) else USERS_FOLDER


def _namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def _start_time(pid: int) -> int | None:
    fields = read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return int(fields[_START_TIME]) if fields else None


class ProcessId(Struct, frozen=True):
    """A PID, with the facts that tell its process from a later one that has the same number."""

    boot_id: str
    namespace: int
    pid: int
    started: int | None

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        return cls(linux.boot_id(), _namespace(), pid, _start_time(pid))

    def has_ended(self) -> bool:
        """Whether the process is known to have ended. From another PID namespace that cannot be known."""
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
    """The container's short id, for the ledger."""
    driver: str = ""
    """The driver's version, for the ledger."""


class Lease(Record):
    """The record that one task holds some GPUs, or is waiting for them."""

    task_id: str
    holder: str
    since: float
    """The lease's place in the queue: later than every earlier lease's, whatever the clock does."""
    held: list[str] = []  # noqa: RUF012
    awaited: list[str] = []  # noqa: RUF012
    needed: int = 0
    """How many of the awaited GPUs the task needs."""
    keeper: ProcessId | None = None
    """The scheduler that has written a promise, which lasts only while that process lives."""
    tenant: Tenant | None = None
    is_unkillable: bool = False
    memory: int = 0
    """The bytes of the task's share of its one GPU. It is zero for a task that has whole GPUs."""
    party: str | None = None
    """Leases of one party, such as the ranks of a Slurm step, are one holder, and may hold the same GPUs."""
    is_queues: bool = False
    """Whether the holder is a queue's job, whose id and user everyone may see."""

    @property
    def shown_holder(self) -> str:
        return f"{self.holder}, which cannot be killed" if self.is_unkillable else self.holder

    @property
    def process(self) -> ProcessId | None:
        """The process that the lease lasts for, if it is not the lease of one of gpuexec's own tasks."""
        return self.tenant.process if self.tenant else self.keeper

    def is_with(self, other: "Lease") -> bool:
        """Whether this lease is `other`, or is promised to it, or counts as one holder with it."""
        both_share = self.tenant and self.tenant.shares and other.tenant and other.tenant.shares
        return self.task_id.removeprefix(PROMISE) == other.task_id or bool(
            both_share or (self.party and self.party == other.party)
        )
