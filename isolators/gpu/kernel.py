"""What the kernel says of the NVIDIA driver. Nothing here is stored: it can change at any boot."""

import os
import re
from functools import partial

from isolators.base.child import Child, Message, Send
from isolators.base.storage import list_folder, read_text
from isolators.errors import Failure

PCI_DEVICES = "/sys/bus/pci/devices"
FABRIC_MANAGER = "nv-fabricmanager"
_READ_SECONDS = 2.0
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"


class KernelGpu(Message):
    pci: str
    uuid: str = ""
    minor: int | None = None
    model: str = ""
    excluded: bool = False


def parse_version(text: str) -> str | None:
    match = re.search(r"^NVRM version:.*?\s([0-9]+\.[0-9]+(?:\.[0-9]+)?)(?:\s|$)", text, re.MULTILINE)
    return match[1] if match else None


def loaded_version() -> str | None:
    from_proc = parse_version(read_text("/proc/driver/nvidia/version"))
    return from_proc or read_text("/sys/module/nvidia/version").strip() or None


def character_majors() -> dict[str, int]:
    section = read_text("/proc/devices").partition("Block devices:")[0]
    return {name: int(major) for major, name in re.findall(r"^ *([0-9]+) (\S+)$", section, re.MULTILINE)}


def gpu_addresses() -> list[str]:
    return list_folder("/proc/driver/nvidia/gpus")


def _describe(pci: str, send: Send) -> None:
    lines = read_text(f"/proc/driver/nvidia/gpus/{pci}/information").splitlines()
    facts = {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}
    # The UUID is question marks until the GPU has been initialised.
    uuid = "" if "?" in facts.get("GPU UUID", "?") else facts["GPU UUID"]
    minor = int(facts["Device Minor"]) if facts.get("Device Minor", "").isdecimal() else None
    send(KernelGpu(pci, uuid, minor, facts.get("Model", ""), facts.get("GPU Excluded") == "Yes"))


def gpus() -> list[KernelGpu]:
    """In PCI order. This works for a GPU that no longer answers NVML. Each read calls into the driver
    and can hang, so each has its own child."""
    found: list[KernelGpu] = []
    for pci in gpu_addresses():
        with Child(partial(_describe, pci), "read the kernel's list of GPUs", KernelGpu) as child:
            try:
                found += child.messages(_READ_SECONDS)
            except TimeoutError:
                found.append(KernelGpu(pci))
    return [gpu for gpu in found if not gpu.excluded]


def is_running(program: str) -> bool:
    # The kernel keeps 15 characters of a name.
    return any(
        read_text(f"/proc/{pid}/comm") == f"{program[:15]}\n"
        for pid in os.listdir("/proc")
        if pid.isdecimal()
    )


def gpus_on_pci_bus() -> list[str]:
    return [
        pci
        for pci in list_folder(PCI_DEVICES)
        if read_text(f"{PCI_DEVICES}/{pci}/vendor").strip() == _NVIDIA_VENDOR
        and read_text(f"{PCI_DEVICES}/{pci}/class").startswith(_DISPLAY_CLASS)
    ]


def numa_node(pci: str) -> int | None:
    text = read_text(f"{PCI_DEVICES}/{pci}/numa_node").strip()
    return int(text) if text.isdecimal() else None


def mig_minors() -> dict[str, int]:
    text = read_text("/proc/driver/nvidia-caps/mig-minors")
    return {name: int(minor) for name, minor in re.findall(r"^(\S+) ([0-9]+)$", text, re.MULTILINE)}


def nvswitch_count() -> int:
    return len(list_folder("/proc/driver/nvidia-nvswitch/devices"))


def refuse_unsupported_platform() -> None:
    if os.path.exists("/dev/dxg"):
        raise Failure(
            "this is WSL2, where all GPUs sit behind /dev/dxg and cannot be granted one by one",
            "Use a Linux host, or NVIDIA's container toolkit.",
        )
    tegra = ("/etc/nv_tegra_release", "/dev/nvhost-gpu", "/dev/nvgpu")
    if any(map(os.path.exists, tegra)):
        raise Failure(
            "this is a Tegra (Jetson) system, whose integrated GPU gpuexec does not support",
            "Use NVIDIA's container toolkit from JetPack.",
        )


def no_driver(detail: str) -> Failure:
    """Explains why no driver answers, as far as the PCI bus tells."""
    if not (cards := gpus_on_pci_bus()):
        return Failure(
            f"no NVIDIA driver is loaded ({detail}), and the PCI bus has no NVIDIA GPU",
            "Use a GPU host, or try it with `gpuexec simulate -- gpuexec ...`.",
        )
    link = f"{PCI_DEVICES}/{cards[0]}/driver"
    owner = os.path.basename(os.readlink(link)) if os.path.islink(link) else "nvidia"
    remedy = "Install the driver (nvidia-driver on Debian, `ubuntu-drivers install` on Ubuntu), then reboot."
    if owner != "nvidia":
        remedy = f"The {owner} module holds the GPU: unbind or blacklist it. {remedy}"
    return Failure(f"an NVIDIA GPU is on the PCI bus at {cards[0]}, but no NVIDIA driver is loaded", remedy)


def gpu_node(minor: int) -> str:
    return f"/dev/nvidia{minor}"
