"""The [gpu] table of the operator's config."""

import re
from typing import Literal

from isolators.base.units import Duration
from isolators.contract import Settings
from isolators.errors import Invalid
from isolators.gpu.request import GPU_ID
from isolators.gpu.xids import RESET_XIDS

Leasable = Literal["all"] | tuple[str, ...]


class HealthSettings(Settings, frozen=True):
    """What happens when a GPU reports trouble."""

    fatal_xids: tuple[int, ...] = RESET_XIDS
    double_bit_ecc: Literal["fail", "note"] = "fail"
    recovery_action: Literal["follow", "note"] = "follow"
    quarantine: bool = True
    sample_interval: Duration = Duration(5)

    def __post_init__(self) -> None:
        if self.sample_interval < 0.01:
            raise ValueError("sample_interval must be at least 10ms")


class IdleSettings(Settings, frozen=True):
    """What happens to a task that holds GPUs and does not use them."""

    after: Duration = Duration(0)
    below: float = 5.0
    action: Literal["flag", "stop"] = "flag"

    def __post_init__(self) -> None:
        if not 0 < self.below <= 100:
            raise ValueError("below is a percentage, more than 0 and at most 100")
        if self.action == "stop" and not self.after:
            raise ValueError('action = "stop" needs a time, such as after = "1h"')


class GpuSettings(Settings, frozen=True):
    """Which GPUs tasks may have, where the driver is, and how long it may take to answer."""

    leasable: Leasable = "all"
    driver_volume: str | None = None
    driver_root: str | None = None
    forward_compatibility: bool = True
    cuda_visible_devices: Literal["positions", "uuids"] = "positions"
    nvswitch: bool = False
    imex_channels: tuple[int, ...] = ()
    mps_folder: str = "/tmp/nvidia-mps"
    nvml_timeout: Duration = Duration(30)
    modprobe_timeout: Duration = Duration(30)
    health: HealthSettings = HealthSettings()
    idle: IdleSettings = IdleSettings()

    def __post_init__(self) -> None:
        for name in () if self.leasable == "all" else self.leasable:
            if not re.fullmatch(GPU_ID, name):
                raise ValueError(f"leasable takes `all` or a list of indices and UUIDs, not {name!r}")
        for key in ("driver_volume", "driver_root", "mps_folder"):
            if (path := getattr(self, key)) is not None and not path.startswith("/"):
                raise ValueError(f"{key} must be an absolute path")
        if not (self.nvml_timeout and self.modprobe_timeout):
            raise ValueError("nvml_timeout and modprobe_timeout must be more than zero")

    def check_imex_channel(self, channel: int) -> None:
        if channel not in self.imex_channels:
            raise Invalid(
                f"IMEX channel {channel} is not open to jobs on this host",
                "The operator lists channels in gpu.imex_channels.",
            )
