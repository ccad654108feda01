"""The steps of a launch, and `Launch`, which carries what each step has found to the later ones.

To add a step, write a file here and give it a line in `plan`, in launcher.py. The file is imported only for
a task that uses the step. It defines two names:

run(launch)  does the work, or raises Failure.
UNDONE_BY    lists the functions of cleanup.py that undo the work.

The launcher never undoes anything itself, because it can be killed at any point. Its mounts, descriptors and
locks go when it dies. Anything else that a step makes must be in a place that the task's record names before
it is made. The supervisor, its guard or a later recovery then runs every undoing in cleanup.py from that
record, however far the launch got.
"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from executor.backends.contract import Backend
from executor.backends.launched import Launched, Process
from executor.config import Config
from executor.images.model import Image
from executor.job.request import TaskRequest
from executor.state.records import TaskRecord
from isolators.base.rootfs import Root
from isolators.contract import ContainerConfig, Isolator
from isolators.edits import Edits, Mount, User

if TYPE_CHECKING:
    from executor.launch.steps.network import NetworkIsolator
    from isolators.gpu.isolator import Grant

# /dev is the one place where a task on the host's own filesystem can be given a mount point without harm.
_WITHOUT_SANDBOX = "/dev/gpuexec"


class Launch:
    """One launch in progress. Each attribute below exists once the step that is named beside it has run."""

    backend: Backend  # backend
    image: Image | None  # image
    argv: list[str]  # command
    workdir: str  # command
    rootfs: Root  # root
    user: User  # user
    owner: User  # user
    """The owner of the user's files, as the launcher sees them. Without root that is not the user's id."""
    container: ContainerConfig  # environment
    """What the isolators will be told. Later steps add their mounts, variables and GPUs to it."""
    resume_lock: int  # resume
    by_isolator: dict[str, Edits]  # edits
    edits: Edits  # edits
    process: Process  # edits
    launched: Launched  # start
    """What the supervisor will be told. Later steps add to it."""

    def __init__(
        self, request: TaskRequest, config: Config, record: TaskRecord, lifeline: int, lock_socket: int | None
    ) -> None:
        """`lifeline` and `lock_socket` are the launcher's ends of a pipe and a socket to the supervisor. The
        first keeps the container up, and the second takes the lock on a resume folder."""
        self.request, self.job, self.config, self.record = request, request.job, config, record
        self.lifeline, self.lock_socket = lifeline, lock_socket
        # These stay as they are for a task that has no plugins, no network of its own, no RDMA or no driver.
        self.plugins: Sequence[Isolator] = ()
        self.network: NetworkIsolator | None = None
        self.rdma: Isolator | None = None
        self.grant: Grant | None = None

    @property
    def is_trusted(self) -> bool:
        """Whether the job is the operator's own, so that the config's policy does not limit it."""
        return self.request.confinement is None

    def host_path(self, path: str, writable: bool, *, is_image: bool = False) -> str:
        """Returns where the launcher reaches a host path that the job names, if the policy allows it."""
        request = self.request
        if request.confinement is None:
            return os.path.realpath(path)
        from executor.launch.pins import pinned_host_path

        return pinned_host_path(
            path,
            writable,
            request.confinement,
            self.config,
            request.state_dir,
            self.record.scratch,
            is_image=is_image,
        )

    def may_use_host_credentials(self, reference: str) -> bool:
        """Whether that image may be pulled with the host's own Docker login."""
        if self.is_trusted:
            return True
        from executor.launch import policy

        return policy.matches(reference, self.config.policy.host_credentials)

    def give_folder(self, variable: str, name: str, source: str | None) -> None:
        """Points a variable at the folder `name` in the task's sandbox, unless the job sets that variable.

        `source` is mounted there. It is None for a folder that the task sees there already."""
        path, volumes = f"{self.request.sandbox_path or _WITHOUT_SANDBOX}/{name}", [*self.container.volumes]
        if source is not None:
            volumes.append(Mount(path, source))
        env = {**self.container.env, variable: self.job.env.get(variable, path)}
        self.container = replace(self.container, env=env, volumes=volumes)
