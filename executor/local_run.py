"""Runs one task in the foreground, and passes this process's signals on to it."""

import logging
import signal

from executor.config import Config
from executor.launch_messages import Created
from executor.loop import Loop
from executor.request import Outcome, TaskRequest
from executor.task import Task
from isolators.errors import Cause

log = logging.getLogger("gpuexec")

_DEFAULT_GRACE = 10.0
_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)


class LocalRun:
    def __init__(self, request: TaskRequest, config: Config) -> None:
        self._loop = Loop()
        self._task = Task(self._loop, request, config, self)
        self._grace = _DEFAULT_GRACE if request.job.kill_grace is None else request.job.kill_grace
        self._interrupts = 0
        self._outcome: Outcome | None = None

    def task_running(self, container: Created) -> None:
        log.info("the task is running")

    def task_ended(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._loop.stop()

    def _on_signal(self, number: int) -> None:
        stopped = Outcome(
            Cause.KILLED, 128 + number, f"the task was stopped by {signal.Signals(number).name}"
        )
        self._interrupts += number == signal.SIGINT
        if number == signal.SIGTERM:
            self._task.stop(self._grace, stopped)
        elif self._interrupts >= 3 or (not self._task.send_signal(number) and number in _ENDING):
            self._task.stop(0, stopped)

    def run(self) -> Outcome:
        self._loop.on_signals((*_ENDING, *_PASSED_ON), self._on_signal)
        try:
            self._task.start()
            self._loop.run()
        except Exception as error:
            self._task.abort(error)
        self._task.discard()
        assert self._outcome
        return self._outcome
