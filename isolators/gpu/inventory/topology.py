"""How GPUs reach each other, from each one's NVLinks and its place in the kernel's PCI tree.

NVML could say this too, but only to a process that has both GPUs open.
"""

from collections.abc import Sequence
from itertools import combinations, takewhile

from isolators.gpu.inventory import kernel
from isolators.gpu.model import SWITCH, Gpu, Link


def pcie_level(first: list[str], second: list[str], same_numa_node: bool) -> str:
    """Names the PCIe path between two GPUs as `nvidia-smi topo` does, from the bridges above each.

    A PCIe switch shows as two bridges: its way in, and a way out."""
    shared = sum(takewhile(bool, map(str.__eq__, first, second)))
    if shared == 0:
        return "NODE" if same_numa_node else "SYS"
    if shared == 1:
        return "PHB"
    return "PIX" if max(len(first), len(second)) <= shared + 1 else "PXB"


def links(gpus: Sequence[Gpu]) -> list[Link]:
    """Returns a link for each pair of whole, healthy GPUs."""
    bridges = {gpu: kernel.bridges(gpu.pci) for gpu in gpus if not gpu.fault and not gpu.mig}
    return [
        Link(
            a.uuid,
            b.uuid,
            pcie_level(bridges[a], bridges[b], a.numa_node == b.numa_node),
            a.nvlink_peers.count(b.pci) + min(a.nvlink_peers.count(SWITCH), b.nvlink_peers.count(SWITCH)),
        )
        for a, b in combinations(bridges, 2)
    ]
