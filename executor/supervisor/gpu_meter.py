"""Stores each round of a task's GPU samples, and applies the idle policy to them."""

import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from executor.job.request import Outcome, TaskRequest
from executor.state import traces
from executor.state.history import History
from executor.state.usage import GpuUse
from executor.supervisor.meter import Meter
from isolators.base import log
from isolators.errors import Cause, Failure
from isolators.gpu.health.activity import Activity
from isolators.gpu.health.judgement import Health, Sample
from isolators.gpu.settings import GpuSettings


class WatchedTask(NamedTuple):
    """What the watchers of a task's GPUs know of that task, and what they may do to it."""

    request: TaskRequest
    meter: Meter
    fail: Callable[[Failure], None]
    stop: Callable[[float, Outcome], None]
    flag_idle: Callable[[float | None], None]
    """Takes the time since which the GPUs have been idle, or None once they are busy again."""


class GpuMeter:
    """Measures a task's use of its GPUs. It acts only when a sample arrives, so it adds no wake-up."""

    def __init__(self, health: Health, settings: GpuSettings, task: WatchedTask) -> None:
        self._health, self._settings, self._task = health, settings, task
        self._activity = Activity(settings.idle.below)
        folder = History(task.request.state_dir).folder_of(task.request.id)
        self._trace = traces.TraceFile(f"{folder}/{traces.SAMPLES}", traces.spread)
        self._round: dict[str, Sample] = {}
        self._is_flagged = False

    def note(self, sample: Sample) -> None:
        self._round[sample.uuid] = sample
        if len(self._round) == len(self._health.usage):
            samples, self._round = [self._round[uuid] for uuid in self._health.usage], {}
            self._activity.record(seconds := self._task.meter.seconds, samples)
            self._store(seconds, samples)
            self._apply_idle_policy()

    def pause(self) -> None:
        self._round = {}
        self._activity.pause()

    def use(self, seconds: float) -> list[GpuUse]:
        unmeasured = self._activity.unmeasured_seconds(seconds)
        return [
            GpuUse(
                uuid, self._activity.busy_seconds(uuid, seconds), usage.peak_memory, usage.part, unmeasured
            )
            for uuid, usage in self._health.usage.items()
        ]

    def _store(self, seconds: float, samples: list[Sample]) -> None:
        meter = self._task.meter
        memory = meter.sample()
        point = traces.Point(
            seconds=seconds,
            at=round(time.time(), 3),
            interval=float(self._settings.health.sample_interval),
            cpu_seconds=meter.cpu_seconds,
            memory=memory,
            peak_memory=meter.peak_memory,
            quiet_seconds=round(self._activity.quiet_seconds, 3),
            gpus=[
                traces.GpuPoint(
                    sample.utilization,
                    sample.memory_used,
                    use.busy_seconds,
                    use.peak_memory,
                    use.part,
                    use.unmeasured_seconds,
                )
                for sample, use in zip(samples, self.use(seconds), strict=True)
            ],
        )
        self._trace.add(point)

    def _apply_idle_policy(self) -> None:
        policy, quiet = self._settings.idle, self._activity.quiet_seconds
        if (is_idle := 0 < policy.after <= quiet) == self._is_flagged:
            return
        self._is_flagged = is_idle
        self._task.flag_idle(time.time() - quiet if is_idle else None)
        why = f"its GPUs have stayed under {policy.below:g}% utilisation for {policy.after}"
        if not is_idle:
            log.info("the task is no longer idle")
        elif policy.action == "flag":
            log.warning("the task is flagged as idle: %s", why)
        else:
            # The cause is not KILLED, which a scheduler would take for a reason to run the task again.
            verdict = Outcome(
                Cause.TASK,
                128 + signal.SIGTERM,
                f"this host's idle policy stopped the task: {why}",
                "Ask for GPUs only for the work that uses them, or ask the operator to change gpu.idle.",
                "REASON_CONTAINER_LIMITATION",
            )
            self._task.stop(self._task.request.kill_grace, verdict)
