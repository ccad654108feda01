"""The supervisor's side of GPU health: hears the monitor, quarantines, and fails the task."""

import math
import signal
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from executor.backends.launched import Launched
from executor.config import Config
from executor.job.request import Outcome
from executor.state.usage import GpuUse
from executor.supervisor.gpu_meter import GpuMeter, WatchedTask
from isolators.base import log
from isolators.base.child import Send, TimeIsUp, WatchedChild
from isolators.base.loop import Loop
from isolators.base.read_ahead import read_ahead
from isolators.errors import ASK_DOCTOR, Cause, Failure
from isolators.gpu.health.judgement import Fault, Health, Incident, ProcessUse, Sample, Share
from isolators.gpu.inventory.kernel import is_closed
from isolators.gpu.inventory.nvml_cache import NvmlCache
from isolators.gpu.inventory.occupancy import Notes, Occupancy, is_more_than_idle
from isolators.gpu.model import Gpu
from isolators.leasing.quarantine import Quarantine

_LAST_LOOK = signal.SIGUSR1
_LAST_LOOK_SECONDS = 2.0
# Loading NVML costs as much as starting the command, so the command goes first. The command needs longer than
# this head start to begin using CUDA.
_HEAD_START_SECONDS = 0.05
_FIRST_PAUSE, _LONGEST_PAUSE, _SETTLED_SECONDS = 0.1, 60.0, 1.0
_MOST_DEATHS_OF_A_SHARES = 5

_Report = Sample | Incident | ProcessUse

# Only the monitor imports these modules, and by then gpuexec may be in the middle of an upgrade.
read_ahead(
    "pynvml",
    "isolators.base.userns",
    "isolators.gpu.health.monitor",
    *(f"isolators.gpu.inventory.{name}" for name in ("confinement", "nvml", "processes", "survey")),
)


def _watch(container: Launched, share: Share | None, interval: float, is_new: bool, send: Send) -> None:
    from isolators.gpu.health.monitor import watch

    watch(container.nvml, container.gpus, share, interval, _LAST_LOOK, is_new, send)


def _find_hung(library: str, gpus: Sequence[Gpu], patience: float, send: Send) -> None:
    from isolators.gpu.health.monitor import find_hung

    find_hung(library, gpus, patience, send)


