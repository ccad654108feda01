"""Runs one task in the foreground, and passes this process's signals on to it."""

import os
import signal
from collections.abc import Callable

from executor.backends.launched import Launched
from executor.config import Config
from executor.job import templates
from executor.job.model import Job
from executor.job.owner import Owner, labels_to_keep
from executor.job.request import Outcome, TaskRequest
from executor.supervisor.streams import Streams
from executor.supervisor.task import Task
from isolators.base import log, storage
from isolators.base.caller import caller
from isolators.base.loop import Loop
from isolators.errors import Cause
from isolators.filesystem import SANDBOX_PATH

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)


def local_request(job: Job, holder: str, state_dir: str) -> TaskRequest:
    """Makes the request for a task of the caller's own, which is trusted and logs to the state folder."""
    task_id, ports = storage.random_name(), templates.free_ports(job.ports)
    checkpoint = None
    if job.resume:
        from executor.job.resuming import Checkpoints

        checkpoint = Checkpoints(job, task_id).of(job.instance)
    sandbox = SANDBOX_PATH if job.image or job.files or job.code or job.processes else None
    # With no image, a command should mean what it means in the caller's shell.
    given = {"MESOS_SANDBOX": sandbox, "PATH": None if job.image else os.environ.get("PATH")}
    return TaskRequest(
        id=task_id,
        job=templates.for_task(job, ports, task_id),
        holder=holder,
        state_dir=state_dir,
        owner=Owner(user=caller(), framework="gpuexec run", labels=labels_to_keep(job.labels, job.secrets)),
        labels=job.labels,
        ports=ports,
        sandbox_path=sandbox,
        has_output=True,
        checkpoint=checkpoint,
        starts_in_sandbox=bool(job.processes),
        base_env={name: value for name, value in given.items() if value},
        checks_command=not job.processes,
        takes_input=False,
    )


class LocalRun:
    """The front end of `gpuexec run` and `doctor`."""

    def __init__(
        self, request: TaskRequest, config: Config, detach: Callable[[str], None] | None = None
    ) -> None:
        """`detach` is for a task that nobody will watch. It is called with the id once the task runs."""
        self._loop, self._request, self._detach = Loop(), request, detach
        self._streams = Streams(self._loop, is_detached=request.is_detached)
        self._task = Task(self._loop, request, config, self._streams, self)
        self._interrupts, self._was_signalled = 0, False
        self._outcome: Outcome | None = None

    def task_running(self, container: Launched) -> None:
        log.info("the task is running")
        if self._detach:
            self._detach(self._request.id)

    def task_health(self, healthy: bool) -> None:
        """Does nothing, because the task's health is in the log already."""

    def task_checked(self, value: int | None) -> None:
        """Does nothing, because only a task from Mesos has a reported check."""

    def task_stopping(self, verdict: Outcome) -> None:
        """Does nothing, because `ps` shows the stop already."""

    def waits_for_unkillable(self, problem: str) -> bool:
        return False

    def task_released(self) -> None:
        """Does nothing, because the tasks that wait watch the leases."""

    def task_ended(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._loop.stop()

    def _on_signal(self, number: int) -> None:
        stopped = Outcome(
            Cause.KILLED, 128 + number, f"the task was stopped by {signal.Signals(number).name}"
        )
        self._interrupts += number == signal.SIGINT
        self._was_signalled |= number in ENDING_SIGNALS
        if number in ENDING_SIGNALS:
            self._task.note_own_signal(number)
        may_restart = self._request.job.processes or self._request.job.restart != "no"
        if self._interrupts >= 3:
            self._task.stop(0, stopped, within=0)
        elif number == signal.SIGWINCH and self._request.tty:
            self._streams.resize_terminal()
        # Passed on to several processes, a signal would only get them restarted.
        elif number == signal.SIGTERM or (number in ENDING_SIGNALS and may_restart):
            self._task.stop(self._request.kill_grace, stopped)
        elif not self._task.send_signal(number) and number in ENDING_SIGNALS:
            self._task.stop(0, stopped)

    def run(self) -> Outcome:
        signals = *ENDING_SIGNALS, *OTHER_SIGNALS
        with self._loop.handling_signals(signals, self._on_signal), log.shown_by(self._streams.show):
            try:
                self._task.start()
                self._loop.run()
            except Exception as error:
                self._task.abort(error)
                if self._outcome is None:
                    self._loop.run()
            finally:
                self._task.discard()
        self._streams.drain()
        assert self._outcome
        # Whoever stops a task wants an end, even if the reader of its output has stalled.
        self._streams.close(is_patient=self._outcome.cause is not Cause.KILLED and not self._was_signalled)
        return self._outcome
