"""The supervisor's side of GPU health: hears the monitor, quarantines, and fails the task."""

import signal
from collections.abc import Callable
from contextlib import suppress

from executor.backends.launched import Launched
from isolators.base import log
from isolators.base.cgroups import TaskCgroups, is_forbidden
from isolators.base.child import Child, Send
from isolators.base.loop import Loop
from isolators.errors import Cause, Failure
from isolators.gpu.health import Fault, Health, Incident, Sample
from isolators.gpu.quarantine import Quarantine
from isolators.gpu.settings import GpuSettings

_LAST_LOOK = signal.SIGUSR1
_LAST_LOOK_SECONDS = 2.0


class GpuWatch:
    def __init__(
        self,
        loop: Loop,
        container: Launched,
        cgroups: TaskCgroups,
        settings: GpuSettings,
        state_dir: str,
        fail: Callable[[Failure], None],
    ) -> None:
        self._loop, self._container, self._cgroups, self._fail = loop, container, cgroups, fail
        self._quarantine = Quarantine(state_dir) if settings.health.quarantine else None
        self.health = Health(settings.health, container.gpus)

        def work(send: Send) -> None:
            from isolators.gpu.monitor import watch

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

    def last_look(self) -> Failure | None:
        """A fault often crashes the task before its report arrives."""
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
