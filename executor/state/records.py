"""The state folder's record of each live task, tasks/ID, from which any process can clean up after it.

A supervisor holds a lock on that folder for as long as it lives, so a folder that can be locked is a
crashed task's. Nothing here relies on a PID, because processes in other PID namespaces read the records too.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from executor.job.request import PRIVATE_FOLDER, Workspace
from executor.state.history import History
from isolators.base import linux, storage
from isolators.base.cgroups.task_cgroups import TaskCgroups

VOLUMES_FOLDER = "volumes"
"""The folder, in a task's scratch folder, of the volumes that end with the task. It counts as its disk."""
PUBLISHER_LOCK = "publisher"
"""A file in a task's scratch folder, locked by an image's publisher that the executor's exit would kill."""


class TaskRecord(storage.Record):
    """Where everything is that a task may leave behind. It is written before any of that exists."""

    id: str
    holder: str
    created: float
    boot_id: str
    cgroups: TaskCgroups
    scratch: str
    """The folder that holds the overlay's upper folder and the runtime's files."""
    scratch_on_host: str
    sandbox: str
    """The one folder of gpuexec's that the task may write to."""
    rootless: bool = False
    backend: str | None = None
    folder: str = ""
    """tasks/ID, as the task's own supervisor and launcher see it."""


class _Uses(storage.Record):
    paths: list[str]


def tasks_folder(state_dir: str) -> str:
    return f"{state_dir}/tasks"


def folder_of(state_dir: str, task_id: str) -> str:
    return f"{tasks_folder(state_dir)}/{task_id}"


def live_ids(state_dir: str) -> list[str]:
    return storage.list_folder(tasks_folder(state_dir))


def _scratch(state_dir: str, task_id: str, workspace: Workspace | None) -> tuple[str, str]:
    """Returns the path of a task's scratch folder, as seen here and as seen on the host.

    Under Mesos the folder is in the workspace, so that what a task writes to its root counts as its disk.
    An executor in its own root filesystem is the exception: if it is destroyed, the next executor cannot see
    its workspace, but does share its state folder. A state folder that is only a folder of the executor's
    image is not shared, and may be unable to hold an overlay, so the workspace is used then too."""
    if (
        workspace is None
        or workspace.is_the_sandbox
        or (workspace.is_in_own_rootfs and storage.mount_of(state_dir) != storage.mount_of("/"))
    ):
        return folder_of(state_dir, task_id), folder_of(state_dir, task_id)
    return f"{workspace.path}/{PRIVATE_FOLDER}/{task_id}", f"{workspace.on_host}/{PRIVATE_FOLDER}/{task_id}"


def new_record(
    state_dir: str,
    task_id: str,
    holder: str,
    cgroups: TaskCgroups,
    workspace: Workspace | None = None,
    backend: str | None = None,
) -> TaskRecord:
    scratch, scratch_on_host = _scratch(storage.make_folder(state_dir), task_id, workspace)
    folder = workspace.path if workspace else History(state_dir).folder_of(task_id)
    return TaskRecord(
        id=task_id,
        holder=holder,
        created=time.time(),
        boot_id=linux.boot_id(),
        rootless=os.geteuid() != 0,
        backend=backend,
        folder=folder_of(state_dir, task_id),
        cgroups=cgroups,
        scratch=scratch,
        scratch_on_host=scratch_on_host,
        sandbox=folder if workspace and workspace.is_the_sandbox else f"{folder}/sandbox",
    )


def store(state_dir: str, record: TaskRecord) -> int:
    """Makes and locks the task's folder, and writes its record. Returns the descriptor that has the lock."""
    # This lock keeps a recovery from finding the folder between its making and its locking.
    with storage.locked(tasks_folder(state_dir), shared=True, patience=storage.BRIEF_LOCK_SECONDS):
        lock = os.open(storage.make_folder(record.folder), os.O_RDONLY)
        storage.take_lock(lock, record.folder, shared=False, patience=storage.BRIEF_LOCK_SECONDS)
    storage.write_record(f"{record.folder}/record.json", record)
    storage.make_folder(record.scratch)
    return lock


def read(state_dir: str, task_id: str) -> TaskRecord | None:
    return storage.read_record(f"{folder_of(state_dir, task_id)}/record.json", TaskRecord)


def supervisor_is_gone(state_dir: str, task_id: str, patience: float = 0) -> bool:
    with suppress(storage.LockTimeout, FileNotFoundError):
        fd = os.open(folder := folder_of(state_dir, task_id), os.O_RDONLY)
        try:
            storage.take_lock(fd, folder, shared=True, patience=patience)
            return True
        finally:
            os.close(fd)
    return False


def crashed_ids(state_dir: str, patience: float) -> list[str]:
    """Returns the ids of the tasks whose supervisors have died.

    A folder is locked before its record is written, so only a folder with no record can be mistaken for a
    crashed task's. Only those folders are tested under the lock that holds up every launch."""
    names = live_ids(state_dir)
    bare = [name for name in names if not os.path.exists(f"{folder_of(state_dir, name)}/record.json")]
    crashed = [name for name in names if name not in bare and supervisor_is_gone(state_dir, name)]
    if bare:
        with suppress(storage.LockTimeout), storage.locked(tasks_folder(state_dir), patience=patience):
            crashed += [name for name in bare if supervisor_is_gone(state_dir, name)]
    return crashed


@contextmanager
def using(state_dir: str, task_id: str) -> Iterator[list[str]]:
    """Keeps `gc` out during the block, and afterwards off the stored folders added to the list."""
    path, added = f"{folder_of(state_dir, task_id)}/uses.json", list[str]()
    with storage.locked(state_dir, shared=True):
        yield added
        earlier = storage.read_record(path, _Uses)
        relative = [os.path.relpath(folder, state_dir) for folder in added]
        storage.write_record(path, _Uses(paths=(earlier.paths if earlier else []) + relative))


def gc_protector(state_dir: str, task_id: str) -> Callable[[Sequence[str]], None]:
    """Returns a function that keeps `gc` off the stored folders that it is given, while the task lives."""

    def hold(folders: Sequence[str]) -> None:
        with using(state_dir, task_id) as in_use:
            in_use += folders

    return hold


@contextmanager
def collecting(state_dir: str) -> Iterator[set[str]]:
    """Yields the stored folders that are in use, and keeps launches from using more during the block."""
    with storage.locked(state_dir):
        yield in_use(state_dir)


def in_use(state_dir: str) -> set[str]:
    paths = (
        f"{folder_of(state_dir, name)}/uses.json" for name in storage.list_folder(tasks_folder(state_dir))
    )
    uses = filter(None, (storage.read_record(path, _Uses) for path in paths))
    return {f"{state_dir}/{path}" for one in uses for path in one.paths}
