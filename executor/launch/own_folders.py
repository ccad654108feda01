"""The two folders whose files outlast a task: $GPUEXEC_OUTPUT, and $GPUEXEC_RESUME on shared storage."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress

from executor.job.parts import OUTPUT_FOLDER
from executor.job.request import TaskRequest
from isolators.base.rootfs import Root
from isolators.edits import Mount, User
from isolators.errors import Invalid, describe_os_error

# /dev is the one place where a task on the host's own filesystem can be given a mount point without harm.
_WITHOUT_SANDBOX = "/dev/gpuexec"


def _make(top: str, path: str, owner: User) -> None:
    with Root(top) as root:
        root.make_folder(path)
        with root.locate(path, follow=False) as at:
            os.chown(at.name, owner.uid, owner.gid, dir_fd=at.folder_fd, follow_symlinks=False)


def prepare(
    request: TaskRequest, sandbox: str, owner: User, host_path: Callable[[str], str]
) -> Iterator[tuple[str, str, Mount | None]]:
    """Makes each, and yields its variable, its path in the task, and the mount that it needs, if any."""
    job, seen = request.job, request.sandbox_path or _WITHOUT_SANDBOX
    if request.has_output:
        # A file of that name, which the job has carried or Mesos has fetched, stays.
        with suppress(NotADirectoryError):
            _make(sandbox, OUTPUT_FOLDER, owner)
            mount = Mount(path := f"{seen}/{OUTPUT_FOLDER}", f"{sandbox}/{OUTPUT_FOLDER}")
            yield "GPUEXEC_OUTPUT", path, None if request.sandbox_path else mount
    if job.resume:
        own, path = f"{job.resume_key or request.id}/{job.instance}", f"{seen}/resume"
        if request.dry_run:
            yield "GPUEXEC_RESUME", path, Mount(path, host_path(job.resume))
            return
        try:
            _make(host_path(job.resume), own, owner)
        except OSError as error:
            problem = f"cannot make the task's folder in `resume`: {describe_os_error(error)}"
            raise Invalid(problem, "Name a folder that exists, and that this host may write to.") from error
        yield "GPUEXEC_RESUME", path, Mount(path, host_path(f"{job.resume}/{own}"))
