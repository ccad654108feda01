"""The parts of a task that exist once its container is up, and the verdict when the task has ended."""

import os
import signal
import stat
from collections.abc import Callable, Generator
from contextlib import ExitStack
from typing import TYPE_CHECKING

from msgspec.structs import replace

from executor.backends.container import Container
from executor.config import Config
from executor.job.request import Outcome, TaskRequest
from executor.state.history import History
from executor.state.records import TaskRecord
from executor.state.traces import RUNS, TraceFile, newest
from executor.state.usage import Use
from executor.supervisor import disk_use
from executor.supervisor.execution import Execution
from executor.supervisor.first_streams import FirstStreams
from executor.supervisor.meter import Meter
from executor.supervisor.processes import ProcessEnding, Wiring
from executor.supervisor.stages import Stage
from executor.supervisor.streams import Streams
from isolators.base import log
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

if TYPE_CHECKING:
    from executor.supervisor.gpu_watch import GpuWatch

_GRACE_AFTER_FAULT = 3.0


class RunningTask:
    """A task whose container is up: its processes, and all that watches them.

    The constructor starts the job's first processes, and the watch on its GPUs.
    """

    def __init__(
        self,
        loop: Loop,
        request: TaskRequest,
        config: Config,
        record: TaskRecord,
        container: Container,
        streams: Streams,
        first_streams: FirstStreams,
        *,
        on_started: Callable[[], None],
        on_stopping: Callable[[], None],
        on_idle: Callable[[float | None], None],
        stop: Callable[[float, Outcome], None],
    ) -> None:
        self._request, self.record, self.container, self._folders = request, record, container, ExitStack()
        # The sandbox is opened before any of the task's code runs, which could put a link in its place.
        self.sandbox_fd = self._open_folder(record.sandbox)
        logs = request.job.logs or config.logs
        keeps_copy = request.workspace is None and logs.destination not in ("console", "none")
        history = History(request.state_dir).folder_of(record.id)
        has_runs = request.job.processes or request.job.restart != "no"
        wiring = Wiring(
            streams,
            self.sandbox_fd,
            replace(logs, destination=logs.destination or request.log_destination),
            self._open_folder(history) if keeps_copy else None,
            is_single_command=not request.job.processes,
            tty=request.tty,
            runs=TraceFile(f"{history}/{RUNS}", newest) if has_runs else None,
            masked=request.masked,
            takes_input=request.takes_input,
            first_streams=first_streams,
        )
        self.meter = Meter(container)

        def stopping() -> None:
            self.meter.read_totals()
            on_stopping()

        self.execution = Execution(
            loop, container, request, wiring, container.oom_kills, on_started, stopping
        )
        self.execution.main.advance()

        def fail(failure: Failure) -> None:
            stop(_GRACE_AFTER_FAULT, Outcome.of(failure))

        self.gpu_watch: GpuWatch | None = None
        if request.job.gpus:
            # The supervisor has imported these while the launcher worked.
            from executor.supervisor import gpu_meter, gpu_watch

            task = gpu_meter.WatchedTask(request, self.meter, fail, stop, on_idle)
            self.gpu_watch = gpu_watch.GpuWatch(loop, container.launched, config, task)

    def _open_folder(self, path: str) -> int:
        self._folders.callback(os.close, fd := os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
        return fd

    @property
    def is_active(self) -> bool:
        return self.execution.stage is Stage.ACTIVE

    @property
    def takes_processes(self) -> bool:
        return self.execution.stage is not Stage.ENDING

    def disk_use(self) -> int:
        """Returns the bytes that the host stores for the task's root, sandbox and output. This is slow."""
        request, launched = self._request, self.container.launched
        # Without a workspace, one folder holds both the sandbox and the copy of the output.
        own = self.record.sandbox if request.workspace else os.path.dirname(self.record.sandbox)
        is_console_kept = request.workspace and stat.S_ISREG(os.fstat(1).st_mode)
        counted = ["/"] if request.has_image else []
        if request.sandbox_path:
            counted.append(request.sandbox_path)
        return (
            disk_use.in_folders((*launched.written.values(), own))
            + disk_use.unlinked(
                self.container.processes.members(), [f"/proc/{launched.pid}/root{path}" for path in counted]
            )
            + (self.execution.main.shown if is_console_kept else 0)
        )

    def use(self) -> Use:
        use = self.meter.use()
        return replace(use, gpus=self.gpu_watch.use(use.seconds)) if self.gpu_watch else use

    def wait_status(self) -> int | None:
        if ending := self.execution.deciding_ending():
            return None if ending.error else ending.code
        # A command that outlasts its grace goes with the container.
        return -signal.SIGKILL if self.execution.stopped_by else None

    def verdict(self, wake: Callable[[], None]) -> Generator[None, object, Outcome]:
        """Says why the task ended. A stop's reason comes first, then a GPU's fault, then memory, and then the
        task's own exit. It yields while the GPUs are looked at, and calls `wake` to be resumed."""
        execution = self.execution
        ending = execution.deciding_ending()
        if stopped := execution.stopped_by:
            keeps_code = stopped.cause is Cause.KILLED and stopped.healthy is None
            # A command that the stop caught while it was starting has no code of its own.
            code = ending.exit_code if keeps_code and ending and not ending.error else stopped.exit_code
            return replace(stopped, exit_code=code)
        outcome = execution.own_outcome()
        if outcome and not outcome.exit_code:
            if not self.container.oom_kills():
                return outcome
            if self._request.rules.fails_at_any_oom:
                return self._why_it_failed(None, None)
            log.warning("the task has exited 0, but one of its processes ran out of memory and was killed")
            return outcome
        failed = self._why_it_failed(outcome, ending)
        if self.gpu_watch:
            # The loop runs during the last look, and must start no process in the ended container.
            execution.halt()
            if fault := (yield from self.gpu_watch.last_look(wake)):
                return Outcome.of(fault)
        return failed

    def _why_it_failed(self, outcome: Outcome | None, ending: ProcessEnding | None) -> Outcome:
        if ending.out_of_memory if outcome and ending else self.container.oom_kills():
            limit, peak = self._request.job.memory, self.container.peak_memory
            facts = f"its limit is {limit}" if limit else "it has no limit of its own"
            facts += f", and its peak was {Size(peak)}" if peak else ""
            return Outcome(
                Cause.OOM,
                128 + signal.SIGKILL,
                f"the task ran out of memory and was killed: {facts}",
                "Give it more memory.",
                signal=signal.SIGKILL.name,
                process=outcome.process if outcome else None,
            )
        if failure := self.container.ended_by_another():
            return Outcome.of(failure)
        if outcome and ending and ending.error:
            if ending.code in EXITS_OF_A_BAD_COMMAND:
                return replace(outcome, remedy="Check the command.")
            remedy = LOOK_IN_DMESG if ending.code < 0 else ASK_DOCTOR
            return Outcome(Cause.HOST, EXIT_LAUNCH_FAILED, outcome.summary, remedy)
        return outcome or Outcome(Cause.HOST, EXIT_LAUNCH_FAILED, "the container's init died", LOOK_IN_DMESG)

    def halt(self) -> None:
        try:
            self.execution.halt()
        finally:
            if self.gpu_watch:
                self.gpu_watch.stop()

    def close_folders(self) -> None:
        self._folders.close()
