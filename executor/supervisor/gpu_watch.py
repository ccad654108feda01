"""The supervisor's side of GPU health: hears the monitor, quarantines, and fails the task."""

import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from executor.backends.launched import Launched
from executor.config import Config
from executor.job.request import Outcome
from executor.state.usage import GpuUse
from executor.supervisor.gpu_meter import GpuMeter, WatchedTask
from isolators.base import log
from isolators.base.child import Child, Send
from isolators.base.loop import Loop, Timer
from isolators.base.read_ahead import read_ahead
from isolators.errors import Cause, Failure
from isolators.gpu.health.judgement import Fault, Health, Incident, Sample
from isolators.gpu.inventory.kernel import is_closed
from isolators.gpu.inventory.nvml_cache import NvmlCache
from isolators.gpu.model import Gpu
from isolators.leasing.quarantine import Quarantine

_LAST_LOOK = signal.SIGUSR1
_LAST_LOOK_SECONDS = 2.0
# Loading NVML costs as much as starting the command, so that goes first. CUDA takes longer to start.
_HEAD_START_SECONDS = 0.05

# Only the monitor runs these, and by then gpuexec may be in the middle of an upgrade.
read_ahead(
    "pynvml",
    "isolators.base.userns",
    "isolators.gpu.health.monitor",
    *(f"isolators.gpu.inventory.{name}" for name in ("confinement", "nvml", "survey")),
)


def _watch(library: str, gpus: Sequence[Gpu], interval: float, is_new: bool, send: Send) -> None:
    from isolators.gpu.health.monitor import watch

    watch(library, gpus, interval, _LAST_LOOK, is_new, send)


def _find_hung(library: str, gpus: Sequence[Gpu], patience: float, send: Send) -> None:
    from isolators.gpu.health.monitor import find_hung

    find_hung(library, gpus, patience, send)


class GpuWatch:
    """Watches a running task's GPUs, and fails the task when one of them has a fault.

    NVML can hang, so a child samples it. If that falls silent, another finds out whether a GPU is to blame.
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
        self.health = Health(settings.health, container.gpus)
        self._meter = GpuMeter(self.health, settings, task)
        self._quarantined: set[str] = set()
        self._monitor: Child | None = None
        self._timer: Timer = loop.after(_HEAD_START_SECONDS, self._begin)
        self._has_begun = False
        self._patience = float(settings.nvml_timeout)
        self._is_seeking_hang = False

    def _begin(self) -> None:
        self._has_begun = True
        self._watch(is_new=True)

    def _start(self, work: Callable[[Send], None]) -> None:
        self.close()
        self._monitor = Child(work, "watch the GPUs", Sample | Incident, awaited_signals=[_LAST_LOOK])
        self._loop.watch(self._monitor.fd, self._hear)

    def _watch(self, is_new: bool) -> None:
        container, interval = self._container, self._settings.health.sample_interval
        self._start(partial(_watch, container.nvml, container.gpus, interval, is_new))
        self._is_seeking_hang = False
        self._expect_word(self._patience)

    def _expect_word(self, seconds: float) -> None:
        self._timer.cancel()
        self._timer = self._loop.after(seconds, self._seek_hang)

    def _seek_hang(self) -> None:
        self._start(
            partial(_find_hung, self._container.nvml, self._container.gpus, self._settings.nvml_timeout)
        )
        self._is_seeking_hang = True
        # If none hangs, opening them all may just take that long.
        self._patience *= 2

    def _hear(self) -> None:
        assert self._monitor
        try:
            reports = list(self._monitor.read())
        except (Failure, EOFError) as error:
            if self._is_seeking_hang and isinstance(error, EOFError):
                self._watch(is_new=False)
            else:
                log.warning("the GPUs' health is no longer watched: %s", str(error) or "NVML crashed")
                self.close()
            return
        if not self._is_seeking_hang:
            self._expect_word(self._settings.health.sample_interval + self._patience)
        # To NVML, a GPU that it may no longer open looks lost.
        lost_access = self._lost_access()
        for failure in [lost_access] if lost_access else list(filter(None, map(self._judge, reports))):
            self._fail(failure)

    def _judge(self, report: Sample | Incident) -> Failure | None:
        if isinstance(report, Sample):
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

    def _hardware_failure(self, fault: Fault) -> Failure:
        remedy = "Run the task again on another GPU."
        if self._settings.health.quarantine:
            try:
                # The first word of a fault says most.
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

    def last_look(self) -> Failure | None:
        """Looks once more for a fault when the task has failed. A fault often crashes the task before the
        monitor's report of it arrives."""
        if not self._has_begun:
            self._begin()
        if self._monitor is None:
            return None
        self._monitor.signal(_LAST_LOOK)
        with suppress(Failure, TimeoutError):
            for report in self._monitor.messages(_LAST_LOOK_SECONDS):
                if failure := self._judge(report):
                    return failure
        return None

    def stop(self) -> None:
        """Letting go of the driver takes the monitor a while, which the task's report need not wait for."""
        self._timer.cancel()
        if self._monitor:
            self._loop.unwatch(self._monitor.fd)
            self._monitor.signal(signal.SIGKILL)

    def close(self) -> None:
        self.stop()
        if monitor := self._monitor:
            self._monitor = None
            monitor.close()
