"""Which task holds which GPU, shared by every gpuexec on the host through the state folder.

A lease is one file for each task. It is removed only by that task's clean-up, which first proves that
the task's processes are gone. A task that waits has a lease too, as its place in the queue. Another
engine's container has no clean-up of ours, so its lease names a tenant and ends with that.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from msgspec.structs import replace

from isolators.base import storage
from isolators.base.tenant import ProcessId, Tenant
from isolators.errors import Failure


class Leasable(Protocol):
    """An accelerator of any make, or a part of one."""

    @property
    def uuid(self) -> str: ...

    @property
    def label(self) -> str:
        """What the host calls it."""


U = TypeVar("U", bound=Leasable)


class Lease(storage.Record):
    """The record that one task holds some GPUs, or is waiting for them."""

    task_id: str
    holder: str
    since: float
    """Its place in the queue: later than that of every lease before it, whatever the clock does."""
    held: list[str] = []  # noqa: RUF012
    awaited: list[str] = []  # noqa: RUF012
    tenant: Tenant | None = None
    is_unkillable: bool = False

    @property
    def shown_holder(self) -> str:
        return self.holder + ", which cannot be killed" * self.is_unkillable

    @property
    def shares(self) -> bool:
        return self.tenant is not None and self.tenant.shares


class Busy(Failure):
    pass


class Leases:
    """The leases in one state folder."""

    def __init__(self, state_dir: str) -> None:
        self.folder = f"{state_dir}/leases"

    def _path(self, task_id: str) -> str:
        return f"{self.folder}/{task_id}.json"

    def _locked(self, patience: float = storage.BRIEF_LOCK_SECONDS) -> AbstractContextManager[None]:
        return storage.locked(self.folder, patience=patience)

    def all(self) -> list[Lease]:
        paths = (f"{self.folder}/{name}" for name in storage.list_folder(self.folder))
        return [lease for lease in (storage.read_record(path, Lease) for path in paths) if lease]

    def holders(self) -> dict[str, str]:
        names: dict[str, list[str]] = {}
        for lease in self.all():
            for uuid in lease.held:
                names.setdefault(uuid, []).append(lease.shown_holder)
        return {uuid: ", ".join(holders) for uuid, holders in names.items()}

    def _obstacles(self, mine: Lease, since: float) -> Mapping[str, str]:
        """Earlier waiters go first, or a stream of small tasks would starve a large one."""
        others = [lease for lease in self.all() if lease.task_id != mine.task_id]
        others = [lease for lease in others if not (lease.shares and mine.shares)]
        earlier = (lease for lease in others if lease.since < since)
        return {
            **{uuid: f"promised to {lease.holder}" for lease in earlier for uuid in lease.awaited},
            **{uuid: f"held by {lease.shown_holder}" for lease in others for uuid in lease.held},
        }

    def take(
        self,
        task_id: str,
        holder: str,
        pool: Sequence[U],
        count: int,
        choose: Callable[[Sequence[U]], list[U]] = list,
        *,
        queue: bool = False,
        granted: bool = False,
        tenant: Tenant | None = None,
        kind: str = "GPU",
    ) -> list[U]:
        """Leases `count` of the pool, or raises Busy, having joined the queue if `queue` is set.
        Those that a scheduler has `granted` are not subject to the queue."""
        with self._locked():
            mine = storage.read_record(self._path(task_id), Lease)
            since = mine.since if mine else storage.later_than(*(lease.since for lease in self.all()))
            lease = Lease(task_id=task_id, holder=holder, since=since, tenant=tenant)
            obstacles = self._obstacles(lease, 0 if granted else since)
            free = [unit for unit in pool if unit.uuid not in obstacles]
            if len(free) >= count:
                chosen = choose(free)[:count]
                lease.held = [unit.uuid for unit in chosen]
                storage.write_record(self._path(task_id), lease)
                return chosen
            lease.awaited = [unit.uuid for unit in pool]
            if queue and lease != mine:
                storage.write_record(self._path(task_id), lease)
        taken = "; ".join(
            f"{kind} {unit.label} is {obstacles[unit.uuid]}" for unit in pool if unit not in free
        )
        if granted:
            raise Busy(
                f"the agent granted a {kind} that is in use: {taken}",
                "Keep the agent's GPUs out of gpu.leasable in the config, so that `gpuexec run` leaves them.",
            )
        raise Busy(
            f"the task needs {count} of this host's {kind}s and {len(free)} are free: {taken}",
            "Queue for them with --wait DURATION.",
        )

    def hand_over(self, task_id: str, process: ProcessId) -> None:
        """From the process that set a container up to the container's own."""
        with self._locked():
            if (lease := storage.read_record(self._path(task_id), Lease)) and lease.tenant:
                lease.tenant = replace(lease.tenant, process=process)
                storage.write_record(self._path(task_id), lease)

    def mark_unkillable(self, task_id: str) -> None:
        """It takes no lock, because nothing else rewrites the lease of a task that has started."""
        if (lease := storage.read_record(self._path(task_id), Lease)) and not lease.is_unkillable:
            storage.write_record(self._path(task_id), replace(lease, is_unkillable=True))

    def _tenant_lives(self, task_id: str) -> bool:
        lease = storage.read_record(self._path(task_id), Lease)
        return bool(lease and lease.tenant and not lease.tenant.process.has_ended())

    def release_unless_tenant_lives(self, task_id: str, patience: float = storage.BRIEF_LOCK_SECONDS) -> None:
        if not self._tenant_lives(task_id):
            # It may be just being handed over.
            with self._locked(patience):
                if not self._tenant_lives(task_id):
                    self.release(task_id)

    def release(self, task_id: str) -> None:
        storage.remove_file(self._path(task_id))
        storage.remove_unfinished(self._path(task_id))
