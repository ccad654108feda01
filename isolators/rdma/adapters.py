"""What the kernel shows of the host's RDMA devices. Nothing is stored, since a link can change."""

import os
import re
import stat
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from isolators.base.storage import list_folder, read_text
from isolators.edits import Device

NODES = "/dev/infiniband"
CONNECTION_MANAGER = f"{NODES}/rdma_cm"
CLASSES = "/sys/class"
DEVICES_CLASS = "infiniband"

_DEVICES, _VERBS = f"{CLASSES}/{DEVICES_CLASS}", f"{CLASSES}/infiniband_verbs"


class Adapter(NamedTuple):
    """One RDMA device, such as mlx5_0."""

    name: str
    node: str | None
    """The path of the node that programs open, which may be missing. It is None if the kernel offers none."""
    pci: str = ""
    """The device's PCI address. It is empty for a device that is made in software."""
    is_up: bool = True
    is_ethernet: bool = False

    def matches(self, patterns: Sequence[str]) -> bool:
        return any(fnmatchcase(self.name, pattern) for pattern in patterns)


def _described(name: str, node: str | None) -> Adapter:
    folder = f"{_DEVICES}/{name}"
    ports = [f"{folder}/ports/{number}" for number in list_folder(f"{folder}/ports")]
    # A sub-function's parent is not on the PCI bus itself, but lies below a device that is.
    way = os.path.realpath(f"{folder}/device").split("/")
    addresses = [part for part in way if re.fullmatch(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", part)]
    return Adapter(
        name,
        node,
        pci=addresses[-1] if addresses else "",
        is_up=not ports or any("ACTIVE" in read_text(f"{port}/state") for port in ports),
        is_ethernet={read_text(f"{port}/link_layer").strip() for port in ports} == {"Ethernet"},
    )


def adapters() -> list[Adapter]:
    """Lists the host's RDMA devices, in the natural order of their names.

    Where /sys does not describe a node, as in some sandboxes, the device goes by the node's name."""
    nodes: dict[str, str | None] = dict.fromkeys(list_folder(_DEVICES))
    for entry in {*list_folder(_VERBS), *list_folder(NODES)}:
        if re.fullmatch(r"uverbs[0-9]+", entry):
            nodes[read_text(f"{_VERBS}/{entry}/ibdev").strip() or entry] = f"{NODES}/{entry}"
    in_order = sorted(nodes, key=lambda name: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(9), name))
    return [_described(name, nodes[name]) for name in in_order]


def device_at(path: str) -> Device | None:
    """Returns the character device at a path, or None if there is none."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    if not stat.S_ISCHR(found.st_mode):
        return None
    return Device(path, os.major(found.st_rdev), os.minor(found.st_rdev))
