"""Returns quarantined and drained GPUs to use."""

from collections.abc import Sequence

from isolators.errors import EXIT_USAGE, Failure, Invalid, step
from isolators.gpu.inventory.nvml_cache import NvmlCache
from isolators.gpu.model import Gpu
from isolators.leasing.quarantine import Drains, Quarantine


def named(name: str, gpus: Sequence[Gpu]) -> Gpu:
    if (gpu := next((gpu for gpu in gpus if gpu.uuid and gpu.is_called(name)), None)) is None:
        raise Invalid(f"this host has no GPU {name}", "`gpuexec gpus` lists them.", EXIT_USAGE)
    return gpu


def _listed(state_dir: str) -> set[str]:
    return {*Quarantine(state_dir).faults(), *Drains(state_dir).reasons()}


def needs_gpu_list(names: Sequence[str], state_dir: str) -> bool:
    """Says whether `clear` needs the host's GPUs to understand these names.

    A quarantined GPU's UUID is understood without them, so it can be cleared while the driver is broken."""
    return not _listed(state_dir).issuperset(names)


def clear(names: Sequence[str], state_dir: str, gpus: Sequence[Gpu]) -> list[str]:
    """Lifts the quarantine and the drain of the named GPUs and their MIG instances, or with no names of all
    GPUs.

    What NVML has said of them is forgotten, so the next launch asks anew. Returns the UUIDs that were out
    of use."""
    faults = _listed(state_dir)
    uuids = set() if names else set(faults)
    for name in names:
        called = {uuid for uuid in faults if uuid.lower() == name.lower()} or {named(name, gpus).uuid}
        uuids |= called | {gpu.uuid for gpu in gpus if gpu.board_uuid in called}
    cleared = sorted(uuids & set(faults))
    with step("clear the quarantine"):
        NvmlCache(state_dir).forget(uuids)
        for uuid in cleared:
            Quarantine(state_dir).clear(uuid)
            Drains(state_dir).clear(uuid)
    if left := _listed(state_dir).intersection(cleared):
        raise Failure(f"root has taken {min(left)} out of use", "Only root can clear it.")
    return cleared
