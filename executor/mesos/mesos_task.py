"""One task as its framework sees it: the core's events become status updates."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from executor.backends.launched import Launched
from executor.job.request import Outcome, TaskRequest
from executor.mesos import statuses, wire
from executor.supervisor.task import Task
from isolators.errors import EXIT_LAUNCH_FAILED, Cause

_CHECK_FIELDS = {"COMMAND": "exit_code", "HTTP": "status_code", "TCP": "succeeded"}


class MesosTask:
    def __init__(
        self, info: wire.TaskInfo, send: Callable[[wire.TaskStatus], None], on_end: Callable[[], None]
    ) -> None:
        self.info, self._send, self._on_end = info, send, on_end
        self.request: TaskRequest | None = None
        self.task: Task | None = None
        self.outcome: Outcome | None = None
        self.successful_codes: Sequence[int] = (0,)
        self.unenforced: Mapping[str, str] = {}
        self.reported = False
        self._container: Launched | None = None
        self._healthy: bool | None = None
        self._check_value: int | None = None
        self._is_running = self._is_killing = False

    def _check_status(self) -> dict[str, Any] | None:
        """Mesos wants it in every update of a task that has a check, empty until there is a result."""
        if self.info.check is None or (kind := self.info.check.type) not in _CHECK_FIELDS:
            return None
        value = bool(self._check_value) if kind == "TCP" else self._check_value
        return {"type": kind, kind.lower(): {} if self._check_value is None else {_CHECK_FIELDS[kind]: value}}

    def report(self, status: wire.TaskStatus) -> None:
        healthy = self._healthy if status.state == "TASK_RUNNING" else status.healthy
        self._send(replace(status, healthy=healthy, check_status=self._check_status()))

    def _report_running(self, reason: str | None = None) -> None:
        if self._container and not self._is_killing:
            self._is_running = True
            self.report(
                replace(statuses.running(self.info.task_id, self._container, self.unenforced), reason=reason)
            )

    def task_running(self, container: Launched) -> None:
        assert self.request
        self._container = container
        # Aurora takes RUNNING to mean healthy.
        if not (self.request.thermos and self.request.job.health_check):
            self._report_running()

    def task_health(self, healthy: bool) -> None:
        assert self.request
        if not self.request.thermos:
            self._healthy = healthy
            self._report_running("REASON_TASK_HEALTH_CHECK_STATUS_UPDATED")
        elif healthy and not self._is_running:
            self._report_running()

    def task_checked(self, value: int | None) -> None:
        self._check_value = value
        self._report_running("REASON_TASK_CHECK_STATUS_UPDATED")

    def stop(
        self, why: str, *, says_killing: bool, grace: float | None = None, within: float | None = None
    ) -> None:
        if self.outcome:
            return
        assert self.task and self.request
        was_killing, self._is_killing = self._is_killing, True
        if says_killing and not was_killing and self._container:
            self.report(statuses.status(self.info.task_id, "TASK_KILLING"))
        self.task.stop(
            self.request.kill_grace if grace is None else grace,
            Outcome(Cause.KILLED, EXIT_LAUNCH_FAILED, why),
            within,
        )

    def task_ended(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._on_end()

    @property
    def succeeded(self) -> bool:
        """A deadline or a failed check has an exit code too, but it is not the command's own."""
        end = self.outcome
        return bool(
            end and end.cause is Cause.TASK and not end.remedy and end.exit_code in self.successful_codes
        )

    def report_end(self) -> None:
        if self.outcome and not self.reported:
            self.reported = True
            self.report(
                statuses.terminal(
                    self.info.task_id,
                    self.outcome,
                    had_started=self._container is not None,
                    succeeded=self.succeeded,
                )
            )
