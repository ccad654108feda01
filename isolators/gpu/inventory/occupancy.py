"""Finds out whether a GPU that nobody has leased is in use all the same.

Only NVML can tell, and a launch should not wait for NVML. So it is asked only if there is a sign of such use:
a process outside gpuexec that may be using CUDA, or a note that NVML has found the GPU occupied before.
"""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec import Struct

from isolators.base import storage
from isolators.base.units import Size
from isolators.gpu.model import Gpu

# A GPU that is in use is initialised, and so opens at once. One that stays silent is left to the monitor.
_PATIENCE = 3.0
# CUDA reserves far more address space than this as it starts.
_LEAST_ADDRESS_SPACE = 4 << 30
_RESERVE_BYTES, _RESERVE_PART = 1 << 30, 0.05
_TASKS_CGROUP = r"/gpuexec-[0-9a-f]{12}\b"
_UVM_USERS = "/sys/module/nvidia_uvm/refcnt"


class Occupant(Struct, frozen=True):
    """A process on a GPU. Its user and name are None if it is in a PID namespace that the caller cannot
    see."""

    pid: int
    user: str | None
    name: str | None
    memory: int | None
    in_container: bool = False
    """Whether the process has a PID namespace below the caller's, as every task's has."""


class Occupancy(storage.Record):
    """What keeps a GPU from being clean."""

    uuid: str
    occupants: list[Occupant] = []  # noqa: RUF012
    leftover: int = 0
    """The memory that is in use, and that no process accounts for."""

    @property
    def memory(self) -> int:
        return self.leftover + sum(each.memory or 0 for each in self.occupants)

    @property
    def of_strangers(self) -> "Occupancy | None":
        """Leaves out the processes that may be those of the GPU's own holders."""
        strangers = [each for each in self.occupants if not each.in_container]
        return Occupancy(uuid=self.uuid, occupants=strangers) if strangers else None

    def __str__(self) -> str:
        if not self.occupants:
            return f"{Size(self.leftover)} of memory that no process accounts for"
        first, more = self.occupants[0], len(self.occupants) - 1
        who = f"{first.user}'s {first.name}" if first.user else "a process"
        memory = f", with {Size(first.memory)}" if first.memory else ""
        return f"{who} (pid {first.pid}{memory})" + (f" and {more} more" if more else "")


def is_more_than_idle(used: int, gpu: Gpu) -> bool:
    """Whether that much memory is more than the driver's own reserve, which NVML counts as used."""
    return used > max(_RESERVE_BYTES, gpu.memory * _RESERVE_PART)


class Notes:
    """The GPUs that were occupied when NVML was last asked."""

    def __init__(self, state_dir: str) -> None:
        self._folder = f"{state_dir}/gpus/occupied"

    def all(self) -> dict[str, Occupancy]:
        paths = (f"{self._folder}/{name}" for name in storage.list_folder(self._folder))
        return {note.uuid: note for path in paths if (note := storage.read_record(path, Occupancy))}

    def update(self, uuid: str, found: Occupancy | None) -> None:
        path = f"{self._folder}/{uuid.replace('/', '_')}.json"
        with suppress(OSError):
            if found:
                storage.make_folder(self._folder)
                storage.write_record(path, found)
            else:
                storage.remove_file(path)


def _may_use_cuda(pid: str) -> bool:
    pages = storage.read_text(f"/proc/{pid}/statm").partition(" ")[0]
    if int(pages or 0) * os.sysconf("SC_PAGE_SIZE") < _LEAST_ADDRESS_SPACE:
        return False
    if re.search(_TASKS_CGROUP, storage.read_text(f"/proc/{pid}/cgroup")):
        return False
    # Only root can read the maps of another user's process.
    return "libcuda" in (maps := storage.read_text(f"/proc/{pid}/maps")) or not maps


def _has_strangers() -> bool:
    """Whether any process that is not a task's may be using a GPU."""
    if storage.read_text(_UVM_USERS).strip() == "0":
        return False
    return any(map(_may_use_cuda, filter(str.isdecimal, os.listdir("/proc"))))


def suspects(gpus: Sequence[Gpu], state_dir: str) -> Sequence[Gpu]:
    """Returns those of the GPUs that there is reason to ask NVML about."""
    if not gpus or _has_strangers():
        return gpus
    noted = Notes(state_dir).all()
    return [gpu for gpu in gpus if gpu.uuid in noted]


def look(
    gpus: Sequence[Gpu], state_dir: str, library: str, shares: Mapping[str, int]
) -> dict[str, Occupancy]:
    """Asks NVML what occupies each of these GPUs, and returns that by UUID.

    `shares` are the bytes that tasks hold of each GPU. What those may account for is not noted, because the
    note would outlast them."""
    if not gpus:
        return {}
    from isolators.gpu.inventory import processes

    notes, answers = Notes(state_dir), processes.ask(library, gpus, _PATIENCE)
    for uuid, found in answers.items():
        is_theirs = found and uuid in shares and found.memory <= shares[uuid] and not found.of_strangers
        notes.update(uuid, None if is_theirs else found)
    latest = notes.all() | answers
    return {gpu.uuid: found for gpu in gpus if (found := latest.get(gpu.uuid))}
