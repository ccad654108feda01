"""Everything that can end a running task from outside its plan: checks, limits and the announcer."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

from executor.backends.container import Container
from executor.config import Config
from executor.job.parts import HealthCheck
from executor.job.request import Outcome, TaskRequest
from executor.job.templates import port_number
from executor.state.records import TaskRecord
from executor.supervisor.announcer import Announcer, serverset_path
from executor.supervisor.disk_watch import DiskWatch
from executor.supervisor.health import Judge, ThermosJudge, Verdict
from executor.supervisor.logs import SNOOZE_FILE
from executor.supervisor.probes import Answer, Checker
from isolators.base import log
from isolators.base.loop import Loop
from isolators.errors import Cause

_KILLED = 137
# Mesos has no reason for the end itself, and this one names the check.
_UNHEALTHY = "REASON_TASK_HEALTH_CHECK_STATUS_UPDATED"


class HealthListener(Protocol):
    def task_health(self, healthy: bool) -> None: ...

    def task_checked(self, value: int | None) -> None:
        """Called when the result of the TaskInfo's `check` changes."""


def check_before_launch(request: TaskRequest, config: Config) -> None:
    job = request.job
    job.warning()
    for port in (job.health_check and job.health_check.port, *(call.port for call in job.lifecycle)):
        if port:
            port_number(port, request.ports)
    if job.announce and config.announcer.ensemble:
        serverset_path(job.announce, config.announcer)
    elif job.announce:
        log.at(
            log.INFO if request.thermos else log.WARNING,
            "the task is not announced: no announcer.ensemble is set",
        )


def _warn(number: signal.Signals, send_signal: Callable[[int], object]) -> None:
    log.info("the deadline is near: sending %s", number.name)
    send_signal(number)


class Watchers:
    """The checks and timers of one task, from its first process's start until it begins to stop."""

    def __init__(
        self,
        loop: Loop,
        container: Container,
        request: TaskRequest,
        config: Config,
        record: TaskRecord,
        sandbox_fd: int,
        listener: HealthListener,
        stop: Callable[[float, Outcome], None],
        send_signal: Callable[[int], object],
    ) -> None:
        self._loop, self._container, self._request, self._sandbox_fd = loop, container, request, sandbox_fd
        self._listener, self._stop = listener, stop
        self._closers: list[Callable[[], None]] = []
        self._last_value: int | None = None
        job, agent = request.job, request.agent
        if job.health_check:
            self._watch_health(job.health_check, Cause.TASK)
        if agent and agent.health_check:
            self._watch_health(agent.health_check, Cause.KILLED)
        if agent and agent.check:
            self._repeat(agent.check, lambda: False, self._on_check)
        if job.deadline:
            late = Outcome(
                Cause.TASK,
                _KILLED,
                f"the task reached its deadline of {job.deadline}",
                "Give it longer.",
                "REASON_MAX_COMPLETION_TIME_REACHED",
            )
            self._closers.append(loop.after(job.deadline, partial(stop, 0, late)).cancel)
        if warning := job.warning():
            number, seconds = warning
            self._closers.append(loop.after(seconds, partial(_warn, number, send_signal)).cancel)
        if limit := job.resources(config.resources).disk:
            folders = *container.launched.written, record.sandbox
            self._closers.append(
                DiskWatch(loop, folders, limit, config.resources.disk_interval, self._out_of_disk).close
            )
        if job.announce and config.announcer.ensemble:
            announcer = Announcer(
                loop,
                config.announcer,
                job.announce,
                request.ports,
                request.job.instance,
                lambda failure: stop(request.kill_grace, Outcome.of(failure)),
            )
            self._closers.append(announcer.close)

    def _repeat(
        self, check: HealthCheck, is_snoozed: Callable[[], bool], on_answer: Callable[[Answer], None]
    ) -> None:
        port = port_number(check.port, self._request.ports) if check.port else None
        self._closers.append(Checker(self._loop, self._container, check, port, is_snoozed, on_answer).close)

    def _is_snoozed(self) -> bool:
        with suppress(OSError):
            return bool(os.stat(SNOOZE_FILE, dir_fd=self._sandbox_fd, follow_symlinks=False))
        return False

    def _watch_health(self, check: HealthCheck, cause: Cause) -> None:
        judge = (ThermosJudge if self._request.thermos else Judge)(check, time.monotonic())

        def on_answer(answer: Answer) -> None:
            if (verdict := judge.judge(answer.ok, time.monotonic())) is None:
                return
            log.info("the health check says %s: %s", verdict.name.lower(), answer.text)
            self._listener.task_health(verdict is Verdict.HEALTHY)
            if verdict is Verdict.FATAL:
                summary = f"the task failed its health check: {answer.text}"
                self._stop(
                    self._request.kill_grace,
                    Outcome(cause, 1, summary, "Look in its logs.", _UNHEALTHY, healthy=False),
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
