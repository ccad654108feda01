"""The contract between the executor and an isolator."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec import Struct, field

from isolators.base.rootfs import Root
from isolators.edits import Edits, Mount, User
from isolators.gpu.model import Gpu

PLUGIN_GROUP = "gpuexec.isolators"
"""The entry points that name an operator's own isolators."""


class Settings(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A table of a job or config file."""


class ContainerConfig(Struct, frozen=True, kw_only=True):
    """What an isolator is told of the container that is about to be made."""

    rootfs: Root
    """The task's files before any edit. They are hostile data, so read them only through this object."""
    has_image: bool
    """False when the task shares the executor's own filesystem."""
    image_id: str | None = None
    """Identifies the image's files. It is set only when they can never change, so it may key a cache."""
    env: Mapping[str, str] = {}
    """The image's variables with the job's on top."""
    job_env: Mapping[str, str] = {}
    volumes: Sequence[Mount] = ()
    sandbox: Mount | None = None
    private_paths: Sequence[str] = ()
    """The executor's own folders, which a task with no image must not see."""
    user: User = User()
    gpus: Sequence[Gpu] = ()
    others: Edits = field(default_factory=Edits)
    """What the other isolators ask for. Only the GPU and RDMA isolators are told, so they can give way."""


class Isolator(Protocol):
    """Looks after one concern of a container, such as its files or its GPUs.

    An isolator only says what is needed, as Edits. A backend carries those out."""

    name: str

    def prepare(self, container: ContainerConfig) -> Edits:
        """Describes what the container needs, or raises Failure. It never touches the container."""
