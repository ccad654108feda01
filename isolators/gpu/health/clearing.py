"""Returns quarantined GPUs to use."""

from collections.abc import Sequence

from isolators.errors import EXIT_USAGE, Invalid, step
from isolators.gpu.inventory.nvml_cache import NvmlCache
from isolators.gpu.model import Gpu
from isolators.leasing.quarantine import Quarantine


def needs_gpu_list(names: Sequence[str], state_dir: str) -> bool:
    """Says whether `clear` needs the host's GPUs to understand these names.

    A quarantined GPU's UUID is understood without them, so it can be cleared while the driver is broken."""
    faults = Quarantine(state_dir).faults()
    return any(name not in faults for name in names)


def clear(names: Sequence[str], state_dir: str, gpus: Sequence[Gpu]) -> list[str]:
    """Lifts the quarantine of the named GPUs and their MIG instances, or with no names of all GPUs.

    What NVML has said of them is forgotten, so the next launch asks anew. Returns the UUIDs that were in
    quarantine."""
    quarantine = Quarantine(state_dir)
    faults = quarantine.faults()
    uuids = set() if names else set(faults)
    for name in names:
        named = {uuid for uuid in faults if uuid.lower() == name.lower()}
        named |= {gpu.uuid for gpu in gpus if gpu.is_called(name)}
        if not named:
            raise Invalid(f"this host has no GPU {name}", "`gpuexec gpus` lists them.", EXIT_USAGE)
        uuids |= named | {gpu.uuid for gpu in gpus if gpu.board_uuid in named}
    cleared = sorted(uuids & set(faults))
    with step("clear the quarantine"):
        NvmlCache(state_dir).forget(uuids)
        for uuid in cleared:
            quarantine.clear(uuid)
    return cleared