class GpuWatch:
    """Watches a running task's GPUs, and fails the task when one of them has a fault.

    NVML can hang, so a child, the monitor, samples it. If the monitor falls silent, a second child finds out
    whether a GPU is to blame.
    """

    def __init__(self, loop: Loop, container: Launched, config: Config, task: WatchedTask) -> None:
        self._loop, self._container, self._cgroups, self._fail = (
            loop,
            container,
            task.meter.cgroups,
            task.fail,
        )
        settings = config.gpu
        self._settings, self._state_dir = settings, task.request.state_dir
        self._can_quarantine = task.request.has_lasting_state
        self.health = Health(settings.health, container.gpus, memory := task.request.job.gpu_memory)
        self._share = self._share_watch = None
        if memory:
            # The supervisor has imported this while the launcher worked.
            from executor.supervisor.gpu_share import ShareWatch

            self._share, self._share_watch = Share(int(memory), container.cgroups), ShareWatch(task, memory)
        self._meter = GpuMeter(self.health, settings, task)
        self._quarantined: set[str] = set()
        self._monitor: WatchedChild | None = None
        self._next_start = loop.after(_HEAD_START_SECONDS, self._begin)
        self._restarts, self._deaths_in_a_row = 0, 0
        self._patience = float(settings.nvml_timeout)

    def _begin(self) -> None:
        self._next_start.cancel()
        self._sample(is_new=not self._restarts)

    def _restart(self, result: object) -> None:
        """Starts the monitor again after it has died, and the later the more often it has done so at once."""
        reason = result.problem if isinstance(result, Failure) else "it crashed or was killed"
        self._meter.pause()
        self._monitor, self._restarts = None, self._restarts + 1
        self._deaths_in_a_row += 1
        if self._share and self._deaths_in_a_row >= _MOST_DEATHS_OF_A_SHARES:
            self._fail(Failure(f"the task's share cannot be enforced: {reason}", ASK_DOCTOR))
        elif self._restarts == 1:
            log.warning("the GPUs' monitor is started again, because it has ended: %s", reason)
        pause = min(_FIRST_PAUSE * 2 ** min(self._deaths_in_a_row - 1, 10), _LONGEST_PAUSE)
        self._next_start = self._loop.after(pause, self._begin)

    def _start(
        self,
        work: Callable[[Send], None],
        on_messages: Callable[[list[_Report]], None],
        on_end: Callable[[object], None],
        limit: float,
    ) -> WatchedChild:
        self._monitor = WatchedChild(
            self._loop,
            work,
            "watch the GPUs",
            _Report,
            on_messages=on_messages,
            on_end=on_end,
            limit=limit,
            awaited_signals=[_LAST_LOOK],
        )
        return self._monitor

    def _sample(self, *, is_new: bool) -> None:
        """Starts the child that samples the GPUs. Each of its reports renews its time limit."""
        container, interval, began = self._container, self._settings.health.sample_interval, time.monotonic()

        def hear(reports: list[_Report]) -> None:
            monitor.set_limit(interval + self._patience)
            self._deaths_in_a_row *= time.monotonic() < began + _SETTLED_SECONDS
            self._hear(reports)

        def ended(result: object) -> None:
            if isinstance(result, TimeIsUp):
                self._seek_hang()
            else:
                self._restart(result)

        work = partial(_watch, container, self._share, interval, is_new)
        monitor = self._start(work, hear, ended, self._patience)

    def _seek_hang(self) -> None:
        """Starts the child that asks each GPU apart, under time limits of its own. Then sampling resumes."""

        def ended(result: object) -> None:
            if isinstance(result, Failure):
                self._restart(result)
            else:
                self._sample(is_new=False)

        self._meter.pause()
        work = partial(_find_hung, self._container.nvml, self._container.gpus, self._settings.nvml_timeout)
        self._start(work, self._hear, ended, math.inf)
        # If no GPU hangs, opening them all may just take that long.
        self._patience *= 2

    def _hear(self, reports: list[_Report]) -> None:
        # To NVML, a GPU that it may no longer open looks lost.
        lost_access = self._lost_access()
        for failure in [lost_access] if lost_access else self._failures_in(reports):
            self._fail(failure)

    def _failures_in(self, reports: list[_Report]) -> list[Failure]:
        return [failure for failure in map(self._judge, reports) if failure]

    def _judge(self, report: _Report) -> Failure | None:
        if isinstance(report, ProcessUse):
            assert self._share_watch
            self._share_watch.note(report)
            for usage in self.health.usage.values():
                usage.peak_memory = self._share_watch.peak
        elif isinstance(report, Sample):
            if not (self._share_watch or report.uuid in self.health.latest):
                self._note_if_unclean(report)
            report = self._share_watch.own_part_of(report) if self._share_watch else report
            self.health.record(report)
            self._meter.note(report)
        elif report.kind == "changed":
            with suppress(OSError):
                NvmlCache(self._state_dir).forget([report.board_uuid])
            return Failure(str(report), "Run the task again; the change is now known.")
        elif fault := self.health.judge(report):
            failure = self._hardware_failure(fault)
            return failure if fault.ends_task else None
        return None

    def _note_if_unclean(self, first: Sample) -> None:
        """Has the next launch ask about a GPU whose memory was in use when this task had only just begun."""
        for gpu in self._container.gpus:
            if gpu.uuid == first.uuid and is_more_than_idle(used := first.memory_used or 0, gpu):
                Notes(self._state_dir).update(gpu.uuid, Occupancy(uuid=gpu.uuid, leftover=used))

    def _hardware_failure(self, fault: Fault) -> Failure:
        remedy = "Run the task again on another GPU."
        if not self._can_quarantine:
            remedy += " This executor cannot quarantine this one, so tell the operator."
        elif self._settings.health.quarantine:
            try:
                # The first report of a fault says most, so a later one must not replace it.
                if fault.quarantined_uuid not in self._quarantined:
                    Quarantine(self._state_dir).add(fault.quarantined_uuid, fault.description)
                self._quarantined.add(fault.quarantined_uuid)
                remedy += " This one is quarantined until `gpuexec gpus clear` or a reboot."
            except OSError as error:
                log.warning("cannot quarantine %s: %s", fault.gpu, error)
        else:
            with suppress(OSError):
                NvmlCache(self._state_dir).forget([fault.quarantined_uuid])
        problem = f"the hardware was at fault, not the task: {fault.description} on {fault.gpu}"
        return Failure(problem, remedy, Cause.GPU_FAULT)

    def _lost_access(self) -> Failure | None:
        denied = self._cgroups.denied(self._container.devices)
        denied += [device for device in self._container.devices if is_closed(device.path)]
        if not denied:
            return None
        return Failure(
            f"the task lost its access to {denied[0].path}, because something rewrote its cgroup's rules",
            "If that was systemd, give the unit that runs gpuexec Delegate=yes.",
        )

    def samples(self) -> list[Sample]:
        return list(self.health.latest.values())

    def annotated(self, outcome: Outcome) -> Outcome:
        return replace(outcome, gpu_usage=list(self.health.usage.values()), notes=self.health.notes)

    def use(self, seconds: float) -> list[GpuUse]:
        return self._meter.use(seconds)

    def last_look(self, wake: Callable[[], None]) -> Generator[None, object, Failure | None]:
        """Looks once more for a fault when the task has failed. A fault often crashes the task before the
        monitor's report of it arrives."""
        if self._monitor is None:
            self._begin()
        assert self._monitor
        monitor, failures = self._monitor, list[Failure]()

        def hear(reports: list[_Report]) -> None:
            monitor.set_limit(_LAST_LOOK_SECONDS)
            failures.extend(self._failures_in(reports))
            if failures:
                monitor.cancel()

        monitor.mute()
        monitor.on_messages = hear
        monitor.signal(_LAST_LOOK)
        monitor.set_limit(_LAST_LOOK_SECONDS)
        yield from monitor.result(wake)
        return failures[0] if failures else None

    def stop(self) -> None:
        """Kills the monitor without waiting: it is slow to let go of the driver, and the task's report need
        not wait for that."""
        self._next_start.cancel()
        if self._monitor:
            self._monitor.cancel()

    def close(self) -> None:
        """Waits for the monitor to exit. Call this only once the loop has stopped."""
        self.stop()
        if self._monitor:
            self._monitor.close()
