"""The simulated kernel module: its files in /proc and /sys, its nodes, and the state its libraries read."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from executor.simulator.scenario import HEALTH, RECOVERY_ACTIONS, ROW_REMAPS, Scenario, SimulatedGpu, cuda_of
from isolators.base import storage
from isolators.gpu.model import BRANDS

CONTROL = Path("/run/gpuexec-simulator")
PROC_DEVICES = CONTROL / "proc-devices"
REAL_PROC_DEVICES = CONTROL / "real-proc-devices"

_PCI_DEVICES = "/sys/bus/pci/devices"
# A card's PCI config space begins with its vendor, device, command, status, revision and class.
_PCI_HEADER = bytes.fromhex("de10 b020 0604 1000 a1 000203").ljust(64, b"\0")
_MAIN, _CAPS, _NVSWITCH, _IMEX = 195, 508, 507, 506
_FABRIC_NOT_STARTED, _FABRIC_COMPLETED = 1, 3


def write(path: Path | str, content: str | bytes, mode: int = 0o644) -> None:
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    path.chmod(mode)


def _gpu_line(index: int, gpu: SimulatedGpu, scenario: Scenario) -> str:
    major, minor = map(int, f"{gpu.compute_capability}.0".split(".")[:2])
    fabric = _FABRIC_COMPLETED if scenario.fabric_manager else _FABRIC_NOT_STARTED
    switch_links = 2 * scenario.nvswitches if scenario.nvswitch_links is None else scenario.nvswitch_links
    fields = (
        *(index, gpu.minor, gpu.pci, HEALTH.index(gpu.health), RECOVERY_ACTIONS.index(gpu.recovery_action)),
        *(BRANDS.index(gpu.brand), major, minor, gpu.memory >> 20, gpu.numa_node, gpu.pcie_switch),
        # NVML reports on the fabric only from Hopper on.
        *(gpu.utilization, gpu.memory_used >> 20, fabric if scenario.nvswitches and major >= 9 else 0),
        *(int(gpu.mig_mode or gpu.mig_instances > 0), gpu.mig_instances, switch_links),
        *(int(gpu.persistence_mode), ROW_REMAPS.index(gpu.row_remap), gpu.uuid, gpu.model),
    )
    return "gpu " + " ".join(map(str, fields))


def state_text(scenario: Scenario) -> str:
    """Returns the host's state, in the text that host.h parses."""
    cuda = cuda_of(scenario.driver) if scenario.driver_installed else 0
    lines = [f"driver {scenario.driver} {cuda} {scenario.uvm_major} {round(scenario.open_time * 1000)}"]
    lines += [_gpu_line(index, gpu, scenario) for index, gpu in enumerate(scenario.boards)]
    return "\n".join([*lines, *(f"nvlink {a} {b} {count}" for a, b, count in scenario.nvlinks)]) + "\n"


def _capabilities(gpus: list[SimulatedGpu]) -> Iterator[tuple[str, int]]:
    for gpu in gpus:
        for instance in range(2, 2 + gpu.mig_instances):
            minor = 135 * (gpu.minor or 0) + 9 * instance + 3
            yield f"gpu{gpu.minor}/gi{instance}/access", minor
            yield f"gpu{gpu.minor}/gi{instance}/ci0/access", minor + 1


def nodes(scenario: Scenario) -> dict[str, tuple[int, int]]:
    found = {f"nvidia{gpu.minor}": (_MAIN, gpu.minor or 0) for gpu in scenario.boards}
    found |= {"nvidiactl": (_MAIN, 255), "nvidia-modeset": (_MAIN, 254)}
    if scenario.uvm_loaded:
        found |= {"nvidia-uvm": (scenario.uvm_major, 0), "nvidia-uvm-tools": (scenario.uvm_major, 1)}
    found |= {f"nvidia-caps/nvidia-cap{minor}": (_CAPS, minor) for _, minor in _capabilities(scenario.boards)}
    found |= {f"nvidia-caps-imex-channels/channel{n}": (_IMEX, n) for n in range(scenario.imex_channels)}
    if scenario.nvswitches:
        found |= {f"nvidia-nvswitch{n}": (_NVSWITCH, n) for n in range(scenario.nvswitches)}
        found["nvidia-nvswitchctl"] = _NVSWITCH, 255
    return found | {f"dri/renderD{128 + index}": (226, 128 + index) for index in range(len(scenario.boards))}


def make_node(name: str, major: int, minor: int) -> None:
    path = Path("/dev", name)
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    os.mknod(path, stat.S_IFCHR, os.makedev(major, minor))
    path.chmod(0o444 if major == _CAPS else 0o666)


