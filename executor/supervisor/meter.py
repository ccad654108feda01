"""Measures a running task, for its summary and the ledger. No timer is used, so nothing wakes."""

import time

from executor.backends.container import Container, Members
from executor.state.usage import Use
from isolators.base.cgroups.held_cgroups import HeldCgroups


class Meter:
    """A task's time, CPU and memory since its container came up."""

    def __init__(self, container: Container) -> None:
        self._began = time.monotonic()
        self.cgroups = HeldCgroups.of(container.cgroups)
        self._has_cgroups = bool(self.cgroups.parents)
        self._processes: Members = self.cgroups if self._has_cgroups else container.processes
        self.cpu_seconds: float | None = None
        self.peak_memory: int | None = None

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self._began, 3)

    def members(self) -> list[int]:
        return self._processes.members()

    def _take(self, cpu_seconds: float | None, memory: int | None) -> None:
        if cpu_seconds is not None:
            self.cpu_seconds = round(max(self.cpu_seconds or 0, cpu_seconds), 3)
        self.peak_memory = max(self.peak_memory or 0, memory or 0) or None

    def sample(self) -> int:
        """Brings the totals up to date, and returns the memory that the task holds now."""
        self._take(self._processes.cpu_seconds(), memory := self._processes.memory_used())
        return memory

    def read_totals(self) -> None:
        """Reads the totals from the task's cgroups.

        Call this as soon as the task begins to stop too, since Docker's cgroups go with the container."""
        if self._has_cgroups:
            self._take(self.cgroups.cpu_seconds(), self.cgroups.peak_memory())

    def use(self) -> Use:
        self.read_totals()
        return Use(self.seconds, self.cpu_seconds, self.peak_memory)
