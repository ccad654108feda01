"""Lists the GPUs without waiting for NVML, which takes seconds to open each GPU.

NVML is asked only about a board that is not in the cache. Whether a board is still there is read from the
kernel each time. What can change unseen is left to the monitor, which looks at a task's own GPUs as soon as
the task has started.
"""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from isolators.base.cgroups.host_cgroups import can_open, is_forbidden
from isolators.gpu import xids
from isolators.gpu.inventory import kernel, numbering
from isolators.gpu.inventory.nvml_cache import CachedBoard, NvmlCache, stamp_of
from isolators.gpu.inventory.occupancy import Notes
from isolators.gpu.model import Gpu, Inventory
from isolators.gpu.settings import GpuSettings
from isolators.leasing.leases import Leases
from isolators.leasing.quarantine import Drains, Quarantine

_GONE = "it has fallen off the PCI bus"


def _is_gone(board: Gpu) -> bool:
    return kernel.has_left_bus(board.pci) or (board.pci not in kernel.gpu_addresses() and kernel.lists_gpus())


def _is_ours(board: Gpu) -> bool:
    """Says whether to list a board: not if it is closed to this process, or handed to a virtual machine."""
    if board.minor is None:
        return True
    if board.pci in kernel.gpu_addresses() or not kernel.lists_gpus():
        return can_open(kernel.gpu_node(board.minor))
    return not is_forbidden(kernel.gpu_node(board.minor)) and not kernel.is_on_bus(board.pci)


def _was_unusable(gpus: list[Gpu]) -> bool:
    board, *instances = gpus
    return bool(board.fault or not board.fabric_ready or (board.mig_enabled and not instances))


class _Reading:
    """One pass over the host's GPUs."""

    def __init__(self, settings: GpuSettings, state_dir: str, library: str) -> None:
        self._settings, self._state_dir, self._library = settings, state_dir, library
        self._cache, self._quarantine = NvmlCache(state_dir), Quarantine(state_dir)
        self._faults = self._quarantine.faults()
        self._boards: dict[int, list[Gpu]] = {}
        self._found = Inventory("")

    def _take(self, cached: CachedBoard) -> None:
        gpus, follows = cached.gpus, self._settings.health.recovery_action == "follow"
        if follows and xids.bars_new_work(cached.recovery_action):
            gpus = [replace(gpu, fault=xids.describe_action(cached.recovery_action)) for gpu in gpus]
        self._boards[gpus[0].index] = gpus
        self._found.cuda_version = cached.cuda_version or self._found.cuda_version

    def _condemn(self, board: Gpu, fault: str) -> None:
        self._boards[board.index] = [replace(gpu, fault=fault) for gpu in self._boards[board.index]]

    def _note_hang(self, board: Gpu) -> None:
        self._condemn(board, fault := xids.describe_hang(self._settings.nvml_timeout))
        # Otherwise every later launch would wait for this GPU again.
        if board.uuid and self._settings.health.quarantine:
            self._quarantine.add(board.uuid, fault)
        else:
            self._cache.save(CachedBoard(self._found.stamps[board.pci], "", self._boards[board.index]))

    def _is_settled(self, board: Gpu, afresh: Callable[[Gpu], bool]) -> bool:
        """Records what is known of a board without NVML. Returns False if NVML must still be asked."""
        self._found.stamps[board.pci] = stamp = stamp_of(board)
        self._boards[board.index] = [board]
        if cached := self._cache.load(board, stamp):
            self._take(cached)
        gpus = self._boards[board.index]
        # Nothing here touches a quarantined GPU, so that it can be reset.
        if fault := self._faults.get(gpus[0].uuid) or self._faults.get(f"PCI-{board.pci}"):
            self._condemn(board, fault)
        elif board.pci and _is_gone(board):
            self._condemn(board, _GONE)
        elif board.minor is None:
            self._note_hang(board)
        elif not cached or afresh(board):
            return False
        elif _was_unusable(gpus):
            self._found.in_doubt.add(board.index)
        return True

    def _ask(self, boards: list[Gpu]) -> None:
        from isolators.gpu.inventory import survey

        patience = self._settings.nvml_timeout
        for board, answer in zip(boards, survey.ask(self._library, boards, patience), strict=True):
            if answer is None:
                self._note_hang(self._boards[board.index][0])
                continue
            cached = CachedBoard(
                self._found.stamps[board.pci], answer.cuda_version, answer.gpus, answer.recovery_action
            )
            self._take(cached)
            self._cache.save(cached)
            held, occupied = Leases(self._state_dir).holders(), {each.uuid: each for each in answer.occupied}
            for uuid in {gpu.uuid for gpu in answer.gpus} - held.keys():
                Notes(self._state_dir).update(uuid, occupied.get(uuid))
        if not self._found.cuda_version:
            self._found.cuda_version = survey.ask_driver(self._library, patience).cuda_version

    def inventory(self, afresh: Callable[[Gpu], bool]) -> Inventory:
        slots = numbering.read(self._state_dir, set(self._faults), self._settings.nvml_timeout)
        boards = filter(_is_ours, (slot.as_gpu() for slot in slots))
        unknown = [board for board in boards if not self._is_settled(board, afresh)]
        if unknown or not self._found.cuda_version:
            self._ask(unknown)
        gpus = [gpu for board in self._boards.values() for gpu in board if not kernel.is_closed_instance(gpu)]
        self._found.gpus = _as_listed(gpus, self._state_dir)
        return self._found


def read(settings: GpuSettings, state_dir: str, library: str, afresh: Callable[[Gpu], bool]) -> Inventory:
    """Lists the GPUs. NVML is asked about the boards that are not cached, and those that `afresh` picks."""
    return _Reading(settings, state_dir, library).inventory(afresh)


def _as_listed(gpus: list[Gpu], state_dir: str) -> list[Gpu]:
    """Marks the GPUs that are in quarantine or drained. What holds for a board holds for its instances."""
    faults, drains = Quarantine(state_dir).faults(), Drains(state_dir).reasons()
    return [
        replace(
            gpu,
            fault=faults.get(gpu.uuid) or faults.get(gpu.board_uuid) or gpu.fault,
            drained=drains.get(gpu.uuid) or drains.get(gpu.board_uuid),
        )
        for gpu in gpus
    ]


def with_new_faults(gpus: list[Gpu], state_dir: str) -> list[Gpu]:
    """Returns GPUs that were listed a while ago, and marks each that is now quarantined, drained or gone."""
    gpus = _as_listed(gpus, state_dir)
    return [replace(gpu, fault=_GONE) if not gpu.fault and gpu.pci and _is_gone(gpu) else gpu for gpu in gpus]


def has_changed(found: Inventory, gpus: Iterable[Gpu]) -> bool:
    """Says whether the module was reloaded, or MIG changed on any of these GPUs, since `found` was read."""
    return any(found.stamps[gpu.pci] != stamp_of(gpu) for gpu in gpus if found.stamps.get(gpu.pci))
