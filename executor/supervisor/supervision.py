"""A task from its container's start to the verdict on it. This is imported while the launcher works."""

import os
import signal
from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol

from msgspec.structs import replace

from executor.backends.container import Container
from executor.backends.launched import Launched
from executor.config import Config
from executor.job.request import Outcome, TaskRequest
from executor.state import records
from executor.state.history import History
from executor.supervisor import control
from executor.supervisor.execution import Execution
from executor.supervisor.gpu_watch import GpuWatch
from executor.supervisor.preload import preload
from executor.supervisor.processes import Wiring
from executor.supervisor.stages import Stage
from executor.supervisor.streams import Streams
from executor.supervisor.watchers import HealthListener, Watchers, check_before_launch
from isolators.base.loop import Loop
from isolators.base.units import Size
from isolators.errors import (
    ASK_DOCTOR,
    EXIT_LAUNCH_FAILED,
    EXITS_OF_A_BAD_COMMAND,
    LOOK_IN_DMESG,
    Cause,
    Failure,
)

_GRACE_AFTER_FAULT = 3.0


class Listener(HealthListener, Protocol):
    def task_running(self, container: Launched) -> None: ...

    def task_ended(self, outcome: Outcome) -> None:
        """Called once, when every process of the task is gone and its GPUs are free."""


