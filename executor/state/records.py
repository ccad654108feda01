"""The state folder's record of each task, and the clean-up that any process can do from it.

A supervisor holds a lock on tasks/ID for as long as it lives, so a folder that can be locked is a
crashed task's. Nothing here relies on a PID, because processes in other PID namespaces read it too.
"""

import fcntl
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

from executor.job.request import PRIVATE_FOLDER, AgentContainer
from executor.state.history import History
from isolators.base import linux, log, storage
from isolators.base.cgroups import TaskCgroups
from isolators.base.leases import Leases
from isolators.errors import Failure

DOCKER_FILE = "docker.json"

_OWN_PATIENCE = 10.0
_SWEEP_PATIENCE = 1.0

_locks: dict[str, int] = {}


class TaskRecord(storage.Record):
    id: str
    holder: str
    created: float
    boot_id: str
    cgroups: TaskCgroups
    scratch: str
    """Holds the overlay's upper folder and the runtime's files."""
    scratch_on_host: str
    sandbox: str
    """The one folder of ours that the task may write to."""
    rootless: bool = False
    backend: str | None = None
    folder: str = ""
    """tasks/ID, as the task's own supervisor and launcher see it."""


class _Uses(storage.Record):
    paths: list[str]


def _tasks(state_dir: str) -> str:
    return f"{state_dir}/tasks"


def folder_of(state_dir: str, task_id: str) -> str:
    return f"{_tasks(state_dir)}/{task_id}"


def live_ids(state_dir: str) -> list[str]:
    return storage.list_folder(_tasks(state_dir))


def lock_of(task_id: str) -> int:
    return _locks[task_id]


def _has_own_rootfs(agent: AgentContainer | None) -> bool:
    return agent is not None and agent.sandbox != agent.sandbox_on_host


def _keeps_scratch_in_state(state_dir: str, agent: AgentContainer) -> bool:
    """If an executor in its own root filesystem is destroyed, the next cannot see its sandbox, but shares
    its state folder. One that is only a folder of the executor's image may not be able to hold an overlay."""
    return _has_own_rootfs(agent) and storage.mount_of(state_dir) != storage.mount_of("/")


def create(
    state_dir: str,
    holder: str,
    controllers: Collection[str] | None = None,
    agent: AgentContainer | None = None,
    backend: str | None = None,
) -> TaskRecord:
    """`controllers` names those that will have a limit. With None there will be no cgroups."""
    task_id = storage.random_name()
    folder = scratch = scratch_on_host = folder_of(state_dir, task_id)
    storage.make_folder(state_dir)
    if agent and not _keeps_scratch_in_state(state_dir, agent):
        # In the sandbox, what the task writes to its root counts towards its disk.
        below = f"{PRIVATE_FOLDER}/{task_id}"
        scratch, scratch_on_host = f"{agent.sandbox}/{below}", f"{agent.sandbox_on_host}/{below}"
    rootless = os.geteuid() != 0
    record = TaskRecord(
        id=task_id,
        holder=holder,
        created=time.time(),
        boot_id=linux.boot_id(),
        rootless=rootless,
        backend=backend,
        folder=folder,
        cgroups=TaskCgroups.none()
        if rootless or controllers is None
        else TaskCgroups.plan(f"gpuexec-{task_id}", controllers, confined=agent is not None),
        scratch=scratch,
        scratch_on_host=scratch_on_host,
        sandbox=f"{agent.sandbox if agent else History(state_dir).folder_of(task_id)}/sandbox",
    )
    # This keeps a sweep from finding the folder between its making and its locking.
    with storage.locked(_tasks(state_dir), shared=True):
        _locks[task_id] = os.open(storage.make_folder(folder), os.O_RDONLY)
        fcntl.flock(_locks[task_id], fcntl.LOCK_EX)
    storage.write_record(f"{folder}/record.json", record)
    storage.make_folder(scratch)
    return record


@contextmanager
def using(state_dir: str, task_id: str) -> Iterator[list[str]]:
    """Keeps `gc` out during the block, and afterwards off the stored folders added to the list."""
    path, added = f"{folder_of(state_dir, task_id)}/uses.json", list[str]()
    with storage.locked(state_dir, shared=True):
        yield added
        earlier = storage.read_record(path, _Uses)
        relative = [os.path.relpath(folder, state_dir) for folder in added]
        storage.write_record(path, _Uses(paths=(earlier.paths if earlier else []) + relative))


def holder(state_dir: str, task_id: str) -> Callable[[Sequence[str]], None]:
    def hold(folders: Sequence[str]) -> None:
        with using(state_dir, task_id) as in_use:
            in_use += folders

    return hold


@contextmanager
def stand_in(state_dir: str, name: str) -> Iterator[TaskRecord]:
    """A record with no task, for a command that must keep stored folders from `gc` as a task does."""
    record = create(state_dir, name)
    try:
        yield record
    finally:
        remove(state_dir, record)
        os.close(_locks.pop(record.id))


