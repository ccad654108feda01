"""Describes each of this host's GPUs, with its holder, health and links, for `gpuexec gpus`."""

from collections.abc import Sequence
from typing import Any

from isolators.gpu import allocator
from isolators.gpu.inventory import topology
from isolators.gpu.model import Gpu, Link
from isolators.leasing.leases import Leases


def _connection(link: Link) -> str:
    return f"NV{link.nvlinks}" if link.nvlinks else link.pcie


def _entry(
    gpu: Gpu, holder: str | None, promised_to: str | None, leasable: bool, links: Sequence[Link]
) -> dict[str, Any]:
    objection = None if gpu.mig_enabled and not gpu.fault else allocator.objection(gpu, lambda _: None)
    ends = ((link, {link.first, link.second}) for link in links)
    return {
        "id": gpu.label,
        **{
            key: getattr(gpu, key)
            for key in ("uuid", "minor", "model", "pci", "memory", "compute_capability")
        },
        **{key: getattr(gpu, key) for key in ("brand", "numa_node", "mig_enabled")},
        "mig_parent": gpu.mig.parent_uuid if gpu.mig else None,
        "leasable": leasable,
        "holder": holder,
        "promised_to": promised_to,
        "fault": gpu.fault or (objection.problem if objection else None),
        "links": {(pair - {gpu.uuid}).pop(): _connection(link) for link, pair in ends if gpu.uuid in pair},
    }


def entries(gpus: list[Gpu], leasable: Sequence[Gpu], state_dir: str) -> list[dict[str, Any]]:
    """Returns the `gpus` of `gpuexec gpus --json`."""
    links, holders = topology.links(gpus), Leases(state_dir).holders()
    promises = Leases(state_dir).promises()
    return [
        _entry(gpu, holders.get(gpu.uuid), promises.get(gpu.uuid), gpu in leasable, links) for gpu in gpus
    ]
