"""What a task may leave in Docker, and its removal by any process, within a time limit."""

# requests would import netrc with its first call, which may come after an upgrade.
import netrc  # noqa: F401
import os
from contextlib import suppress
from functools import partial

from executor.backends.docker.changes import save_changes
from executor.backends.docker.engine import STATE_LABEL, TASK_LABEL, Engine
from executor.results.gathering import gather
from executor.state import records
from isolators.base import storage
from isolators.base.cgroups import host_cgroups
from isolators.base.child import Child, Message, Send
from isolators.base.paths import is_within
from isolators.errors import LOOK_IN_DMESG, Failure

# Removing a container takes longer than a recovery waits for a cgroup.
_LEAST_PATIENCE = 5.0
# Each call to the daemon has its own limit. This is for a child that stalls in some other way.
_MOST_CALLS = 3


class Leftovers(storage.Record):
    """The record that lets any process remove a task's Docker containers, even after a crash.

    It is written before Docker is asked for any container, and removed once Docker is known to have none.
    """

    socket: str
    timeout: float
    cgroup_folders: list[str]
    """The cgroups that Docker makes on the way to the container's, and never removes. The deepest come
    first."""
    changes_folder: str | None = None
    """Where to put what the task wrote, under a storage driver that has no folder of just that."""


class _Removed(Message):
    pass


class _Busy(Message):
    """Says that the child is still at work, so that it is not taken for stalled."""


def state_label(state_dir: str) -> str:
    found = os.stat(state_dir)
    return f"{found.st_dev}:{found.st_ino}"


def folders_made_for(parent: str) -> list[str]:
    """Returns the cgroup folders that Docker will make for that parent, and that the clean-up must remove.

    Docker takes one parent for every v1 hierarchy, even for those where the caller is elsewhere. The top
    folder of a longer path is left out, because other jobs' containers may be about to use it."""
    names = parent.strip("/").split("/")
    paths = ["/" + "/".join(names[:depth]) for depth in range(len(names), 0, -1)]
    return [
        f"{host_cgroups.TOP}/{hierarchy.removeprefix('name=') or 'unified'}{path}"
        for hierarchy, own in host_cgroups.own_cgroups().items()
        for path in paths[:-1] or paths
        if not is_within(own, path)
    ]


def _remove_containers(left: Leftovers, state_dir: str, task_id: str, patience: float, send: Send) -> None:
    engine = Engine(left.socket, patience)
    with engine.doing("list its containers"):
        found = engine.api.containers(all=True, filters={"label": f"{STATE_LABEL}={state_label(state_dir)}"})
    # A stalled daemon can create a container after its task has been cleaned up, so those go too.
    others = set(records.live_ids(state_dir)) - {task_id}
    for container in found:
        task = container["Labels"].get(TASK_LABEL)
        # `docker commit` passes the labels on to other people's containers, but not the name.
        is_ours = {f"/gpuexec-{task}", f"/gpuexec-{task}-image"} & set(container["Names"] or ())
        if left.changes_folder and f"/gpuexec-{task_id}" in is_ours:
            save_changes(engine, container["Id"], left.changes_folder, lambda: send(_Busy()))
        if is_ours and task not in others:
            engine.remove(container["Id"])
    send(_Removed())


def path_of(state_dir: str, task_id: str) -> str:
    return f"{records.folder_of(state_dir, task_id)}/docker.json"


def remove(state_dir: str, task_id: str, patience: float) -> Failure | None:
    """Removes the task's containers. Returns None once Docker is known to have none that could start, and
    otherwise the obstacle. With no patience, Docker is not asked."""
    if (left := storage.read_record(path := path_of(state_dir, task_id), Leftovers)) is None:
        return None
    kept = f"task {task_id} keeps its GPUs until Docker has removed its container"
    if not patience:
        return Failure(kept, "")
    patience = min(left.timeout, max(patience, _LEAST_PATIENCE))
    try:
        gather(state_dir, task_id)
    except Failure:
        # The container has run and ended, so it needs no GPU. It stays while it has the task's files.
        return None
    try:
        work = partial(_remove_containers, left, state_dir, task_id, patience)
        with Child(work, "remove the task's container", _Removed | _Busy) as child:
            if _Removed() not in child.messages(_MOST_CALLS * patience):
                return Failure(kept, LOOK_IN_DMESG)
    except TimeoutError:
        return Failure(kept, "")
    except Failure as failure:
        return Failure(f"{kept}: {failure.problem}", failure.remedy)
    for folder in left.cgroup_folders:
        with suppress(OSError):
            os.rmdir(folder)
    storage.remove_file(path)
    return None
