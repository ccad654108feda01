"""What the launching child tells the supervisor."""

import signal
from typing import TYPE_CHECKING

from isolators.child import Message
from isolators.edits import Device
from isolators.gpu.model import Gpu

if TYPE_CHECKING:
    from isolators.gpu.isolator import Grant


class Created(Message):
    """The container exists, and its init is now the supervisor's child. No task code has run."""

    pid: int
    stop_signal: int
    gpus: tuple[Gpu, ...] = ()
    devices: tuple[Device, ...] = ()
    driver_version: str = ""
    driver_volume: str = ""
    nvml: str = ""

    @classmethod
    def of(cls, pid: int, stop_signal: int | None, grant: "Grant | None") -> "Created":
        number = stop_signal or int(signal.SIGTERM)
        if grant is None:
            return cls(pid, number)
        driver = grant.driver
        return cls(
            pid, number, tuple(grant.gpus), tuple(grant.devices), driver.version, driver.path, driver.nvml
        )


class Started(Message):
    pass
