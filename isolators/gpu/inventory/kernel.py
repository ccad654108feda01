"""What the kernel shows of the NVIDIA driver and its nodes. Nothing is stored: any boot can change it."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal

from isolators.base.cgroups.host_cgroups import can_open, is_forbidden
from isolators.base.child import Message, Send
from isolators.base.storage import list_folder, read_text
from isolators.edits import Device
from isolators.errors import Failure
from isolators.gpu.inventory.fan_out import fan_out
from isolators.gpu.model import Gpu

PCI_DEVICES = "/sys/bus/pci/devices"
MIG_CAPABILITY_NODE = "/dev/nvidia-caps/nvidia-cap"
"""The path of a MIG capability's node, less the minor that ends it."""
_DRIVER = "/proc/driver/nvidia"
_GPUS = f"{_DRIVER}/gpus"
_REVISION_AND_CLASS = 8
_READ_SECONDS = 2.0
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"


class KernelGpu(Message):
    """One GPU's `information` file."""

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


def lists_gpus() -> bool:
    """Says whether /proc lists the GPUs. A sandboxed kernel, such as gVisor's, passes on the nodes alone."""
    return os.path.isdir(_GPUS)


def gpu_addresses() -> list[str]:
    """Returns the GPUs' addresses in PCI order. A domain has four digits or more, so length counts too."""
    return sorted(list_folder(_GPUS), key=lambda pci: (len(pci), pci))


def _describe(pci: str, send: Send) -> None:
    lines = read_text(f"{_GPUS}/{pci}/information").splitlines()
    fields = {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}
    # The UUID is question marks until the GPU has been initialised.
    uuid = "" if "?" in fields.get("GPU UUID", "?") else fields["GPU UUID"]
    minor = int(fields["Device Minor"]) if fields.get("Device Minor", "").isdecimal() else None
    send(KernelGpu(pci, uuid, minor, fields.get("Model", ""), fields.get("GPU Excluded") == "Yes"))


def gpus(addresses: Sequence[str] | None = None, patience: float = _READ_SECONDS) -> list[KernelGpu]:
    """Returns what the kernel knows of each GPU without opening it, even if the GPU no longer answers NVML.

    Each read still calls into the driver and can hang. For such a GPU only the address is returned."""
    addresses = gpu_addresses() if addresses is None else addresses
    answers = fan_out([partial(_describe, pci) for pci in addresses], "list the GPUs", KernelGpu, patience)
    return [
        a if isinstance(a, KernelGpu) else KernelGpu(pci) for pci, a in zip(addresses, answers, strict=True)
    ]


def binding(pci: str) -> int | None:
    """Returns a number that changes whenever a module takes the GPU anew, as at a reload."""
    try:
        return os.lstat(f"{PCI_DEVICES}/{pci}/driver").st_ino
    except OSError:
        return None


def has_left_bus(pci: str) -> bool:
    """Says whether a card has fallen off the PCI bus, which needs no driver: every register reads as ones.

    The vendor register reads as ones on a healthy virtual function too, so the revision and class are
    read."""
    try:
        with open(f"{PCI_DEVICES}/{pci}/config", "rb", buffering=0) as config:
            return os.pread(config.fileno(), 4, _REVISION_AND_CLASS) == b"\xff" * 4
    except OSError:
        return False


def drm_nodes(pci: str) -> Iterator[Device]:
    """Yields a GPU's card and render nodes."""
    for name in sorted(list_folder(folder := f"{PCI_DEVICES}/{pci}/drm")):
        major, _, minor = read_text(f"{folder}/{name}/dev").strip().partition(":")
        if minor:
            yield Device(f"/dev/dri/{name}", int(major), int(minor))


def is_on_bus(pci: str) -> bool:
    return os.path.exists(f"{PCI_DEVICES}/{pci}")


def bridges(pci: str) -> list[str]:
    """Returns the way to a GPU: its host bridge, and each PCI bridge below that."""
    folders = os.path.realpath(f"{PCI_DEVICES}/{pci}").split("/")[:-1]
    return [name for name in folders if re.fullmatch(r"(pci)?[0-9a-f]{4,}:[0-9a-f:.]+", name)]


def mig_instances(minor: int) -> list[str]:
    """Returns a name for each compute instance of a GPU.

    The name includes the time of the instance's folder, since an instance that is made again can get the old
    numbers."""
    top, found = f"{_DRIVER}/capabilities/gpu{minor}/mig", []
    for part in (
        f"{gi}/{ci}" for gi in list_folder(top) for ci in list_folder(f"{top}/{gi}") if ci != "access"
    ):
        with suppress(FileNotFoundError):
            found.append(f"{part}@{os.stat(f'{top}/{part}').st_ctime_ns}")
    return found


def parameters() -> dict[str, str]:
    return dict(re.findall(r"^(\w+): (.*)$", read_text(f"{_DRIVER}/params"), re.MULTILINE))


def _is_running(program: str) -> bool:
    # The kernel keeps 15 characters of a name.
    return any(
        read_text(f"/proc/{pid}/comm") == f"{program[:15]}\n"
        for pid in os.listdir("/proc")
        if pid.isdecimal()
    )


def fabric_manager() -> Literal["running", "stopped", "no trace", "out of sight"]:
    """Says whether NVIDIA's fabric manager runs, as far as this process can tell.

    Only the first PID namespace, which has kthreadd, sees every process. From another, the files in /run are
    all there is to go by, and only if that is the host's /run, which has udev's folder."""
    if _is_running("nv-fabricmanager"):
        return "running"
    if _is_running("kthreadd"):
        return "stopped"
    if list_folder("/run/nvidia-fabricmanager"):
        return "running"
    return "no trace" if os.path.isdir("/run/udev") else "out of sight"


def host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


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


def node_minors() -> set[int]:
    matches = (re.fullmatch(r"nvidia([0-9]+)", name) for name in os.listdir("/dev"))
    return {int(match[1]) for match in matches if match}


def gpu_node(minor: int) -> str:
    return f"/dev/nvidia{minor}"


def openable_minors() -> set[int]:
    return {minor for minor in node_minors() if can_open(gpu_node(minor))}


def is_closed(path: str) -> bool:
    """Says whether a node exists but this process may not use it. A MIG capability is only ever read."""
    if path.startswith(MIG_CAPABILITY_NODE):
        return os.path.exists(path) and not os.access(path, os.R_OK)
    return is_forbidden(path)


def mig_capability_names(gpu: Gpu) -> tuple[str, ...]:
    if not gpu.mig:
        return ()
    instance = f"gi{gpu.mig.gpu_instance}"
    return f"{instance}/access", f"{instance}/ci{gpu.mig.compute_instance}/access"


def is_closed_instance(gpu: Gpu) -> bool:
    """Says whether a cgroup, such as Slurm's, keeps this process from a MIG instance."""
    minors = mig_minors() if gpu.mig else {}
    names = (f"gpu{gpu.minor}/{below}" for below in mig_capability_names(gpu))
    return any(is_closed(f"{MIG_CAPABILITY_NODE}{minors[name]}") for name in names if name in minors)
