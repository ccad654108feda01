"""How GPUs reach each other and other devices, from their NVLinks and their places in the PCI tree.

NVML could say this too, but only to a process that has both GPUs open.
"""

from collections.abc import Sequence
from itertools import combinations, takewhile

from isolators.gpu.inventory import kernel
from isolators.gpu.model import SWITCH, Gpu, Link

LEVELS = "PIX", "PXB", "PHB", "NODE", "SYS"
"""The kinds of PCIe path, from the shortest to the longest."""


def pcie_level(first: list[str], second: list[str], same_numa_node: bool) -> str:
    """Names the PCIe path between two GPUs as `nvidia-smi topo` does, from the bridges above each.

    A PCIe switch shows as two bridges: its way in, and a way out."""
    shared = sum(takewhile(bool, map(str.__eq__, first, second)))
    if shared == 0:
        return "NODE" if same_numa_node else "SYS"
    if shared == 1:
        return "PHB"
    return "PIX" if max(len(first), len(second)) <= shared + 1 else "PXB"


def level_between(first: str, second: str) -> str:
    """Names the PCIe path between two PCI addresses. A device that has no address is as far as any can be."""
    if not first or not second:
        return LEVELS[-1]
    same_numa_node = kernel.numa_node(first) == kernel.numa_node(second)
    return pcie_level(kernel.bridges(first), kernel.bridges(second), same_numa_node)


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