class Supervision:
    def __init__(
        self,
        loop: Loop,
        request: TaskRequest,
        config: Config,
        record: records.TaskRecord,
        listener: Listener,
        note: Callable[..., None],
        finish: Callable[[Outcome], None],
    ) -> None:
        """`note` updates the task's summary, and `finish` takes the verdict."""
        check_before_launch(request, config)
        preload(request.job, config, record)
        self._loop, self._request, self._config, self._record = loop, request, config, record
        self._listener, self._note, self._finish = listener, note, finish
        self._held = ExitStack()
        self._container: Container | None = None
        self._execution: Execution | None = None
        self._watchers: Watchers | None = None
        self._gpu_watch: GpuWatch | None = None
        self._sandbox_fd = -1
        folder = records.folder_of(request.state_dir, record.id)
        server = control.ControlServer(
            loop, folder, self._usage, self._stop_on_request, self.send_signal, self._open_container
        )
        self._held.callback(server.close)

    def _open_folder(self, path: str) -> int:
        self._held.callback(os.close, fd := os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
        return fd

    def run(self, launched: Launched, launcher_pid: int, streams: Streams) -> None:
        record, request, job = self._record, self._request, self._request.job
        self._container = container = Container(self._loop, launched, launcher_pid, record)
        container.when_ended(self._container_ended)
        # Opened before any of the task's code runs, which could put a link in its place.
        self._sandbox_fd = self._open_folder(record.sandbox)
        logs = job.logs or self._config.logs
        wiring = Wiring(
            streams,
            self._sandbox_fd,
            replace(logs, destination=logs.destination or ("file" if request.agent else "both")),
            None
            if request.agent or logs.destination in ("console", "none")
            else self._open_folder(History(request.state_dir).folder_of(record.id)),
            is_single_command=not job.processes,
            tty=request.tty,
        )
        self._execution = Execution(
            self._loop,
            container,
            request,
            wiring,
            container.oom_kills,
            self._on_process_started,
            self._on_stopping,
        )
        self._execution.main.advance()
        record.cgroups.expect_moves(launcher_pid)
        if launched.gpus:
            self._gpu_watch = GpuWatch(
                self._loop, launched, container.cgroups, self._config.gpu, request.state_dir, self._fail
            )

    def _on_process_started(self) -> None:
        assert self._execution and self._container
        if self._watchers is None and self._execution.stage is Stage.ACTIVE:
            self._note(state="running", gpus=[gpu.uuid for gpu in self._container.launched.gpus])
            self._listener.task_running(self._container.launched)
            self._watchers = Watchers(
                self._loop,
                self._container,
                self._request,
                self._config,
                self._record,
                self._sandbox_fd,
                self._listener,
                self.stop,
                self.send_signal,
            )

    def _on_stopping(self) -> None:
        if self._watchers:
            self._watchers.close()
        if self._execution and (self._execution.stopped_by or self._request.job.processes):
            self._note(state="stopping")

    def _open_container(self) -> Container | None:
        return self._container if self._execution and self._execution.stage is not Stage.ENDING else None

    def _usage(self) -> control.Usage:
        samples = list(self._gpu_watch.health.latest.values()) if self._gpu_watch else []
        processes = self._container.processes if self._container else self._record.cgroups
        return control.Usage(processes.cpu_seconds(), processes.memory_used(), samples)

    def send_signal(self, number: int) -> bool:
        """Returns False if there is no task to receive it yet."""
        if self._execution:
            self._execution.send_signal(number)
        return self._execution is not None

    def stop(self, grace: float, verdict: Outcome, within: float | None = None) -> None:
        if self._execution is None:
            self._finish(verdict)
        else:
            thermos = self._request.thermos
            self._execution.stop(
                grace, verdict, thermos.stop_timeout if thermos and within is None else within
            )

    def _stop_on_request(self, grace: float | None) -> None:
        verdict = Outcome(Cause.KILLED, 128 + signal.SIGTERM, "the task was stopped by `gpuexec kill`")
        self.stop(self._request.kill_grace if grace is None else grace, verdict)

    def _fail(self, failure: Failure) -> None:
        self.stop(_GRACE_AFTER_FAULT, Outcome.of(failure))

    def _container_ended(self) -> None:
        assert self._execution
        self._finish(self._outcome(self._execution))

    def _outcome(self, execution: Execution) -> Outcome:
        assert self._container
        ending = execution.deciding_ending()
        if stopped := execution.stopped_by:
            keeps_code = stopped.cause is Cause.KILLED and stopped.healthy is None
            # A command that the stop caught while it was starting has no code of its own.
            code = ending.exit_code if keeps_code and ending and not ending.error else stopped.exit_code
            return replace(stopped, exit_code=code)
        outcome = execution.own_outcome()
        if outcome and not outcome.exit_code:
            return outcome
        if self._gpu_watch and (fault := self._gpu_watch.last_look()):
            return Outcome.of(fault)
        if ending.out_of_memory if outcome and ending else self._container.oom_kills():
            limit, peak = self._request.job.memory, self._container.peak_memory
            facts = f"its limit is {limit}" if limit else "it has no limit of its own"
            facts += f", and its peak was {Size(peak)}" if peak else ""
            return Outcome(
                Cause.OOM,
                128 + signal.SIGKILL,
                f"the task ran out of memory and was killed: {facts}",
                "Give it more memory.",
            )
        if self._container.was_ended_by_docker:
            return Outcome(
                Cause.HOST,
                128 + signal.SIGKILL,
                "Docker ended the task's container",
                "Someone stopped it, or restarted a daemon that has no live-restore.",
            )
        if outcome and ending and ending.error:
            if ending.code in EXITS_OF_A_BAD_COMMAND:
                return replace(outcome, remedy="Check the command.")
            remedy = LOOK_IN_DMESG if ending.code < 0 else ASK_DOCTOR
            return Outcome(Cause.HOST, EXIT_LAUNCH_FAILED, outcome.summary, remedy)
        return outcome or Outcome(Cause.HOST, EXIT_LAUNCH_FAILED, "the container's init died", LOOK_IN_DMESG)

    def with_gpu_report(self, outcome: Outcome) -> Outcome:
        if (watch := self._gpu_watch) is None:
            return outcome
        return replace(outcome, gpu_usage=list(watch.health.usage.values()), notes=watch.health.notes)

    def halt(self) -> None:
        """Ends every process. Each step runs, last to first, whatever becomes of the others."""
        with ExitStack() as steps:
            if self._gpu_watch:
                steps.callback(self._gpu_watch.stop)
            for closer in (self._container, self._watchers):
                if closer:
                    steps.callback(closer.close)
            if self._execution:
                steps.callback(self._execution.halt)

    def drain_output(self) -> None:
        if self._execution:
            self._execution.drain_output()

    def reap(self) -> None:
        if self._gpu_watch:
            self._gpu_watch.close()

    def close(self) -> None:
        """Comes last, because whoever asked for the stop waits for the control socket to close."""
        self._held.close()