def _publish_majors(scenario: Scenario) -> None:
    # The main device's name in /proc/devices changed with driver 550.40.
    majors = {"nvidia" if scenario.driver >= "550.40" else "nvidia-frontend": _MAIN, "nvidia-caps": _CAPS}
    majors |= {"nvidia-nvswitch": _NVSWITCH, "nvidia-caps-imex-channels": _IMEX}
    if scenario.uvm_loaded:
        majors["nvidia-uvm"] = scenario.uvm_major
    real = "".join(line for line in REAL_PROC_DEVICES.read_text().splitlines(True) if "nvidia" not in line)
    ours = "".join(f"{major} {name}\n" for name, major in majors.items() if scenario.driver_installed)
    # The file is rewritten in place, because it is mounted on /proc/devices.
    PROC_DEVICES.write_text(real.replace("\nBlock devices:", f"{ours}\nBlock devices:"))


def _publish_proc(scenario: Scenario) -> None:
    machine = os.uname().machine
    kind = f"Open Kernel Module for {machine}" if scenario.open_module else f"{machine} Kernel Module"
    version = f"NVRM version: NVIDIA UNIX {kind}  {scenario.driver}  (simulated)\n"
    write("/proc/driver/nvidia/version", version + "GCC version:  gcc version 12.2.0\n")
    write("/proc/driver/nvidia/params", "ModifyDeviceFiles: 0\n")
    for gpu in scenario.boards:
        facts = {"Model": gpu.model, "GPU UUID": gpu.uuid, "Bus Location": gpu.pci}
        facts |= {"Device Minor": str(gpu.minor), "GPU Excluded": "No"}
        text = "".join(f"{key}: \t {value}\n" for key, value in facts.items())
        write(f"/proc/driver/nvidia/gpus/{gpu.pci}/information", text)
    for name, text in scenario.proc_files.items():
        write(f"/proc/driver/nvidia/{name}", text)
    minors = [("config", 1), ("monitor", 2), *_capabilities(scenario.boards)]
    write("/proc/driver/nvidia-caps/mig-minors", "".join(f"{name} {minor}\n" for name, minor in minors))
    for switch in range(scenario.nvswitches):
        write(f"/proc/driver/nvidia-nvswitch/devices/0000:{0xF0 + switch:02x}:00.0/information", "")


def publish_instances(gpu: SimulatedGpu) -> None:
    """Writes the folder that the kernel has in /proc for each of a GPU's MIG instances."""
    folder = f"/proc/driver/nvidia/capabilities/gpu{gpu.minor}/mig"
    storage.remove_tree(folder)
    os.makedirs(folder)
    for name, minor in _capabilities([gpu]):
        write(f"{folder}/{name.partition('/')[2]}", f"DeviceFileMinor: {minor}\nDeviceFileMode: 292\n")


def bind_module(scenario: Scenario) -> None:
    """Makes a new `driver` link in /sys for each GPU, as each load of the real module does."""
    for gpu in scenario.boards:
        new = f"{_PCI_DEVICES}/{gpu.pci}/.driver"
        os.symlink("../../../bus/pci/drivers/nvidia", new)
        os.rename(new, f"{_PCI_DEVICES}/{gpu.pci}/driver")
        publish_instances(gpu)


def publish_state(scenario: Scenario) -> None:
    for gpu in scenario.boards:
        # Nothing answers for a card that has fallen off the bus, so all its registers read as ones.
        header = b"\xff" * len(_PCI_HEADER) if gpu.health == "lost" else _PCI_HEADER
        storage.write_atomically(f"{_PCI_DEVICES}/{gpu.pci}/config", header)
    storage.write_atomically(str(CONTROL / "state"), state_text(scenario).encode())


def publish(scenario: Scenario) -> None:
    publish_state(scenario)
    _publish_majors(scenario)
    if scenario.driver_installed:
        _publish_proc(scenario)


def boot(scenario: Scenario) -> None:
    for index, gpu in enumerate(scenario.boards):
        folder = CONTROL.joinpath("devices", *gpu.bridges or (), str(gpu.pci))
        folder.mkdir(parents=True)
        os.symlink(folder, f"{_PCI_DEVICES}/{gpu.pci}")
        files = {"vendor": "0x10de", "class": "0x030200", "numa_node": gpu.numa_node}
        for name, value in (files | {f"drm/renderD{128 + index}/dev": f"226:{128 + index}"}).items():
            write(folder / name, f"{value}\n")
    for name in ("events", "listeners", "holders"):
        write(CONTROL / name, "")
    publish(scenario)
    if scenario.driver_installed:
        bind_module(scenario)
    for name, numbers in nodes(scenario).items():
        if scenario.driver_installed and name not in scenario.missing_nodes:
            make_node(name, *numbers)
