"""Gives each GPU its number: its place in the kernel's PCI order, which it keeps until the next boot.

NVML's own indices count only the GPUs that a process has managed to open, so they shift when one fails.
"""

from contextlib import suppress

from msgspec import Struct, field
from msgspec.structs import replace

from isolators.base import linux, storage
from isolators.gpu.inventory import kernel
from isolators.gpu.model import Gpu


class Slot(Struct, frozen=True):
    """A GPU as the kernel has it, with the number that it was given."""

    number: int | None
    """None for a GPU that the module was told to exclude, which nvidia-smi does not count either."""
    binding: int | None
    kernel_gpu: kernel.KernelGpu = field(name="facts")

    def as_gpu(self) -> Gpu:
        """Returns the GPU. Before its first use the kernel may know no UUID; then its address stands in."""
        assert self.number is not None
        known = self.kernel_gpu
        uuid = known.uuid or (known.pci and f"PCI-{known.pci}")
        return Gpu(index=self.number, uuid=uuid, minor=known.minor, model=known.model, pci=known.pci)


class _Numbering(storage.Record):
    boot_id: str
    slots: list[Slot]


class _Addresses(storage.Record):
    """The PCI address that NVML has given for each minor, where the kernel lists no GPUs."""

    boot_id: str
    by_minor: dict[int, str]


def _from_nodes(stored: list[Slot]) -> list[Slot]:
    """Lists the GPUs where the kernel does not. `settle` later numbers the slots that have no address."""
    minors = sorted(kernel.node_minors())
    if set(minors) <= {slot.kernel_gpu.minor for slot in stored}:
        return [replace(slot, binding=None) for slot in stored]
    return [Slot(number, None, kernel.KernelGpu("", minor=minor)) for number, minor in enumerate(minors)]


def _brought_up_to_date(stored: list[Slot], left_alone: set[str], patience: float) -> list[Slot]:
    slots = {slot.kernel_gpu.pci: slot for slot in stored}
    bindings = {pci: kernel.binding(pci) for pci in kernel.gpu_addresses()}

    def is_current(slot: Slot | None) -> bool:
        if slot is None or slot.binding != bindings[slot.kernel_gpu.pci]:
            return False
        if slot.kernel_gpu.minor is None:
            return f"PCI-{slot.kernel_gpu.pci}" in left_alone
        return slot.binding is not None

    for kernel_gpu in kernel.gpus([pci for pci in bindings if not is_current(slots.get(pci))], patience):
        number = slots[kernel_gpu.pci].number if kernel_gpu.pci in slots else None
        if number is None and not kernel_gpu.excluded:
            number = sum(slot.number is not None for slot in slots.values())
        slots[kernel_gpu.pci] = Slot(number, bindings[kernel_gpu.pci], kernel_gpu)
    return list(slots.values())


def read(state_dir: str, left_alone: set[str], patience: float) -> list[Slot]:
    """Returns the numbered GPUs, including those that have vanished since the boot.

    The kernel is asked only about a GPU that a module has taken anew, or that did not answer last time. A
    silent GPU is not asked again if it is in `left_alone`, the UUIDs of the quarantined GPUs."""
    folder, boot_id = f"{state_dir}/gpus", linux.boot_id()
    record = None
    with suppress(PermissionError):
        record = storage.read_record(f"{folder}/roster.json", _Numbering)
    stored = record.slots if record and record.boot_id == boot_id else []
    if not kernel.lists_gpus():
        slots = _from_nodes(stored)
    elif (slots := _brought_up_to_date(stored, left_alone, patience)) != stored:
        with suppress(OSError):
            storage.write_record(f"{storage.make_folder(folder)}/roster.json", _Numbering(boot_id, slots))
    numbered = [slot for slot in slots if slot.number is not None and not slot.kernel_gpu.excluded]
    return sorted(numbered, key=lambda slot: slot.number or 0)


def _addresses(state_dir: str, gpus: list[Gpu]) -> dict[int, str]:
    """Returns every address that NVML has given since the boot, so that a GPU that fails keeps its place."""
    folder, boot_id, record = f"{state_dir}/gpus", linux.boot_id(), None
    with suppress(PermissionError):
        record = storage.read_record(f"{folder}/addresses.json", _Addresses)
    stored = record.by_minor if record and record.boot_id == boot_id else {}
    known = stored | {gpu.minor: gpu.pci for gpu in gpus if gpu.minor is not None and gpu.pci}
    if known != stored:
        with suppress(OSError):
            storage.write_record(f"{storage.make_folder(folder)}/addresses.json", _Addresses(boot_id, known))
    return known


def settle(state_dir: str, slots: list[Slot], gpus: list[Gpu]) -> list[Gpu]:
    """Returns the GPUs with their final numbers, once NVML has described the `slots`.

    Where the kernel lists no GPUs, only NVML knows their PCI order, which is not that of their minors. A GPU
    that NVML has never opened comes last, as nvidia-smi does not count it."""
    if all(slot.kernel_gpu.pci for slot in slots):
        return gpus
    known = _addresses(state_dir, gpus)

    def place(minor: int | None) -> tuple[bool, int, str]:
        pci = "" if minor is None else known.get(minor, "")
        return not pci, len(pci), pci

    minors = sorted((slot.kernel_gpu.minor for slot in slots), key=place)
    return sorted((replace(gpu, index=minors.index(gpu.minor)) for gpu in gpus), key=lambda gpu: gpu.index)
