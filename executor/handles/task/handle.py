"""The Handle of a task of this host, whoever started it."""

import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from executor import cleanup
from executor.config import ConfigFlags
from executor.handles.contract import Command, End, FollowChoice, LogChoice, Place, Source, Status
from executor.handles.task import files, logs, status
from executor.handles.task.live import is_supervised
from executor.handles.task.status import missing_results
from executor.results import written
from executor.results.delivery import TaskOutput, become_owner_of_own_files
from executor.results.holdings import Holdings
from executor.state import records
from executor.state.history import UNKILLABLE, History, Summary
from executor.supervisor import control
from isolators.base import log, storage
from isolators.base.child import wait_readable
from isolators.errors import EXIT_USAGE, Failure, Invalid

# A supervisor closes its socket at the task's end. A killed or unreachable one is looked for this often.
_LOOK_SECONDS = 0.2
_ASK_SECONDS = 1.0
_QUIET_SECONDS = 5.0
# A supervisor does not answer while it waits for the kernel, or for Docker, to let go of the task.
_CLEAN_UP_SECONDS = 45.0


class TaskHandle:
    """Does for a task of this host what `Handle` describes."""

    def __init__(self, state_dir: str, task: Summary) -> None:
        self._state_dir, self._task, self.id = state_dir, task, task.id
        self._history, self._folder = History(state_dir), records.folder_of(state_dir, task.id)
        self._output = TaskOutput(state_dir, task.id)
        self._stopping: socket.socket | None = None
        self._asked_at = 0.0

    @property
    def has_ended(self) -> bool:
        return self._task.ended is not None

    @property
    def owes_results(self) -> bool:
        return self.has_ended and bool(self._output.delivery() and missing_results(self._state_dir, self.id))

    def status(self) -> Status:
        return status.of_one(self._state_dir, self._task)

    def execute(self, command: Command, config_flags: ConfigFlags) -> int:
        from executor.handles.task.execution import execute

        return execute(self._state_dir, self.id, command)

    def _await_supervisor(self, seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while is_supervised(self._state_dir, self.id) and time.monotonic() < deadline:
            records.supervisor_is_gone(self._state_dir, self.id, _LOOK_SECONDS)

    def wait(self) -> End:
        with suppress(Failure), control.connect(self._folder) as connection:
            wait_readable(connection.fileno(), None)
        while (latest := self._history.get(self.id)) and latest.ended is None:
            if latest.state == UNKILLABLE:
                raise cleanup.unkillable()
            records.supervisor_is_gone(self._state_dir, self.id, _LOOK_SECONDS)
            cleanup.recover(self._state_dir)
        if latest is None:
            raise Failure(f"task {self.id} has ended, and is forgotten", "Raise `history` in the config.")
        if self._output.delivery():
            self._await_supervisor()
        if latest.exit_code is None:
            log.warning("task %s: %s", self.id, latest.message)
        return End(
            128 + signal.SIGKILL if latest.exit_code is None else latest.exit_code,
            missing_results(self._state_dir, self.id),
        )

    def attach(self, choice: FollowChoice) -> int:
        if choice.detaches:
            raise Invalid("--detach is for a submitted job", "Leave it out.", EXIT_USAGE)
        if not self.has_ended:
            self.show_logs(LogChoice(follows=True))
        end = self.wait()
        if end.missing and (delivery := self._output.delivery()):
            self._output.deliver(delivery.path)
            if self._task.is_forgotten:
                Holdings(self._state_dir, self._task).forget()
        return end.own_code

    def _connect(self) -> socket.socket:
        try:
            return control.connect(self._folder)
        except control.NoAnswer:
            raise
        except Failure as failure:
            if self._history.is_unkillable(self.id):
                raise cleanup.unkillable() from failure
            raise Failure(f"task {self.id} is not running", failure.remedy) from failure

    def ask_to_stop(self, grace: float | None) -> None:
        self._stopping, self._asked_at = self._connect(), time.monotonic()
        with suppress(ConnectionError):
            control.send(self._stopping, control.AskUsage())
            control.send(self._stopping, control.Stop(grace))

    def _await_close(self, connection: socket.socket) -> None:
        """Waits for the supervisor to close the connection, which it does when the task has ended.

        The supervisor bounds the stop itself, so this only asks now and then whether it is still at work."""
        deadline, has_said = self._asked_at + control.ANSWER_SECONDS, False
        while not self._history.is_unkillable(self.id):
            if not wait_readable(connection.fileno(), deadline - time.monotonic()):
                raise control.NoAnswer(self.id, "; it will stop the task if it resumes")
            if control.receive(connection, control.TaskUsage)[0] is None:
                break
            if wait_readable(connection.fileno(), _ASK_SECONDS):
                continue
            if not has_said and time.monotonic() - self._asked_at > _QUIET_SECONDS:
                has_said = True
                log.warning("waiting for task %s to end; what outlasts its grace gets SIGKILL", self.id)
            with suppress(ConnectionError):
                control.send(connection, control.AskUsage())
            deadline = time.monotonic() + _CLEAN_UP_SECONDS
        if self._history.is_unkillable(self.id):
            stuck = cleanup.unkillable()
            raise Failure(f"{self.id}: {stuck.problem}", stuck.remedy)

    def await_stop(self) -> None:
        if self._stopping:
            with self._stopping:
                self._await_close(self._stopping)
        if self._output.delivery():
            self._await_supervisor()
            if missing := missing_results(self._state_dir, self.id):
                raise missing

    def send_signal(self, number: int) -> None:
        with self._connect() as connection:
            with suppress(ConnectionError):
                control.send(connection, control.Signal(number))
            if not wait_readable(connection.fileno(), control.ANSWER_SECONDS):
                raise control.NoAnswer(self.id, "; it will send the signal if it resumes")
            if (done := control.receive(connection, control.Done)[0]) and done.error:
                raise Failure(done.error, "Try again in a moment.")

    def show_logs(self, choice: LogChoice) -> int:
        logs.show(self._state_dir, self._task, choice)
        return 0

    def files(self, place: Place) -> Iterator[Source]:
        become_owner_of_own_files()
        opened = files.sandbox_with_root if place.is_in_sandbox else files.root_of
        yield Source(None, partial(opened, self._state_dir, self._task))

    def remove(self) -> int:
        if (latest := self._history.get(self.id)) and latest.ended is None:
            raise Failure(f"task {self.id} has not ended", "Stop it first, or give --force.")
        self._await_supervisor(_QUIET_SECONDS)
        if is_supervised(self._state_dir, self.id):
            raise Failure(
                f"the files of task {self.id} are still being copied", "`gpuexec wait` waits for that."
            )
        if os.path.exists(self._folder):
            # The task's clean-up is waiting for room to keep its root, which is no longer wanted.
            storage.remove_file(written.path_of(self._state_dir, self.id))
            cleanup.recover(self._state_dir)
        holdings = Holdings(self._state_dir, self._task)
        size = holdings.kept.size
        holdings.remove()
        return size
