"""A description of a host's GPUs and driver that a user can send to us, and that can be replayed.

It names no host, user or task. It does hold each GPU's UUID.
"""

import os
import stat
from functools import partial
from glob import glob

from msgspec import Struct

from isolators.base import elf
from isolators.base.child import Message, Send
from isolators.base.storage import read_text
from isolators.gpu.driver import host_driver
from isolators.gpu.driver.driver_files import DriverFile
from isolators.gpu.driver.locate import Driver
from isolators.gpu.inventory import kernel
from isolators.gpu.inventory.fan_out import fan_out
from isolators.gpu.model import Gpu, Inventory
from isolators.gpu.settings import GpuSettings

KEY = "gpu_host"
"""The key under which a report file holds the `HostReport`."""
_KERNEL_FILES = (
    *("/proc/devices", "/proc/driver/nvidia/version", "/proc/driver/nvidia/params"),
    *("/proc/driver/nvidia/gpus/*/information", "/proc/driver/nvidia/capabilities/gpu*/mig/gi*/ci*/access"),
    *("/proc/driver/nvidia-nvswitch/devices/*/information", "/sys/module/nvidia/version", "/etc/os-release"),
)
_MAX_CHARACTERS = 8192
_READ_SECONDS = 5.0


class Card(Struct):
    """An NVIDIA GPU on the PCI bus, whichever module has it."""

    pci: str
    bridges: list[str]
    has_left_bus: bool


class InstalledFile(Struct):
    """A file of the driver, where the host has it."""

    path: str
    kind: str
    size: int
    soname: str | None


class HostReport(Struct):
    """What the kernel, the driver's files and NVML say. A part that could not be read is empty."""

    system: str
    kernel_files: dict[str, str]
    nodes: dict[str, str]
    cards: list[Card]
    fabric_manager: str
    driver: str | None
    driver_files: list[InstalledFile]
    cuda_version: str | None
    nvml: list[Gpu]


class _Text(Message):
    text: str


def _read(path: str, send: Send) -> None:
    send(_Text(read_text(path)[:_MAX_CHARACTERS]))


def _kernel_files() -> dict[str, str]:
    """Reads the kernel's files about the driver, leaving out any whose read hangs with its GPU."""
    paths = sorted(path for pattern in _KERNEL_FILES for path in glob(pattern))
    texts = fan_out([partial(_read, path) for path in paths], "read the kernel's files", _Text, _READ_SECONDS)
    return {path: text.text for path, text in zip(paths, texts, strict=True) if isinstance(text, _Text)}


def _nodes() -> dict[str, str]:
    found = {path: os.lstat(path) for path in sorted(glob("/dev/nvidia*") + glob("/dev/nvidia*/*"))}
    return {
        path: f"{stat.filemode(s.st_mode)} {s.st_uid}:{s.st_gid} {os.major(s.st_rdev)}:{os.minor(s.st_rdev)}"
        for path, s in found.items()
        if stat.S_ISCHR(s.st_mode)
    }


def _installed(file: DriverFile) -> InstalledFile:
    with open(file.source, "rb") as content:
        soname = elf.read_elf(content.fileno()).soname if file.kind == "library" else None
    kind = "library32" if file.path.startswith("lib/") else file.kind
    return InstalledFile(file.source, kind, os.path.getsize(file.source), soname)


def describe_host(
    settings: GpuSettings, state_dir: str, driver: Driver | None, found: Inventory | None
) -> HostReport:
    version, system = driver.version if driver else kernel.loaded_version(), os.uname()
    files = host_driver.host_files(settings, version, state_dir) if version else []
    return HostReport(
        system=f"{system.sysname} {system.release} {system.machine}",
        kernel_files=_kernel_files(),
        nodes=_nodes(),
        cards=[Card(pci, kernel.bridges(pci), kernel.has_left_bus(pci)) for pci in kernel.gpus_on_pci_bus()],
        fabric_manager=kernel.fabric_manager(),
        driver=version,
        driver_files=list(map(_installed, files or (driver.files if driver else []))),
        cuda_version=found.cuda_version if found else None,
        nvml=found.gpus if found else [],
    )
