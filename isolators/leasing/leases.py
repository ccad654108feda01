"""Which task holds which GPU, shared by every gpuexec on the host through the state folder.

A lease is one file for each task. It is removed only by that task's clean-up, which first proves that
the task's processes are gone. A task that waits has a lease too, as its place in the queue. gpuexec
does not clean up after another engine's container, so that lease names a tenant, and ends when it does.

Each user has a state folder of their own. Where SHARED_FOLDER exists, leases are published there too.
"""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Protocol, TypeVar

from msgspec.structs import replace

from isolators.base import linux, storage
from isolators.base.units import Size
from isolators.errors import Failure
from isolators.leasing.quarantine import Drains, Quarantine
from isolators.leasing.record import (
    NOT_SHARED,
    PROMISE,
    ROOTS_FOLDER,
    ROOTS_STATE,
    USERS_FOLDER,
    Lease,
    ProcessId,
    Tenant,
    own_shared_folder,
)

_RACES = 30


class Leasable(Protocol):
    """What leasing needs to know of a GPU or a MIG instance."""

    @property
    def uuid(self) -> str: ...

    @property
    def memory(self) -> int: ...

    @property
    def label(self) -> str:
        """The GPU's name in messages, such as its number."""


U = TypeVar("U", bound=Leasable)


class Busy(Failure):
    pass


def shares_in(leases: Iterable[Lease], but_for: str | None = None) -> Counter[str]:
    """Returns the bytes of each GPU that tasks other than `but_for` have as their shares."""
    shares = Counter[str]()
    for lease in leases:
        if lease.memory and lease.task_id.removeprefix(PROMISE) != but_for:
            shares.update(dict.fromkeys(lease.awaited if lease.keeper else lease.held, lease.memory))
    return shares


def packed(units: Sequence[U], shares: Mapping[str, int]) -> list[U]:
    """Orders GPUs for a new share: those that are shared already, and the fullest first, so whole ones stay
    free."""
    return sorted(units, key=lambda unit: (unit.uuid not in shares, unit.memory - shares.get(unit.uuid, 0)))


def _obstacles(mine: Lease, since: float, leases: Sequence[Lease], pool: Sequence[U]) -> dict[str, str]:
    """Says, for each GPU that `mine` cannot have, why not.

    A GPU that an earlier task awaits counts too, or a stream of small tasks would starve a large one."""
    others = [lease for lease in leases if not lease.is_with(mine)]
    # A promise of a share counts as that share. A task that waits for one holds the line like any other.
    earlier = (lease for lease in others if lease.since < since and not (lease.keeper and lease.memory))
    found = {uuid: f"promised to {lease.holder}" for lease in earlier for uuid in lease.awaited}
    shares = shares_in(others)
    for unit in pool:
        if unit.uuid in shares and shares[unit.uuid] + (mine.memory or unit.memory) > unit.memory:
            found[unit.uuid] = f"shared, with {Size(max(unit.memory - shares[unit.uuid], 0))} left"
    whole = (lease for lease in others if not lease.memory)
    return found | {uuid: f"held by {lease.shown_holder}" for lease in whole for uuid in lease.held}


