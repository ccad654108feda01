"""The command that a launcher is to set up, and what it then tells the supervisor."""

import signal
from typing import Any, NamedTuple

from executor.job.keys.supervision import DockerCheck
from isolators.base.cgroups.task_cgroups import TaskCgroups
from isolators.base.child import Message
from isolators.edits import Device, Forward, User
from isolators.gpu.model import Gpu

TERMINAL_SOCKET = "first.tty"
"""The socket in the task's scratch folder to which the runtime sends PID 1's terminal."""


class Process(NamedTuple):
    """The task's command, as it will be started."""

    argv: list[str]
    env: dict[str, str]
    cwd: str
    user: User


class Launched(Message, kw_only=True):
    """The launcher's report to the supervisor: the container is up, with nothing in it but its init."""

    pid: int
    name: str
    """The runtime's name for the container."""
    runtime: list[str]
    """The OCI runtime's program, with the flags that lead it to this container."""
    process: dict[str, Any]
    """The OCI spec of a process in this container. Its arguments are the job's first command."""
    keepers: tuple[str, ...]
    """The host's paths of the init and its keeper, which run inside but are not the task's. With none, PID 1
    is the task's command, and waits for the supervisor to start it."""
    written: dict[str, str]
    """The folders that take what the task writes and that end with it, by their paths in the task."""
    has_own_network: bool
    cgroups: TaskCgroups
    enters_as_user: bool = False
    """Whether a process may start only in a folder that its user can reach. The runtime would enter any."""
    stop_signal: int = signal.SIGTERM.value
    router: int | None = None
    """The pid of the process that connects the task's own network to the host's. It becomes the supervisor's
    child."""
    router_name: str = ""
    forwards: tuple[Forward, ...] = ()
    docker_check: DockerCheck | None = None
    unenforced_limits: tuple[str, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    part_of_gpus: float = 1.0
    devices: tuple[Device, ...] = ()
    driver_version: str = ""
    driver_volume: str = ""
    nvml: str = ""
