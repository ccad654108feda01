"""Asks NVML which processes use a GPU. As with all of NVML, that is done only in a child process."""

import os
import pwd
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import pynvml

from isolators.base import storage
from isolators.base.child import Message, Send
from isolators.errors import one_line
from isolators.gpu.inventory import nvml
from isolators.gpu.inventory.fan_out import fan_out
from isolators.gpu.inventory.occupancy import Occupancy, Occupant, is_more_than_idle
from isolators.gpu.model import Gpu

# A browser or a remote desktop both draws and computes, in less memory than this.
_DESKTOPS_BYTES = 1 << 30
# The kernel cuts a process's name short. MPS's server only works for others, who are listed themselves.
_MPS_SERVER = "nvidia-cuda-mps"
# A newer pynvml raises this, which is no NVMLError, if the driver lacks its version of a call.
_TOO_OLD: type[Exception] = getattr(pynvml, "NVMLLibraryMismatchError", pynvml.NVMLError_FunctionNotFound)


class _Answer(Message):
    found: Occupancy | None


def memory_by_pid(handle: Any) -> tuple[dict[int, int | None], dict[int, int | None]] | None:
    """Returns the memory of each process that computes, and of each that draws, or None if NVML cannot
    say."""
    try:
        computing = nvml.optional(None, pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
        drawing: list[Any] = nvml.optional([], pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle)
    except _TOO_OLD:
        return None
    if computing is None:
        return None
    return {each.pid: each.usedGpuMemory for each in computing}, {p.pid: p.usedGpuMemory for p in drawing}


def _occupant(pid: int, memory: int | None) -> Occupant:
    user = name = None
    with suppress(OSError, KeyError):
        user = str(uid := os.stat(f"/proc/{pid}").st_uid)
        name = one_line(storage.read_text(f"/proc/{pid}/comm").removesuffix("\n"))
        user = pwd.getpwuid(uid).pw_name
    is_nested = re.search(r"^NSpid:\s+\d+\s+\d", storage.read_text(f"/proc/{pid}/status"), re.MULTILINE)
    return Occupant(pid, user, name, memory, bool(is_nested))


def occupancy_of(gpu: Gpu) -> Occupancy | None:
    """Returns what occupies a GPU, or None if it is clean. A desktop's programs do not count."""
    handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
    # The memory is read first, so that what a process allocates meanwhile does not pass for leftover.
    memory = nvml.memory_info(handle)
    computing, drawing = memory_by_pid(handle) or ({}, {})
    found = (
        _occupant(pid, used)
        for pid, used in computing.items()
        if pid not in drawing or (used or 0) >= _DESKTOPS_BYTES
    )
    occupants = sorted(
        (each for each in found if each.name != _MPS_SERVER), key=lambda each: -(each.memory or 0)
    )
    leftover = memory.used - sum(used or 0 for used in (drawing | computing).values()) if memory else 0
    leftover = leftover if is_more_than_idle(leftover, gpu) else 0
    return Occupancy(uuid=gpu.uuid, occupants=occupants, leftover=leftover) if occupants or leftover else None


def _answer(library: str, gpu: Gpu, send: Send) -> None:
    nvml.start(library, [] if gpu.minor is None else [gpu.minor])
    # A GPU that NVML fails on is left to the checks of its health.
    with suppress(pynvml.NVMLError):
        send(_Answer(occupancy_of(gpu)))


def ask(library: str, gpus: Sequence[Gpu], patience: float) -> dict[str, Occupancy | None]:
    """Returns what occupies each GPU, by its UUID. A GPU that hangs or fails is left out."""
    answers = fan_out([partial(_answer, library, gpu) for gpu in gpus], "ask NVML", _Answer, patience)
    return {
        gpu.uuid: each.found for gpu, each in zip(gpus, answers, strict=True) if isinstance(each, _Answer)
    }
