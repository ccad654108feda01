"""Judges what is seen of a task's GPUs, and sums up their use. No I/O."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from isolators.base.cgroups.task_cgroups import TaskCgroups
from isolators.base.child import Message
from isolators.gpu import xids
from isolators.gpu.model import Gpu
from isolators.gpu.settings import HealthSettings

_MAX_NOTES = 10
_WORDS = {"double_bit_ecc": "a double-bit ECC error", "lost": "NVML says that the GPU is lost"}


class Sample(Message):
    """A GPU's use at one moment. A figure that the GPU does not report is None."""

    uuid: str
    utilization: int | None
    memory_used: int | None


class Share(NamedTuple):
    """A task's part of its one GPU."""

    memory: int
    cgroups: TaskCgroups


class ProcessUse(Message):
    """What each process uses of a shared GPU, by pid. A figure that the driver does not give is None."""

    memory: dict[int, int] | None
    utilization: dict[int, int] | None


class Incident(Message):
    """Trouble with a board. The kind `changed` means that the board is no longer as the inventory had it."""

    board_uuid: str
    kind: Literal["xid", "double_bit_ecc", "lost", "hung", "recovery", "changed"]
    xid: int = 0
    gpu_instance: int | None = None
    """Set where the incident concerns one MIG instance."""
    action: int = 0
    """The recovery action that the driver asks for."""
    is_older: bool = False
    """Whether the trouble was already there when the task started."""
    detail: str = ""

    def __str__(self) -> str:
        if self.kind == "xid":
            return f"XID {self.xid}" + (f" ({xids.MEANINGS[self.xid]})" if self.xid in xids.MEANINGS else "")
        if self.kind == "recovery":
            return xids.describe_action(self.action)
        return self.detail or _WORDS[self.kind]


class Fault(NamedTuple):
    """A verdict that takes a GPU out of use."""

    gpu: Gpu
    quarantined_uuid: str
    description: str
    ends_task: bool = True


class Usage(Struct):
    """How much a task has used one GPU."""

    uuid: str
    samples: int = 0
    mean_utilization: float | None = None
    peak_memory: int | None = None
    part: float = 1.0
    """How much of the GPU the task has had, by its memory."""


class Health:
    """The operator's policy, applied to one task's GPUs."""

    def __init__(self, settings: HealthSettings, gpus: Sequence[Gpu], share: int | None = None) -> None:
        self._settings = settings
        self._gpus = gpus
        self.usage = {gpu.uuid: Usage(gpu.uuid, part=share / gpu.memory if share else 1.0) for gpu in gpus}
        self.latest: dict[str, Sample] = {}
        self.notes: list[str] = []

    def record(self, sample: Sample) -> None:
        usage = self.usage[sample.uuid]
        self.latest[sample.uuid] = sample
        if sample.utilization is not None:
            usage.samples += 1
            mean = usage.mean_utilization or 0.0
            usage.mean_utilization = mean + (sample.utilization - mean) / usage.samples
        if sample.memory_used is not None:
            usage.peak_memory = max(usage.peak_memory or 0, sample.memory_used)

    def _is_fatal(self, incident: Incident) -> bool:
        if incident.kind == "xid":
            return incident.xid in self._settings.fatal_xids
        if incident.kind == "recovery":
            return self._settings.recovery_action == "follow" and xids.bars_new_work(incident.action)
        return incident.kind != "double_bit_ecc" or self._settings.double_bit_ecc == "fail"

    def judge(self, incident: Incident) -> Fault | None:
        """Returns the fault if an incident takes a task's GPU out of use. Lesser trouble goes in `notes`."""
        for gpu in self._gpus:
            only_instance = gpu.mig is not None and incident.gpu_instance is not None
            if gpu.board_uuid != incident.board_uuid:
                continue
            if gpu.mig and only_instance and gpu.mig.gpu_instance != incident.gpu_instance:
                continue
            is_fatal = self._is_fatal(incident)
            ends_task = incident.kind != "recovery" or incident.is_older or xids.stops_work(incident.action)
            note = f"{incident} on {gpu}"
            if not (is_fatal and ends_task) and note not in self.notes and len(self.notes) < _MAX_NOTES:
                self.notes.append(note)
            if is_fatal:
                return Fault(gpu, gpu.uuid if only_instance else gpu.board_uuid, str(incident), ends_task)
        return None
