"""What NVML has said of each board, kept in the state folder so that a launch need not ask again.

Each record has a stamp of what the kernel showed at the time, and is believed until that changes: at a boot,
a reload of the module, or a MIG change.
"""

from collections.abc import Collection
from contextlib import suppress

from isolators.base import linux, storage
from isolators.gpu.inventory import kernel
from isolators.gpu.model import Gpu


class Facts(storage.Record):
    """One board, followed in `gpus` by its MIG instances."""

    stamp: list[str]
    cuda_version: str
    gpus: list[Gpu]
    recovery_action: int = 0


def stamp_of(board: Gpu) -> list[str]:
    """The board's own line, then one for each MIG instance. It is empty where the kernel shows too little
    to notice a change, and then nothing is kept."""
    if not board.pci or board.minor is None or (binding := kernel.binding(board.pci)) is None:
        return []
    module = f"{linux.boot_id()} {kernel.loaded_version()} {binding}"
    return [f"{module} {board.index} {board.minor}", *kernel.mig_instances(board.minor)]


class FactStore:
    """Saves and reads what NVML has said of this host's boards.

    One file for each board, so that executors that see different GPUs can each add theirs.
    """

    def __init__(self, state_dir: str) -> None:
        self._folder = f"{state_dir}/gpus/facts"

    def load(self, board: Gpu, stamp: list[str]) -> Facts | None:
        with suppress(PermissionError):
            facts = storage.read_record(f"{self._folder}/{board.pci}.json", Facts) if stamp else None
            return facts if facts and facts.stamp == stamp else None
        return None

    def save(self, facts: Facts) -> None:
        board, *instances = facts.gpus
        # A cgroup can hide instances from NVML, and another process must not take that for the whole.
        if facts.stamp and (board.fault or len(instances) == len(facts.stamp[1:])):
            with suppress(OSError):
                storage.write_record(f"{storage.make_folder(self._folder)}/{board.pci}.json", facts)

    def forget(self, uuids: Collection[str]) -> None:
        """The next launch then asks NVML about these GPUs before it starts anything."""
        for path in (f"{self._folder}/{name}" for name in storage.list_folder(self._folder)):
            if (facts := storage.read_record(path, Facts)) and any(gpu.uuid in uuids for gpu in facts.gpus):
                storage.remove_file(path)
