"""Describes a simulated host. docs/simulator.md explains each key."""

import re
from typing import Literal

from msgspec.structs import replace

from isolators.base.units import Duration, Size, version_key
from isolators.contract import Settings
from isolators.gpu.model import BRANDS

MAX_GPUS = 64
HEALTH = ("healthy", "lost", "hung", "failing")
# Each action's position is NVML's number for it.
RECOVERY_ACTIONS = ("none", "reset", "reboot", "drain-p2p", "drain-and-reset")
ROW_REMAPS = ("none", "pending", "failed")
_ADDRESS = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[01][0-9a-f]\.[0-7]"
_PROC_FILE = rf"version|params|gpus/{_ADDRESS}/information"
_LIBRARY = r"lib[\w.+-]{1,40}\.so[\w.]{0,17}"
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
    615: 13040,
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


def _check(key: str, pattern: str, example: str, *values: str | None) -> None:
    for value in values:
        if value is not None and not re.fullmatch(pattern, value, re.ASCII):
            raise ValueError(f"{key} must be like {example}, not {value[:80]!r}")


class SimulatedGpu(Settings, frozen=True):
    """One simulated GPU. A key that is left as None follows from the GPU's place in the scenario."""

    model: str = "Simulated A100-SXM4-40GB"
    brand: str = "nvidia"
    compute_capability: str = "8.0"
    memory: Size = Size(40 << 30)
    minor: int | None = None
    uuid: str | None = None
    pci: str | None = None
    bridges: tuple[str, ...] | None = None
    numa_node: int = 0
    pcie_switch: int = 0
    mig_instances: int = 0
    mig_mode: bool = False
    persistence_mode: bool = True
    health: Literal["healthy", "lost", "hung", "failing"] = "healthy"
    recovery_action: Literal["none", "reset", "reboot", "drain-p2p", "drain-and-reset"] = "none"
    row_remap: Literal["none", "pending", "failed"] = "none"
    utilization: int = 0
    memory_used: Size = Size(0)

    def __post_init__(self) -> None:
        if len(version_key(self.compute_capability)) not in (1, 2):
            raise ValueError("compute_capability must be like 8.6")
        if not re.fullmatch(r"\w[\w .()+-]{0,62}", self.model, re.ASCII):
            raise ValueError("model must be 1 to 63 letters, digits, spaces and .()+-")
        if not 0 <= self.mig_instances <= 7 or not 0 <= (self.minor or 0) < 254:
            raise ValueError("mig_instances must be 0 to 7, and minor 0 to 253")
        if self.brand not in BRANDS:
            raise ValueError(f"brand must be one of {', '.join(BRANDS)}")
        _check("uuid", r"GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", uuid_of(0), self.uuid)
        _check("pci", _ADDRESS, "0000:1a:00.0", self.pci)
        _check("each of bridges", rf"pci[0-9a-f:]{{7,11}}|{_ADDRESS}", "pci0000:00", *self.bridges or ())


class Scenario(Settings, frozen=True):
    """A whole host: its GPUs, its driver and how that was installed."""

    gpus: int | tuple[SimulatedGpu, ...] = 2
    driver: str = "550.54.15"
    layout: Layout = "ubuntu"
    driver_installed: bool = True
    real_nvml: str | None = None
    libraries: dict[str, str] | None = None
    proc_files: dict[str, str] = {}  # noqa: RUF012
    open_time: Duration = Duration(0)
    open_module: bool = False
    nvlinks: tuple[tuple[int, int, int], ...] = ()
    nvswitches: int = 0
    nvswitch_links: int | None = None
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
        if self.real_nvml and (count > 32 or any(gpu.mig_instances or gpu.mig_mode for gpu in self.boards)):
            raise ValueError("the real NVML is simulated with up to 32 GPUs, and no MIG")
        if not (0 <= self.nvswitches <= 16 and 0 <= self.imex_channels <= 2048):
            raise ValueError("nvswitches must be 0 to 16, and imex_channels 0 to 2048")
        for key in ("minor", "uuid", "pci"):
            if len({getattr(gpu, key) for gpu in self.boards}) != count:
                raise ValueError(f"two GPUs have one {key}")
        addresses = [(len(gpu.pci or ""), gpu.pci) for gpu in self.boards]
        if addresses != sorted(addresses):
            raise ValueError("the GPUs must be listed in the order of their pci addresses")
        _check("each name in proc_files", _PROC_FILE, "version", *self.proc_files)
        names = self.libraries or {}
        _check("each name in libraries", _LIBRARY, "libcuda.so.1", *names, *names.values())
        if not all(0 <= a < count and 0 <= b < count and 0 < n < 19 for a, b, n in self.nvlinks):
            raise ValueError("each of nvlinks must be [GPU, GPU, 1 to 18 links]")

    @property
    def boards(self) -> list[SimulatedGpu]:
        """The scenario's GPUs, with every key that was left as None filled in."""
        gpus = [SimulatedGpu()] * self.gpus if isinstance(self.gpus, int) else self.gpus
        return [_completed(gpu, index) for index, gpu in enumerate(gpus)]


def _completed(gpu: SimulatedGpu, index: int) -> SimulatedGpu:
    # The default bridges are a host bridge, its root port, and the two sides of a PCIe switch.
    domain = f"{0x100 * (gpu.numa_node + 1) + gpu.pcie_switch & 0xFFFF:04x}"
    bridges = f"pci{domain}:00", f"{domain}:00:01.0", f"{domain}:01:00.0", f"{domain}:02:00.0"
    return replace(
        gpu,
        minor=index if gpu.minor is None else gpu.minor,
        uuid=gpu.uuid or uuid_of(index),
        pci=gpu.pci or f"0000:{0x1A + index:02x}:00.0",
        bridges=bridges if gpu.bridges is None else gpu.bridges,
    )


def uuid_of(index: int) -> str:
    return f"GPU-5151a7ed-0000-4000-8000-{index:012d}"
