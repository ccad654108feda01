"""The supervisor's hold on a container that Docker made."""

import os
import signal
from collections.abc import Callable

from executor.backends.container import Container
from executor.backends.launched import Launched
from executor.state.records import TaskRecord
from isolators.base.loop import Loop
from isolators.errors import Failure


def lifeline_of(record: TaskRecord) -> str:
    """Returns the path of the FIFO that keeps a Docker container up. The container ends when nobody has the
    FIFO open for writing."""
    return f"{record.scratch}/lifeline"


class DockerContainer(Container):
    """A running container that Docker made.

    Its init is not the supervisor's child, so the supervisor watches a pidfd in place of waiting for the
    init."""

    def __init__(self, loop: Loop, launched: Launched, launcher_pid: int, record: TaskRecord) -> None:
        super().__init__(loop, launched, launcher_pid, record, launched.cgroups)
        self._hold(os.open(lifeline_of(record), os.O_RDWR))
        self._was_killed = False

    def _await_init(self, ended: Callable[..., None]) -> None:
        self._loop.watch(self._init, ended)

    def ended_by_another(self) -> Failure | None:
        if self._was_killed:
            return None
        return Failure(
            "Docker ended the task's container",
            "Someone stopped it, or restarted a daemon that has no live-restore.",
            exit_code=128 + signal.SIGKILL,
        )

    def _kill_init(self) -> None:
        # An init that has let go of its program is dying already, and has taken the task with it.
        self._was_killed |= os.path.exists(f"/proc/{self.launched.pid}/exe")
        super()._kill_init()

    def _end_init(self) -> None:
        self._loop.unwatch(self._init)
        self._kill_init()
