"""Says which RDMA devices are near which GPUs."""

from collections.abc import Sequence

from isolators.gpu.inventory import topology
from isolators.gpu.model import Gpu
from isolators.rdma.adapters import Adapter

# A GPU's memory goes straight to any device under its own PCIe root, so those all count as its own.
_REACH = {"PIX": 0, "PXB": 0, "PHB": 0, "NODE": 1, "SYS": 2}


def nearest(adapters: Sequence[Adapter], gpus: Sequence[Gpu]) -> list[Adapter]:
    """Returns, for each GPU, the devices under its PCIe root, or else on its NUMA node, or else all."""
    chosen = set()
    for gpu in gpus:
        reach = {adapter: _REACH[topology.level_between(gpu.pci, adapter.pci)] for adapter in adapters}
        chosen |= {adapter for adapter in adapters if reach[adapter] == min(reach.values())}
    return [adapter for adapter in adapters if adapter in chosen]


def nearest_first(adapters: Sequence[Adapter], gpus: Sequence[Gpu]) -> list[Adapter]:
    """Orders devices by the shortest way from each to any of the GPUs. A tie keeps its order."""

    def distance(adapter: Adapter) -> int:
        levels = (topology.level_between(gpu.pci, adapter.pci) for gpu in gpus)
        return min(map(topology.LEVELS.index, levels), default=0)

    return sorted(adapters, key=distance)
