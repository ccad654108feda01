"""One task as its framework sees it: the core's events become status updates."""

import fcntl
import os
import signal
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from executor.backends.launched import Launched
from executor.job.request import Outcome
from executor.mesos import statuses, wire
from executor.mesos.task_info import ParsedTask
from executor.state import records
from executor.supervisor.streams import Streams
from executor.supervisor.task import Task
from isolators.base.loop import Loop
from isolators.errors import Cause


class MesosTask:
    """Listens to one Task, and reports what happens to it as status updates.

    `unenforced` says which of the host's rules the executor cannot see."""

    def __init__(
        self,
        loop: Loop,
        streams: Streams,
        info: wire.TaskInfo,
        parsed: ParsedTask,
        unenforced: Mapping[str, str],
        send: Callable[[wire.TaskStatus], None],
        on_end: Callable[[], None],
        *,
        says_killing: bool,
    ) -> None:
        """`says_killing` is whether the framework knows TASK_KILLING."""
        self._says_killing = says_killing
        self.info, self._parsed, self._unenforced = info, parsed, unenforced
        self._send, self._on_end = send, on_end
        self.task = Task(loop, parsed.request, parsed.config, streams, self)
        self.outcome: Outcome | None = None
        self._container: Launched | None = None
        self._healthy: bool | None = None
        self._check_value: int | None = None
        self._is_running = self._is_killing = self._has_said_killing = self._has_reported_end = False

    def _report(self, status: wire.TaskStatus) -> None:
        healthy = self._healthy if status.state == "TASK_RUNNING" else status.healthy
        self._send(statuses.with_check(replace(status, healthy=healthy), self.info, self._check_value))

    def _report_running(self, reason: str | None = None) -> None:
        if self._container and not self._is_killing:
            self._is_running = True
            self._report(
                replace(statuses.running(self.info.task_id, self._container, self._unenforced), reason=reason)
            )

    def task_running(self, container: Launched) -> None:
        self._container = container
        if not (self._parsed.running_means_healthy and self._parsed.request.job.health_check):
            self._report_running()

    def task_health(self, healthy: bool) -> None:
        if not self._parsed.running_means_healthy:
            self._healthy = healthy
            self._report_running("REASON_TASK_HEALTH_CHECK_STATUS_UPDATED")
        elif healthy and not self._is_running:
            self._report_running()

    def task_checked(self, value: int | None) -> None:
        self._check_value = value
        self._report_running("REASON_TASK_CHECK_STATUS_UPDATED")

    def task_stopping(self, verdict: Outcome) -> None:
        """Reports nothing, because TASK_KILLING is only for a stop that the framework or the agent asks
        for."""

    def _say_killing(self) -> None:
        was_killing, self._is_killing = self._is_killing, True
        if self._says_killing and not was_killing and self._container:
            self._has_said_killing = True
            self._report(statuses.status(self.info.task_id, "TASK_KILLING"))

    def stop(
        self, why: str, grace: float | None = None, within: float | None = None, *, by_shutdown: bool = False
    ) -> None:
        if self.outcome:
            return
        self._say_killing()
        self.task.stop(
            self._parsed.request.kill_grace if grace is None else grace,
            Outcome(Cause.KILLED, 128 + signal.SIGTERM, why, by_shutdown=by_shutdown),
            within,
        )

    def waits_for_unkillable(self, problem: str) -> bool:
        """Returns whether to go on waiting for a process that has outlasted SIGKILL, and if so reports it.

        A task with GPUs waits, because after a terminal update Mesos would give those GPUs to another
        task."""
        if has_gpus := bool(self._container and self._container.gpus):
            state = "TASK_KILLING" if self._has_said_killing else "TASK_RUNNING"
            self._report(statuses.status(self.info.task_id, state, problem, labels={"unkillable": "true"}))
        return has_gpus

    def task_released(self) -> None:
        """Reports nothing, because Mesos takes a task's resources back only with its last update."""

    def task_ended(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._on_end()

    @property
    def succeeded(self) -> bool:
        """Whether the command itself exited with a code that counts as success.

        A deadline or a failed check gives an exit code too, but that is not the command's own."""
        end = self.outcome
        is_own = end and end.cause is Cause.TASK and not end.remedy
        return bool(end and is_own and end.exit_code in self._parsed.successful_codes)

    def _last_update(self, outcome: Outcome) -> wire.TaskStatus:
        had_started = self._container is not None
        return statuses.terminal(
            self.info.task_id, outcome, had_started=had_started, succeeded=self.succeeded
        )

    def discard(self, before_exit: ExitStack) -> None:
        """Removes the task's files. If the executor's exit would kill the publisher of the task's image, this
        adds a wait for that publisher to `before_exit`. A publisher ends once its work stands still."""
        request = self._parsed.request
        if self._parsed.config.images.shared_store:
            with suppress(OSError):
                if record := records.read(request.state_dir, request.id):
                    lock = os.open(f"{record.scratch}/{records.PUBLISHER_LOCK}", os.O_RDONLY)
                    before_exit.callback(fcntl.flock, lock, fcntl.LOCK_EX)
        self.task.discard()

    def report_end(self) -> None:
        if self.outcome and not self._has_reported_end:
            self._has_reported_end = True
            self._report(self._last_update(self.outcome))
