"""What the launching child tells the supervisor."""

from typing import Any

from isolators.child import Message
from isolators.edits import Device
from isolators.gpu.model import Gpu


class Launched(Message, kw_only=True):
    """The container is up with nothing in it but its init, which is now the supervisor's child."""

    pid: int
    runtime: list[str]
    """The runtime's program, with the flags that lead it to this container."""
    process: dict[str, Any]
    """An OCI process, whose arguments are the job's single command."""
    init_path: str
    stop_signal: int
    has_own_network: bool
    gpus: tuple[Gpu, ...] = ()
    devices: tuple[Device, ...] = ()
    driver_version: str = ""
    driver_volume: str = ""
    nvml: str = ""
