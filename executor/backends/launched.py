"""What the launching child tells the supervisor."""

import signal
from typing import Any

from msgspec import Struct

from isolators.base.cgroups import TaskCgroups
from isolators.base.child import Message
from isolators.edits import Device
from isolators.gpu.model import Gpu


class DockerContainer(Struct, frozen=True):
    """Its init is not the supervisor's child."""

    lifeline: str
    """A FIFO. The container falls when nobody has it open."""
    cgroups: TaskCgroups


class Launched(Message, kw_only=True):
    """The container is up with nothing in it but its init."""

    pid: int
    name: str
    """What the runtime calls it."""
    runtime: list[str]
    """The runtime's program, with the flags that lead it to this container."""
    process: dict[str, Any]
    """An OCI process, whose arguments are the job's single command."""
    keepers: tuple[str, ...]
    """The programs that hold the container up, and are not the task's."""
    written: tuple[str, ...]
    """The folders that take what the task writes to its root."""
    has_own_network: bool
    stop_signal: int = signal.SIGTERM.value
    docker: DockerContainer | None = None
    gpus: tuple[Gpu, ...] = ()
    devices: tuple[Device, ...] = ()
    driver_version: str = ""
    driver_volume: str = ""
    nvml: str = ""
