"""What the supervisor asks of whatever watches a task's accelerators. gpu_watch.py does it for NVIDIA's."""

from collections.abc import Callable
from typing import NamedTuple

from executor.backends.launched import Launched
from executor.config import Config
from executor.job.request import Outcome, TaskRequest
from executor.state.usage import GpuUse
from executor.supervisor.meter import Meter
from isolators.base.loop import Loop
from isolators.errors import Failure
from isolators.gpu.health.judgement import Sample


class Supervision(NamedTuple):
    """What a monitor is given of its task, and may do to it."""

    request: TaskRequest
    meter: Meter
    fail: Callable[[Failure], None]
    stop: Callable[[float, Outcome], None]
    flag_idle: Callable[[float | None], None]
    """Takes the time since when, or None once it is busy again."""


class Monitor:
    """Watches a running task's accelerators.

    This base class serves a task that has none. A subclass calls `fail` when the hardware does.
    """

    def __init__(self, loop: Loop, launched: Launched, config: Config, task: Supervision) -> None:
        pass

    def samples(self) -> list[Sample]:
        """The latest of each device."""
        return []

    def last_look(self) -> Failure | None:
        """Asked when the task has failed: a fault often crashes it before the fault's report arrives."""
        return None

    def annotated(self, outcome: Outcome) -> Outcome:
        """Adds what the task has used."""
        return outcome

    def use(self, seconds: float) -> list[GpuUse]:
        """Of each device, for a task that has lasted that long."""
        return []

    def stop(self) -> None:
        """Called before the task's end is reported, so it must not wait."""

    def close(self) -> None:
        """Called after that."""
