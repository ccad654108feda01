"""Judges what is seen of a task's GPUs, and sums up their use. No I/O."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from isolators.base.child import Message
from isolators.gpu.model import Gpu
from isolators.gpu.settings import HealthSettings

_MAX_NOTES = 10
_XIDS = {
    13: "a graphics engine exception",
    31: "a memory page fault",
    43: "the GPU stopped processing",
    48: "a double-bit ECC error",
    64: "a row remapping failure",
    74: "an NVLink error",
    79: "the GPU fell off the bus",
    94: "a contained memory error",
    95: "an uncontained memory error",
    119: "a GSP timeout",
}


class Sample(Message):
    uuid: str
    utilization: int | None
    memory_used: int | None


class Incident(Message):
    board_uuid: str
    kind: Literal["xid", "double_bit_ecc", "lost"]
    xid: int = 0
    gpu_instance: int | None = None
    """Set where the incident concerns one MIG instance."""

    def __str__(self) -> str:
        if self.kind == "xid":
            return f"XID {self.xid}" + (f" ({_XIDS[self.xid]})" if self.xid in _XIDS else "")
        return "a double-bit ECC error" if self.kind == "double_bit_ecc" else "NVML says that the GPU is lost"


class Fault(NamedTuple):
    gpu: Gpu
    quarantined_uuid: str
    description: str


class Usage(Struct):
    uuid: str
    samples: int = 0
    mean_utilization: float | None = None
    peak_memory: int | None = None


class Health:
    def __init__(self, settings: HealthSettings, gpus: Sequence[Gpu]) -> None:
        self._settings = settings
        self._gpus = gpus
        self.usage = {gpu.uuid: Usage(gpu.uuid) for gpu in gpus}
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
        return incident.kind == "lost" or self._settings.double_bit_ecc == "fail"

    def judge(self, incident: Incident) -> Fault | None:
        for gpu in self._gpus:
            only_instance = gpu.mig is not None and incident.gpu_instance is not None
            if gpu.board_uuid != incident.board_uuid:
                continue
            if gpu.mig and only_instance and gpu.mig.gpu_instance != incident.gpu_instance:
                continue
            if self._is_fatal(incident):
                return Fault(gpu, gpu.uuid if only_instance else gpu.board_uuid, str(incident))
            note = f"{incident} on {gpu}"
            if note not in self.notes and len(self.notes) < _MAX_NOTES:
                self.notes.append(note)
        return None
