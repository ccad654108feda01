"""The supervisor's side of GPU health: hears the monitor, quarantines, and fails the task."""

import signal
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from executor.backends.launched import Launched
from executor.config import Config
from executor.job.request import Outcome
from executor.supervisor.monitor import Monitor
from isolators.base import log
from isolators.base.cgroups import is_forbidden
from isolators.base.child import Child, Send
from isolators.base.loop import Loop
from isolators.errors import Cause, Failure
from isolators.gpu.health import Fault, Health, Incident, Sample
from isolators.gpu.monitor import watch
from isolators.gpu.quarantine import Quarantine

_LAST_LOOK = signal.SIGUSR1
_LAST_LOOK_SECONDS = 2.0


class GpuWatch(Monitor):
    """Watches a running task's GPUs, and fails the task when one of them has a fault.

    NVML can hang, so a child samples it and sends what it hears.
    """

    def __init__(
        self, loop: Loop, container: Launched, config: Config, state_dir: str, fail: Callable[[Failure], None]
    ) -> None:
        self._loop, self._container, self._cgroups, self._fail = loop, container, container.cgroups, fail
        settings = config.gpu
        self._quarantine = Quarantine(state_dir) if settings.health.quarantine else None
        self.health = Health(settings.health, container.gpus)

        def work(send: Send) -> None:
            watch(container.nvml, container.gpus, settings.health.sample_interval, _LAST_LOOK, send)

        self._monitor: Child | None = Child(
            work, "watch the GPUs", Sample | Incident, awaited_signals=[_LAST_LOOK]
        )
        loop.watch(self._monitor.fd, self._hear)

    def _hear(self) -> None:
        assert self._monitor
        try:
            reports = list(self._monitor.read())
        except (Failure, EOFError) as error:
            log.warning("the GPUs' health is no longer watched: %s", str(error) or "NVML crashed")
            self.close()
            return
        for failure in filter(None, [*map(self._judge, reports), self._lost_access()]):
            self._fail(failure)

    def _judge(self, report: Sample | Incident) -> Failure | None:
        if isinstance(report, Sample):
            self.health.record(report)
        elif fault := self.health.judge(report):
            return self._hardware_failure(fault)
        return None

    def _hardware_failure(self, fault: Fault) -> Failure:
        remedy = "Run the task again on another GPU."
        if self._quarantine:
            try:
                self._quarantine.add(fault.quarantined_uuid, fault.description)
                remedy += " This one is quarantined until `gpuexec gpus clear` or a reboot."
            except OSError as error:
                log.warning("cannot quarantine %s: %s", fault.gpu, error)
        problem = f"the hardware was at fault, not the task: {fault.description} on {fault.gpu}"
        return Failure(problem, remedy, Cause.GPU_FAULT)

    def _lost_access(self) -> Failure | None:
        denied = self._cgroups.denied(self._container.devices)
        denied += [device for device in self._container.devices if is_forbidden(device.path)]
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

    def last_look(self) -> Failure | None:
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
        if self._monitor:
            self._loop.unwatch(self._monitor.fd)
            self._monitor.signal(signal.SIGKILL)

    def close(self) -> None:
        if monitor := self._monitor:
            self._monitor = None
            self._loop.unwatch(monitor.fd)
            monitor.close()
