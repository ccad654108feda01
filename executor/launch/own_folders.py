"""The two folders whose files outlast a task: $GPUEXEC_OUTPUT, and $GPUEXEC_RESUME on shared storage."""

import os
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from executor.job.keys.program import OUTPUT_FOLDER
from executor.job.request import TaskRequest
from executor.launch import policy
from executor.state.records import TaskRecord
from isolators.base.rootfs import Root
from isolators.contract import ContainerConfig
from isolators.edits import Mount, User
from isolators.errors import step

# /dev is the one place where a task on the host's own filesystem can be given a mount point without harm.
_WITHOUT_SANDBOX = "/dev/gpuexec"


def _make(top: str, path: str, owner: User) -> None:
    with Root(top) as root:
        root.make_folder(path)
        with root.locate(path, follow=False) as at:
            os.chown(at.name, owner.uid, owner.gid, dir_fd=at.folder_fd, follow_symlinks=False)


class OwnFolders:
    """Those of one launch. `owner` owns the task's files, as the launcher sees them."""

    def __init__(
        self, request: TaskRequest, record: TaskRecord, owner: User, host_path: Callable[[str], str]
    ) -> None:
        """`host_path` checks a path that the task is to write to, and says where to reach it."""
        self._request, self._record, self._owner, self._host_path = request, record, owner, host_path
        self._lock: int | None = None

    def added_to(self, container: ContainerConfig) -> ContainerConfig:
        """Makes the folders, and waits for any other task to leave the resume folder."""
        request, sandbox = self._request, self._record.sandbox
        seen, env, volumes = request.sandbox_path or _WITHOUT_SANDBOX, {}, list(container.volumes)
        with step("make the task's folders"):
            if request.has_output:
                # A file of that name, which the job has carried or Mesos has fetched, stays.
                with suppress(NotADirectoryError):
                    _make(sandbox, OUTPUT_FOLDER, self._owner)
                    env["GPUEXEC_OUTPUT"] = path = f"{seen}/{OUTPUT_FOLDER}"
                    if not request.sandbox_path:
                        volumes.append(Mount(path, f"{sandbox}/{OUTPUT_FOLDER}"))
            if request.job.resume:
                env["GPUEXEC_RESUME"] = path = f"{seen}/resume"
                volumes.append(Mount(path, self._resume_folder(self._host_path(request.job.resume))))
        env = {name: request.job.env.get(name, path) for name, path in env.items()}
        return replace(container, env={**container.env, **env}, volumes=volumes)

    def _resume_folder(self, storage_path: str) -> str:
        if self._request.dry_run:
            return storage_path
        from executor.launch.resume import choice

        folder, self._lock = choice.take(self._request, storage_path, self._owner)
        return policy.pin(folder, self._record.scratch)

    def hand_over(self, init: int, keepsake: int | None) -> None:
        """Has the resume folder stay held until the container with that init has ended."""
        if self._lock is not None:
            from executor.launch.resume import hold

            assert keepsake is not None
            hold.hand_over(self._lock, init, keepsake)
