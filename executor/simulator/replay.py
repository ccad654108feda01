"""Turns the report of `gpuexec gpus check` into a scenario, so that a user's host can be tried here.

A report is a stranger's file. Only names and text are taken from it, which the scenario then checks, and
never a path to write to.
"""

import os
import re
from collections import Counter
from typing import Any

import msgspec

from executor.simulator.packages import layout_with
from isolators.base import storage
from isolators.errors import EXIT_USAGE, Invalid
from isolators.gpu import report, xids
from isolators.gpu.model import SWITCH, Gpu

_DRIVER = "/proc/driver/nvidia/"


def _health(gpu: Gpu, card: report.Card | None) -> str:
    if card and card.has_left_bus:
        return "lost"
    if not gpu.fault:
        return "healthy"
    return "hung" if gpu.fault.startswith(xids.HANG) else "failing"


def _board(gpu: Gpu, host: report.HostReport) -> dict[str, Any]:
    card = next((card for card in host.cards if card.pci == gpu.pci), None)
    keys = {
        "model": re.sub(r"[^\w .()+-]", "-", gpu.model, flags=re.ASCII)[:63] or None,
        "uuid": gpu.uuid if gpu.uuid.startswith("GPU-") else None,
        "pci": gpu.pci or None,
        "bridges": card.bridges if card else None,
        "numa_node": -1 if gpu.numa_node is None else gpu.numa_node,
        "mig_mode": gpu.mig_enabled,
        "mig_instances": sum(bool(other.mig) and other.board_uuid == gpu.uuid for other in host.nvml),
        "health": _health(gpu, card),
        # NVML may never have told a faulty GPU's compute capability.
        "compute_capability": gpu.compute_capability if gpu.compute_capability.strip("0.") else None,
        **{key: getattr(gpu, key) for key in ("brand", "memory", "minor")},
        "persistence_mode": gpu.persistence_mode,
    }
    return {key: value for key, value in keys.items() if value is not None}


def _nvlinks(boards: list[Gpu]) -> list[list[int]]:
    places = {gpu.pci: place for place, gpu in enumerate(boards)}
    pairs = ((place, places.get(peer, -1)) for place, gpu in enumerate(boards) for peer in gpu.nvlink_peers)
    return [[a, b, count] for (a, b), count in Counter(pairs).items() if a < b]


def _driver(host: report.HostReport, boards: list[Gpu]) -> dict[str, Any]:
    files = host.kernel_files
    libraries = {file.path: file.soname for file in host.driver_files if file.kind == "library"}
    cuda = next((path for path in libraries if os.path.basename(path).startswith("libcuda.so")), "")
    uvm = re.search(r"^ *([0-9]+) nvidia-uvm$", files.get("/proc/devices", ""), re.MULTILINE)
    replayed = ["version", "params", *(f"gpus/{gpu.pci}/information" for gpu in boards)]
    return {
        "driver": host.driver,
        "layout": layout_with(os.path.dirname(cuda), str(host.driver)),
        "libraries": {
            os.path.basename(path): name or os.path.basename(path) for path, name in libraries.items()
        },
        "proc_files": {name: files[_DRIVER + name] for name in replayed if _DRIVER + name in files},
        "nvswitches": sum("nvidia-nvswitch/devices/" in path for path in files),
        "nvswitch_links": max((gpu.nvlink_peers.count(SWITCH) for gpu in boards), default=0),
        "fabric_manager": all(gpu.fabric_ready for gpu in boards) and host.fabric_manager != "stopped",
        "imex_channels": sum("imex-channels/" in path for path in host.nodes),
        **({"uvm_major": int(uvm[1])} if uvm else {"uvm_loaded": False}),
    }


def is_report(document: dict[str, Any]) -> bool:
    return report.KEY in document


def scenario_of(document: dict[str, Any], source: str) -> dict[str, Any]:
    """Returns the keys of a scenario for the host that a report describes. `source` names it in errors."""
    try:
        if msgspec.convert(document, storage.Record).format > storage.FORMAT:
            raise Invalid(f"{source} is a report of a later gpuexec", "Upgrade this one.", EXIT_USAGE)
        host = msgspec.convert(document[report.KEY], report.HostReport)
    except msgspec.ValidationError as error:
        raise Invalid(f"{source} is damaged: {error}", "Ask for the report again.", EXIT_USAGE) from error
    boards = [gpu for gpu in host.nvml if not gpu.mig]
    if boards:
        boards.sort(key=lambda gpu: (len(gpu.pci), gpu.pci))
        keys = {"gpus": [_board(gpu, host) for gpu in boards], "nvlinks": _nvlinks(boards)}
    else:
        keys = {"gpus": [{"pci": card.pci, "bridges": card.bridges} for card in host.cards]}
    return keys | (_driver(host, boards) if host.driver else {"driver_installed": False})
