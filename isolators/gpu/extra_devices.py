"""The NVIDIA_* variables with which a container asks for device nodes beyond those of its GPUs."""

import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from isolators.base import log
from isolators.base.cgroups.host_cgroups import can_open
from isolators.base.storage import list_folder
from isolators.edits import Device, Edits, Mount
from isolators.errors import Invalid, brief
from isolators.gpu.devices import Nodes
from isolators.gpu.settings import GpuSettings

_IMEX = "NVIDIA_IMEX_CHANNELS"
_MIG = {"NVIDIA_MIG_CONFIG_DEVICES": "config", "NVIDIA_MIG_MONITOR_DEVICES": "monitor"}
# For each variable: the folder of its nodes, their names, and the host's files that go with them.
_FEATURES = {
    "NVIDIA_GDS": ("/dev", r"nvidia-fs[0-9]+", ("/run/udev", "/etc/cufile.json")),
    "NVIDIA_GDRCOPY": ("/dev", r"gdrdrv", ()),
    "NVIDIA_MOFED": ("/dev/infiniband", r"uverbs[0-9]+|rdma_cm", ()),
}


class Trust(NamedTuple):
    """How far a container's variables are believed, given that an image can set them too."""

    is_admin: bool
    """Whether the container has CAP_SYS_ADMIN."""
    may_have: Callable[[str, str], bool]
    """Takes a variable's name and a node's path, and says whether that variable may bring that node."""


def imex_channels(env: Mapping[str, str], settings: GpuSettings) -> Iterator[int]:
    for name in filter(None, map(str.strip, env.get(_IMEX, "").split(","))):
        if name == "all":
            yield from settings.imex_channels
        elif name in map(str, settings.imex_channels):
            yield int(name)
        elif name not in ("none", "void"):
            log.warning("%s names %s, which is not in the config's gpu.imex_channels", _IMEX, brief(name, 40))


def _mig_management(env: Mapping[str, str], trust: Trust, nodes: Nodes) -> Iterator[Device]:
    for variable, capability in _MIG.items():
        if value := env.get(variable):
            if value != "all":
                raise Invalid(f"{variable} is {value[:40]!r}", "Set it to `all`, or unset it.")
            if not trust.is_admin:
                raise Invalid(f"{variable} needs the capability SYS_ADMIN", "Add that, or unset it.")
            yield nodes.mig_capability(capability, f"mig/{capability}")


def _feature(variable: str, trust: Trust) -> Edits:
    folder, pattern, files = _FEATURES[variable]
    devices = []
    for path in (f"{folder}/{name}" for name in sorted(list_folder(folder)) if re.fullmatch(pattern, name)):
        if not trust.may_have(variable, path):
            log.warning("%s is ignored: %s is not in the config's policy.devices", variable, path)
            return Edits()
        if can_open(path) and stat.S_ISCHR((found := os.stat(path)).st_mode):
            devices.append(Device(path, os.major(found.st_rdev), os.minor(found.st_rdev)))
    if not devices:
        log.warning("%s is ignored: this host has none of its device nodes that may be opened", variable)
        return Edits()
    mounts = [Mount(path, path, True, ("nosuid", "nodev")) for path in files if os.path.exists(path)]
    return Edits(mounts=mounts, devices=devices)


def switched_on(env: Mapping[str, str], trust: Trust, settings: GpuSettings, nodes: Nodes) -> Edits:
    """Returns the devices and mounts that the container's variables ask for, and that it may have."""
    edits = Edits(devices=list(_mig_management(env, trust, nodes)))
    for feature in (_feature(variable, trust) for variable in _FEATURES if env.get(variable) == "enabled"):
        edits.mounts += feature.mounts
        edits.devices += feature.devices
    if env.get("NVIDIA_NVSWITCH") == "enabled" and not settings.nvswitch:
        log.warning("NVIDIA_NVSWITCH is ignored, because the config lacks gpu.nvswitch = true")
    return edits
