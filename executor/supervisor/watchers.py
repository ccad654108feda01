"""Everything that can end a running task from outside its plan: checks, limits and the announcer."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Protocol

from executor.config import Config
from executor.job.keys.supervision import HealthCheck
from executor.job.request import Outcome, TaskRequest
from executor.job.templates import port_number
from executor.supervisor.disk_watch import DiskWatch
from executor.supervisor.health import Judge, ThermosJudge, Verdict
from executor.supervisor.logs import SNOOZE_FILE
from executor.supervisor.probes import Answer, Checker, check_port
from executor.supervisor.running import RunningTask
from isolators.base import log
from isolators.base.loop import Loop
from isolators.errors import Cause, Failure

if TYPE_CHECKING:
    from executor.supervisor.announcer import Announcer

_KILLED = 137
# Mesos has no reason code for an end by a failed health check. This code at least names the check.
_UNHEALTHY = "REASON_TASK_HEALTH_CHECK_STATUS_UPDATED"


class HealthListener(Protocol):
    """Whoever is to be told the results of a task's checks."""

    def task_health(self, healthy: bool) -> None: ...

    def task_checked(self, value: int | None) -> None:
        """Called when the result of the TaskInfo's `check` changes."""


MakeAnnouncer = Callable[[Loop, Callable[[Failure], None]], "Announcer"]
"""Starts announcing a task. The second argument is called if the announcing fails."""


def prepare(request: TaskRequest, config: Config) -> MakeAnnouncer | None:
    """Refuses a job that could not be watched, and imports what its watchers will need.

    Call this before the task starts. Returns what makes the announcer, if the task is to be announced."""
    job = request.job
    job.warning()
    for port in (job.health_check and job.health_check.port, *(call.port for call in job.lifecycle)):
        if port:
            port_number(port, request.ports)
    if (announce := job.announce) is None:
        return None
    if not config.announcer.ensemble:
        level = log.WARNING if request.rules.expects_announcer else log.INFO
        log.at(level, "the task is not announced: no announcer.ensemble is set")
        return None
    from executor.supervisor.announcer import Announcer, serverset_path

    serverset_path(announce, config.announcer)
    return lambda loop, fail: Announcer(loop, config.announcer, announce, request.ports, job.instance, fail)


def _warn(number: signal.Signals, send_signal: Callable[[int], object]) -> None:
    log.info("the deadline is near: sending %s", number.name)
    send_signal(number)


class Watchers:
    """The checks and timers of one task, from its first process's start until it begins to stop. Only
    the deadline still holds after that."""

    def __init__(
        self,
        loop: Loop,
        task: RunningTask,
        request: TaskRequest,
        config: Config,
        listener: HealthListener,
        stop: Callable[[float, Outcome], None],
        make_announcer: MakeAnnouncer | None,
        note_health: Callable[[str], None],
    ) -> None:
        self._loop, self._container, self._request, self._sandbox_fd = (
            loop,
            task.container,
            request,
            task.sandbox_fd,
        )
        self._listener, self._stop, self._note_health = listener, stop, note_health
        self._closers: list[Callable[[], None]] = []
        self._last_value: int | None = None
        job = request.job
        if job.health_check:
            self._watch_health(job.health_check, Cause.TASK)
        elif (images := task.container.launched.docker_check) and (check := images.as_ours()):
            self._show_health(check)
        if request.killing_check:
            self._watch_health(request.killing_check, Cause.KILLED)
        if request.reported_check:
            self._repeat(request.reported_check, lambda: False, self._on_check)
        if job.deadline:
            late = Outcome(
                Cause.TASK,
                _KILLED,
                f"the task reached its deadline of {job.deadline}",
                "Give it longer.",
                "REASON_MAX_COMPLETION_TIME_REACHED",
            )
            deadline = loop.after(job.deadline, partial(stop, 0, late))
            if request.rules.stop_cancels_deadline:
                self._closers.append(deadline.cancel)
        if warning := job.warning():
            number, seconds = warning
            self._closers.append(
                loop.after(seconds, partial(_warn, number, task.execution.send_signal)).cancel
            )
        if limit := job.resources(config.resources).disk:
            self._closers.append(
                DiskWatch(loop, task.disk_use, limit, config.resources.disk_interval, self._out_of_disk).close
            )
        self.announcer = None
        if make_announcer:
            self.announcer = make_announcer(
                loop, lambda failure: stop(request.kill_grace, Outcome.of(failure))
            )
            self._closers.append(self.announcer.close)

    def _repeat(
        self, check: HealthCheck, is_snoozed: Callable[[], bool], on_answer: Callable[[Answer], None]
    ) -> None:
        port = port_number(check.port, self._request.inner_ports) if check.port else None
        ask = partial(check_port, check, port, self._request.masked) if port else None
        checker = Checker(
            self._loop, self._container, check, ask, self._request.masked, is_snoozed, on_answer
        )
        self._closers.append(checker.close)

    def _is_snoozed(self) -> bool:
        with suppress(OSError):
            return bool(os.stat(SNOOZE_FILE, dir_fd=self._sandbox_fd, follow_symlinks=False))
        return False

    def _show_health(self, check: HealthCheck) -> None:
        """Runs an image's HEALTHCHECK. As in Docker, the result is only shown, and it turns unhealthy only
        after the check's number of failures."""
        judge = Judge(check, time.monotonic())

        def on_answer(answer: Answer) -> None:
            if (verdict := judge.judge(answer.ok, time.monotonic())) in (Verdict.HEALTHY, Verdict.FATAL):
                self._note_health("healthy" if verdict is Verdict.HEALTHY else "unhealthy")

        self._note_health("starting")
        self._repeat(check, self._is_snoozed, on_answer)

    def _watch_health(self, check: HealthCheck, cause: Cause) -> None:
        judge = (ThermosJudge if self._request.rules.health_grace_in_attempts else Judge)(
            check, time.monotonic()
        )

        def on_answer(answer: Answer) -> None:
            if (verdict := judge.judge(answer.ok, time.monotonic())) is None:
                return
            log.info("the health check says %s: %s", verdict.name.lower(), answer.text)
            self._note_health("healthy" if verdict is Verdict.HEALTHY else "unhealthy")
            self._listener.task_health(verdict is Verdict.HEALTHY)
            if verdict is Verdict.FATAL:
                summary = f"the task failed its health check: {answer.text}"
                self._stop(
                    self._request.kill_grace,
                    Outcome(cause, 1, summary, "Mend the task, or the check.", _UNHEALTHY, healthy=False),
                )

        self._repeat(check, self._is_snoozed, on_answer)

    def _on_check(self, answer: Answer) -> None:
        if answer.value != self._last_value:
            self._last_value = answer.value
            self._listener.task_checked(answer.value)

    def _out_of_disk(self, problem: str) -> None:
        self._stop(
            0,
            Outcome(
                Cause.TASK,
                _KILLED,
                problem,
                "Write less, or raise `disk`.",
                "REASON_CONTAINER_LIMITATION_DISK",
            ),
        )

    def close(self) -> None:
        while self._closers:
            self._closers.pop()()