class Leases:
    """The leases in one state folder."""

    def __init__(self, state_dir: str) -> None:
        self._state_dir, self.folder = state_dir, f"{state_dir}/leases"

    @property
    def is_shared(self) -> bool:
        """Whether all users see each other's leases. That can begin or end while a task waits."""
        return os.path.isdir(USERS_FOLDER)

    def _path(self, task_id: str) -> str:
        return f"{self.folder}/{task_id}.json"

    def _locked(self, patience: float = storage.BRIEF_LOCK_SECONDS) -> AbstractContextManager[None]:
        return storage.locked(self.folder, patience=patience)

    def all(self) -> list[Lease]:
        paths = (f"{self.folder}/{name}" for name in storage.list_folder(self.folder))
        return [lease for lease in (storage.read_record(path, Lease) for path in paths) if lease]

    def of_all_users(self) -> list[Lease]:
        own = self.all()
        if not self.is_shared:
            return own
        from isolators.leasing import shared_leases

        return [*own, *shared_leases.others({lease.task_id for lease in own})]

    def _write(self, lease: Lease) -> None:
        storage.write_record(self._path(lease.task_id), lease)
        if self.is_shared:
            from isolators.leasing import shared_leases

            shared_leases.publish(lease)
            shared_leases.note_state_folder(self._state_dir)

    def share(self) -> None:
        """Has all users respect each other's leases, and root's quarantines and drains. Only root can."""
        from isolators.leasing import shared_leases

        shared_leases.start_sharing()
        with self._locked():
            for lease in self.all():
                self._write(lease)
        for kind in Quarantine, Drains:
            kind(self._state_dir).publish_all()

    def share_by_default(self) -> None:
        """Begins sharing when root first uses the host's own state folder, unless the operator has said
        no."""
        if self._state_dir == ROOTS_STATE and not (self.is_shared or os.path.exists(NOT_SHARED)):
            # A host whose /var/lib is read-only has no other users' leases to share.
            with suppress(OSError):
                self.share()

    def promise(self, lease: Lease) -> None:
        """Writes a scheduler's promise. It takes no lock, since a promise holds no GPU."""
        storage.make_folder(self.folder)
        self._write(lease)

    def watch(self) -> int:
        """Returns a descriptor that turns readable when a lease changes."""
        shared = [ROOTS_FOLDER, USERS_FOLDER] if self.is_shared else []
        return linux.watch_folder(storage.make_folder(self.folder), *shared)

    def holders(self) -> dict[str, str]:
        names: dict[str, list[str]] = {}
        for lease in self.of_all_users():
            for uuid in lease.held:
                names.setdefault(uuid, []).append(lease.shown_holder)
        return {uuid: ", ".join(holders) for uuid, holders in names.items()}

    def promises(self) -> dict[str, str]:
        """Returns the first task that waits for each GPU which nobody holds."""
        leases = sorted(self.of_all_users(), key=lambda lease: -lease.since)
        held = {uuid for lease in leases for uuid in lease.held}
        return {uuid: lease.holder for lease in leases for uuid in lease.awaited if uuid not in held}

    def is_waiting(self, task_id: str) -> bool:
        lease = storage.read_record(self._path(task_id), Lease)
        return bool(lease and lease.awaited)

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
        memory: int = 0,
        party: str | None = None,
        barred: Mapping[str, str] = {},
    ) -> list[U]:
        """Leases `count` of the pool, or raises Busy, having joined the queue if `queue` is set.
        GPUs that a Mesos agent has `granted` are not subject to the queue, or to other users.

        With `memory`, the task gets a share of one GPU. `barred` says why the caller rules some GPUs out."""
        known = self.all if granted else self.of_all_users
        with self._locked():
            mine = storage.read_record(self._path(task_id), Lease)
            promise = None if granted else storage.read_record(self._path(PROMISE + task_id), Lease)
            place = mine or promise
            since = place.since if place else storage.later_than(*(lease.since for lease in known()))
            lease = Lease(
                task_id=task_id, holder=holder, since=since, tenant=tenant, memory=memory, party=party
            )
            lease.is_queues = bool(place and place.is_queues)
            for _ in range(_RACES):
                obstacles = {**barred, **_obstacles(lease, 0 if granted else since, leases := known(), pool)}
                free = [unit for unit in pool if unit.uuid not in obstacles]
                if len(free) < count:
                    break
                promised = [unit for unit in free if promise and unit.uuid in promise.awaited]
                free = promised if len(promised) >= count else free
                chosen = (packed(free, shares_in(leases, task_id)) if memory else choose(free))[:count]
                self._write(replace(lease, held=[unit.uuid for unit in chosen]))
                # Other users do not take our lock, so one may have made the same choice meanwhile.
                obstacles = _obstacles(lease, 0, known(), chosen) if self.is_shared else {}
                if not any(unit.uuid in obstacles for unit in chosen):
                    if promise:
                        self.release(promise.task_id)
                    return chosen
                self._write(mine := lease)
                free = [unit for unit in pool if unit.uuid not in obstacles]
                time.sleep(os.urandom(1)[0] / 5000)
            if (
                queue
                and (waiting := replace(lease, awaited=[unit.uuid for unit in pool], needed=count)) != mine
            ):
                self._write(waiting)
        taken = "; ".join(f"GPU {unit.label} is {obstacles[unit.uuid]}" for unit in pool if unit not in free)
        if granted:
            raise Busy(
                f"the agent granted a GPU that is in use: {taken}",
                "Keep the agent's GPUs out of gpu.leasable in the config, so that `gpuexec run` leaves them.",
            )
        lack = f"{count} of this host's GPUs and {len(free)} are free"
        if memory:
            lack = f"{Size(memory)} of one GPU, and none has that free"
        raise Busy(f"the task needs {lack}: {taken}", "Queue for them with --wait DURATION.")

    def tie_to_process(self, task_id: str, process: ProcessId) -> None:
        """Ties a tenant's lease to the container's first process, in place of the process that set it up."""
        with self._locked():
            if (lease := storage.read_record(self._path(task_id), Lease)) and lease.tenant:
                lease.tenant = replace(lease.tenant, process=process)
                self._write(lease)

    def mark_unkillable(self, task_id: str) -> None:
        """Notes in a task's lease that the task cannot be killed.

        No lock is taken, because nothing else rewrites the lease of a task that has started."""
        if (lease := storage.read_record(self._path(task_id), Lease)) and not lease.is_unkillable:
            self._write(replace(lease, is_unkillable=True))

    def tenant_lives(self, task_id: str) -> bool:
        """Whether a lease that has no task is still in use, by another engine's container or a scheduler."""
        lease = storage.read_record(self._path(task_id), Lease)
        return bool(lease and lease.process and not lease.process.has_ended())

    def release_unless_tenant_lives(self, task_id: str, patience: float = storage.BRIEF_LOCK_SECONDS) -> None:
        """Removes a lease that has no task, unless its container still runs.

        This can wait for the leases' lock, so it must not be called on the loop."""
        if not self.tenant_lives(task_id):
            # The lease may be just passing to the container's first process, which happens under the lock.
            with self._locked(patience):
                if not self.tenant_lives(task_id):
                    self.release(task_id)

    def release(self, task_id: str) -> None:
        """Removes the lease of a task whose processes are proved gone. It takes no lock, and never waits."""
        if self.is_shared:
            with suppress(OSError):
                os.unlink(f"{own_shared_folder()}/{task_id}.json")
        storage.remove_file(self._path(task_id))
        storage.remove_unfinished(self._path(task_id))
