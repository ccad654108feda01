"""What a task has used. It is in the task's summary once that has ended, and in its line of the ledger."""

from msgspec import Struct


class GpuUse(Struct):
    """One GPU's share. A figure is None if the GPU was never sampled, or does not tell."""

    uuid: str
    busy_seconds: float | None = None
    """Its utilisation, summed over the time for which it was held."""
    peak_memory: int | None = None


class Use(Struct):
    """A task's totals, from the moment that its container was up."""

    seconds: float = 0.0
    cpu_seconds: float | None = None
    peak_memory: int | None = None
    gpus: list[GpuUse] = []
    estimated: bool = False
    """Nobody saw the task end, so `seconds` is a best guess."""
