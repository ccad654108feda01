"""What a task has used. It is in the task's summary once that has ended, and in its line of the ledger."""

from msgspec import Struct


class GpuUse(Struct):
    """A task's use of one GPU. A figure is None if the GPU was never sampled, or does not report it."""

    uuid: str
    busy_seconds: float | None = None
    """The GPU's utilisation, summed over the time for which the task held it."""
    peak_memory: int | None = None
    part: float = 1.0
    """How much of the GPU the task has held. It is under 1 for a share."""
    unmeasured_seconds: float = 0.0
    """The time for which nothing sampled the GPU, and which `busy_seconds` therefore leaves out."""


class Use(Struct):
    """A task's totals, from the moment that its container was up."""

    seconds: float = 0.0
    cpu_seconds: float | None = None
    peak_memory: int | None = None
    gpus: list[GpuUse] = []
    estimated: bool = False
    """Whether nobody saw the task end, so that `seconds` is a best guess."""
