"""What the rest of gpuexec asks of a backend, and what it gets back."""

from collections.abc import Collection
from typing import TYPE_CHECKING, ClassVar, Protocol

from executor.backends.launched import Launched, Process
from executor.config import Config
from executor.job.request import TaskRequest
from executor.state.records import TaskRecord
from isolators.base.cgroups.task_cgroups import TaskCgroups
from isolators.base.loop import Loop
from isolators.base.rootfs import Root
from isolators.contract import ContainerConfig
from isolators.edits import Edits, User
from isolators.errors import Failure

if TYPE_CHECKING:
    from executor.backends.container import Container
    from executor.images.model import Image
    from executor.images.request import ImageRequest


class Backend(Protocol):
    """One way to make a container. A task's life takes three processes, so each part says where it is called.

    An instance exists only in the launcher, which has a mount namespace of its own and may block. The static
    methods have nothing but the record to go by."""

    daemon: ClassVar[str | None]
    """The name of the daemon that `release` has to ask, if any."""
    has_cgroups: ClassVar[bool]

    @staticmethod
    def describe(config: Config) -> str:
        """Returns what the backend's daemon says of itself, for `doctor`. Raises if the daemon does not
        answer."""

    # In the supervisor, before the launch.

    @staticmethod
    def plan_cgroups(task_id: str, limited: Collection[str], *, confined: bool) -> TaskCgroups:
        """Decides where the task's cgroups will be. `limited` names the controllers that have a limit."""

    # In the launcher, in this order.

    def __init__(self, request: TaskRequest, config: Config, record: TaskRecord) -> None:
        """Refuses a task that this backend cannot run."""

    def find_image(self, request: "ImageRequest") -> "Image": ...

    def open_root(self, image: "Image | None") -> Root:
        """Opens the files that the task will start with, for the isolators to read."""

    def user(self, rootfs: Root, image: "Image | None", name: str | None) -> User: ...

    def owner(self, user: User) -> User:
        """Returns the owner of that user's files, as the launcher sees them."""

    def start(self, container: ContainerConfig, edits: Edits, process: Process, lifeline: int) -> Launched:
        """Starts the container with only its init in it. For a job with no init, it only makes the container.

        A backend must not change `edits`."""

    # In the supervisor, once the launcher has reported.

    @staticmethod
    def attach(loop: Loop, launched: Launched, launcher_pid: int, record: TaskRecord) -> "Container": ...

    # In any process, at any time, and perhaps again.

    @staticmethod
    def release(state_dir: str, record: TaskRecord, patience: float, *, is_own: bool) -> Failure | None:
        """Kills what is left of the task. Returns None only with proof that no process of the task
        remains."""