@contextmanager
def collecting(state_dir: str) -> Iterator[set[str]]:
    """Keeps launches from taking anything up, and yields the stored folders that are in use."""
    with storage.locked(state_dir):
        yield in_use(state_dir)


def in_use(state_dir: str) -> set[str]:
    paths = (f"{folder_of(state_dir, name)}/uses.json" for name in storage.list_folder(_tasks(state_dir)))
    uses = filter(None, (storage.read_record(path, _Uses) for path in paths))
    return {f"{state_dir}/{path}" for one in uses for path in one.paths}


def release(state_dir: str, record: TaskRecord, patience: float = _OWN_PATIENCE) -> bool:
    """Kills what is left of the task and frees its GPUs. False means that a process may remain."""
    if record.rootless:
        from executor.backends.rootless.ending import rootless_task_has_ended

        if not rootless_task_has_ended(folder_of(state_dir, record.id), patience):
            return False
    elif record.boot_id == linux.boot_id() and not record.cgroups.remove(
        patience, planned_here=record.id in _locks
    ):
        return False
    if record.backend == "docker":
        from executor.backends.docker import leftovers

        if not leftovers.remove(state_dir, record.id, patience):
            return False
    Leases(state_dir).release(record.id)
    return True


def remove(state_dir: str, record: TaskRecord, patience: float = 0.0) -> None:
    if release(state_dir, record, patience):
        remove_files(state_dir, record)


def remove_files(state_dir: str, record: TaskRecord) -> None:
    """Only for a task that has been released."""
    History(state_dir).close(record.id)
    for folder in dict.fromkeys((record.scratch, record.scratch_on_host, folder_of(state_dir, record.id))):
        # A damaged record must not aim the removal at anything else.
        if os.path.basename(folder) == record.id:
            storage.remove_tree(folder)
    # An executor that is given no state folder has one in its sandbox, whose images no one will use again.
    if state_dir == f"{os.path.dirname(record.sandbox)}/{PRIVATE_FOLDER}/state" and not live_ids(state_dir):
        storage.remove_tree(state_dir)


def _is_left_to_the_host(record: TaskRecord) -> bool:
    """Whether the task has files in a Mesos sandbox that this process cannot see. After a reboot the record
    goes anyway, because the host may have no gpuexec, and the agent removes old sandboxes itself."""
    in_a_sandbox = os.path.basename(os.path.dirname(record.scratch_on_host)) == PRIVATE_FOLDER
    return in_a_sandbox and not os.path.isdir(record.scratch_on_host) and record.boot_id == linux.boot_id()


def _clean_up(state_dir: str, task_id: str, patience: float, *, sees_host: bool = True) -> None:
    folder = folder_of(state_dir, task_id)
    if record := storage.read_record(f"{folder}/record.json", TaskRecord):
        log.info("cleaning up after %s", record.holder)
        if sees_host or not _is_left_to_the_host(record):
            remove(state_dir, record, patience)
        elif release(state_dir, record, patience):
            History(state_dir).close(task_id)
            storage.remove_file(f"{folder}/uses.json")
    else:
        # The record comes before anything else, so only a power cut can leave a lease with none.
        Leases(state_dir).release(task_id)
        storage.remove_tree(folder)


def _supervisor_is_gone(folder: str, *, wait: bool) -> bool:
    with suppress(BlockingIOError, FileNotFoundError):
        fd = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(fd, fcntl.LOCK_SH if wait else fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True
        finally:
            os.close(fd)
    return False


def clean_up_after(state_dir: str, task_id: str) -> None:
    if _supervisor_is_gone(folder_of(state_dir, task_id), wait=True):
        _clean_up(state_dir, task_id, _OWN_PATIENCE)


def sweep(state_dir: str, agent: AgentContainer | None = None) -> None:
    """Cleans up after every crashed task. Each step can be repeated, so sweeps need not take turns.

    `agent` is the Mesos container that the caller runs in."""
    leases = Leases(state_dir)
    if not storage.list_folder(_tasks(state_dir)) and not storage.list_folder(leases.folder):
        return
    with storage.locked(_tasks(state_dir)):
        names = storage.list_folder(_tasks(state_dir))
        crashed = [name for name in names if _supervisor_is_gone(folder_of(state_dir, name), wait=False)]
        # A lease with no folder is another engine's container's, or an operator has removed the folder.
        for name in {name.removesuffix(".json") for name in storage.list_folder(leases.folder)} - set(names):
            leases.release_unless_tenant_lives(name)
    docker_is_silent = False
    for task_id in crashed:
        in_docker = f"{folder_of(state_dir, task_id)}/{DOCKER_FILE}"
        if docker_is_silent and os.path.exists(in_docker):
            continue
        try:
            _clean_up(state_dir, task_id, _SWEEP_PATIENCE, sees_host=not _has_own_rootfs(agent))
        except (OSError, Failure) as error:
            log.warning("cannot clean up %s: %s", folder_of(state_dir, task_id), error)
        docker_is_silent |= os.path.exists(in_docker)
