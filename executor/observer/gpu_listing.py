"""Describes each of this host's GPUs, with its holder, health and links, for `gpuexec gpus`."""

import os
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from isolators.gpu import allocator
from isolators.gpu.inventory import occupancy, topology
from isolators.gpu.model import Gpu, Link
from isolators.leasing.leases import Leases


def _connection(link: Link) -> str:
    return f"NV{link.nvlinks}" if link.nvlinks else link.pcie


def _state(gpu: Gpu, entry: dict[str, Any]) -> str:
    """Returns the one word for what a GPU is doing. Only a GPU that a task could have now is `free`."""
    states = {
        "faulty": entry["fault"],
        "shared": entry["shares"],
        "held": entry["holder"],
        "drained": gpu.drained,
        "mig": gpu.mig_enabled,
        "occupied": entry["occupied_by"],
        "promised": entry["promised_to"],
        "not_leasable": not entry["leasable"],
    }
    return next((state for state, holds in states.items() if holds), "free")


def entries(gpus: list[Gpu], leasable: Sequence[Gpu], state_dir: str) -> list[dict[str, Any]]:
    """Returns the `gpus` of `gpuexec gpus --json`. What occupies a GPU is as NVML last said."""
    links, leases, noted = topology.links(gpus), Leases(state_dir), occupancy.Notes(state_dir).all()
    holders, promises, every_lease = leases.holders(), leases.promises(), leases.of_all_users()

    def entry_of(gpu: Gpu) -> dict[str, Any]:
        unfit = None if gpu.mig_enabled else allocator.objection(replace(gpu, drained=None), lambda _: None)
        ends = ((link, {link.first, link.second}) for link in links)
        found, left = noted.get(gpu.uuid), None
        if shared := sum(each.memory for each in every_lease if gpu.uuid in each.held):
            left = max(gpu.memory - max(shared, found.memory if found else 0), 0)
            found = found and found.of_strangers
        elif gpu.uuid in holders:
            found = None
        entry = {
            "id": gpu.label,
            **{
                key: getattr(gpu, key)
                for key in ("uuid", "minor", "model", "pci", "memory", "compute_capability")
            },
            **{key: getattr(gpu, key) for key in ("brand", "numa_node", "mig_enabled", "drained")},
            "mig_parent": gpu.mig.parent_uuid if gpu.mig else None,
            "leasable": gpu in leasable,
            "holder": holders.get(gpu.uuid),
            "shares": [
                {
                    "task_id": os.path.basename(each.task_id).removesuffix(".json"),
                    "holder": each.holder,
                    "memory": each.memory,
                }
                for each in every_lease
                if each.memory and gpu.uuid in each.held
            ],
            "left_to_share": left,
            "promised_to": promises.get(gpu.uuid),
            "occupied_by": str(found) if found else None,
            "occupants": [
                {key: getattr(each, key) for key in ("pid", "user", "name", "memory")}
                for each in (found.occupants if found else ())
            ],
            "fault": gpu.fault or (unfit.problem if unfit else None),
            "links": {
                (pair - {gpu.uuid}).pop(): _connection(link) for link, pair in ends if gpu.uuid in pair
            },
        }
        return entry | {"state": _state(gpu, entry)}

    return list(map(entry_of, gpus))
