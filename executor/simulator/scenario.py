"""Describes a simulated host. docs/simulator.md explains each key."""

import re
from typing import Literal

from msgspec.structs import replace

from isolators.base.units import Size, version_key
from isolators.contract import Settings

MAX_GPUS = 64
BRANDS = {"unknown": 0, "quadro": 1, "tesla": 2, "geforce": 5, "titan": 6, "nvidia": 14}
# The newest CUDA of each driver series, as NVML encodes it.
_CUDA = {
    0: 7050,
    384: 9000,
    410: 10000,
    418: 10010,
    440: 10020,
    450: 11000,
    455: 11010,
    460: 11020,
    470: 11040,
    510: 11060,
    515: 11070,
    520: 11080,
    525: 12000,
    530: 12010,
    535: 12020,
    545: 12030,
    550: 12040,
    555: 12050,
    560: 12060,
    565: 12070,
    570: 12080,
    575: 12090,
    580: 13000,
}

Layout = Literal[
    "ubuntu", "ubuntu-old", "debian", "rhel", "arch", "run", "gke", "operator", "nixos", "nvidia-docker"
]


def cuda_of(driver: str) -> int:
    return _CUDA[max(series for series in _CUDA if series <= int(driver.partition(".")[0]))]


def check_driver_version(version: str) -> str:
    if not re.fullmatch(r"[1-9][0-9]{2,3}(\.[0-9]{1,4}){1,2}", version):
        raise ValueError(f"{version!r} is not a driver version; write one like 535.104.05")
    return version


class SimulatedGpu(Settings, frozen=True):
    model: str = "Simulated A100-SXM4-40GB"
    brand: Literal["unknown", "quadro", "tesla", "geforce", "titan", "nvidia"] = "nvidia"
    compute_capability: str = "8.0"
    memory: Size = Size(40 << 30)
    minor: int | None = None
    numa_node: int = 0
    pcie_switch: int = 0
    mig_instances: int = 0
    health: Literal["healthy", "lost", "hung"] = "healthy"
    utilization: int = 0
    memory_used: Size = Size(0)

    def __post_init__(self) -> None:
        if len(version_key(self.compute_capability)) not in (1, 2):
            raise ValueError("compute_capability must be like 8.6")
        if not re.fullmatch(r"\w[\w .()+-]{0,62}", self.model, re.ASCII):
            raise ValueError("model must be 1 to 63 letters, digits, spaces and .()+-")
        if not 0 <= self.mig_instances <= 7 or not 0 <= (self.minor or 0) < 254:
            raise ValueError("mig_instances must be 0 to 7, and minor 0 to 253")


class Scenario(Settings, frozen=True):
    gpus: int | tuple[SimulatedGpu, ...] = 2
    driver: str = "550.54.15"
    layout: Layout = "ubuntu"
    driver_installed: bool = True
    open_module: bool = False
    nvlinks: tuple[tuple[int, int, int], ...] = ()
    nvswitches: int = 0
    fabric_manager: bool = True
    imex_channels: int = 0
    uvm_loaded: bool = True
    uvm_major: int = 510
    missing_nodes: tuple[str, ...] = ()
    modprobe: Literal["works", "fails", "hangs", "absent"] = "works"

    def __post_init__(self) -> None:
        check_driver_version(self.driver)
        count = self.gpus if isinstance(self.gpus, int) else len(self.gpus)
        if not 0 <= count <= MAX_GPUS:
            raise ValueError(f"a simulated host has 0 to {MAX_GPUS} GPUs")
        if len({gpu.minor for gpu in self.boards}) != count:
            raise ValueError("two GPUs have one minor")
        if not all(0 <= a < count and 0 <= b < count and 0 < n < 19 for a, b, n in self.nvlinks):
            raise ValueError("each of nvlinks must be [GPU, GPU, 1 to 18 links]")

    @property
    def boards(self) -> list[SimulatedGpu]:
        gpus = [SimulatedGpu()] * self.gpus if isinstance(self.gpus, int) else self.gpus
        return [
            replace(gpu, minor=index if gpu.minor is None else gpu.minor) for index, gpu in enumerate(gpus)
        ]


def uuid_of(index: int) -> str:
    return f"GPU-5151a7ed-0000-4000-8000-{index:012d}"


def bus_of(index: int) -> int:
    return 0x1A + index
