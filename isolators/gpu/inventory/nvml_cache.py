"""What NVML has said of each board, kept in the state folder so that a launch need not ask again.

Each record has a stamp of what the kernel showed at the time, and is believed until that changes: at a boot,
a reload of the module, or a MIG change.
"""

from collections.abc import Collection
from contextlib import suppress

from isolators.base import linux, storage
from isolators.gpu.inventory import kernel
from isolators.gpu.model import Gpu


class CachedBoard(storage.Record):
    """What NVML has said of one board. In `gpus`, the board is followed by its MIG instances."""

    stamp: list[str]
    cuda_version: str
    gpus: list[Gpu]
    recovery_action: int = 0


def stamp_of(board: Gpu) -> list[str]:
    """Returns what the kernel shows of a board: one line for the board, then one for each MIG instance.

    The stamp is empty where the kernel shows too little to notice a change, and then nothing is cached."""
    if not board.pci or board.minor is None or (binding := kernel.binding(board.pci)) is None:
        return []
    module = f"{linux.boot_id()} {kernel.loaded_version()} {binding}"
    return [f"{module} {board.index} {board.minor}", *kernel.mig_instances(board.minor)]


class NvmlCache:
    """Saves and reads what NVML has said of this host's boards.

    Each board has a file, so that executors that see different GPUs can each add theirs."""

    def __init__(self, state_dir: str) -> None:
        self._folder = f"{state_dir}/gpus/facts"

    def load(self, board: Gpu, stamp: list[str]) -> CachedBoard | None:
        with suppress(PermissionError):
            cached = storage.read_record(f"{self._folder}/{board.pci}.json", CachedBoard) if stamp else None
            return cached if cached and cached.stamp == stamp else None
        return None

    def save(self, cached: CachedBoard) -> None:
        board, *instances = cached.gpus
        # A cgroup can hide instances from NVML, and another process must not take that for the whole.
        if cached.stamp and (board.fault or len(instances) == len(cached.stamp[1:])):
            with suppress(OSError):
                storage.write_record(f"{storage.make_folder(self._folder)}/{board.pci}.json", cached)

    def forget(self, uuids: Collection[str]) -> None:
        """Drops these GPUs from the cache, so that the next launch asks NVML about them before it starts."""
        for path in (f"{self._folder}/{name}" for name in storage.list_folder(self._folder)):
            cached = storage.read_record(path, CachedBoard)
            if cached and any(gpu.uuid in uuids for gpu in cached.gpus):
                storage.remove_file(path)
