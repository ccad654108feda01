"""The standard streams of a container's PID 1, which must exist before the launcher makes the container.

Cron jobs and health checks log by writing to /proc/1/fd/1, so an init has the same output as the command.
"""

import os
import socket
from contextlib import ExitStack

from executor.backends.launched import TERMINAL_SOCKET
from executor.job.request import TaskRequest
from executor.supervisor.streams import Pipe, Streams
from isolators.base import storage


class FirstStreams:
    """The supervisor's side of PID 1's streams. `given` has the three descriptors for the launcher."""

    def __init__(self, streams: Streams, request: TaskRequest, scratch: str) -> None:
        self._held, stdin = ExitStack(), None
        self._pipes = [os.pipe() for _ in range(1 if streams.are_one_file or request.tty else 2)]
        self.terminal_listener: socket.socket | None = None
        if not request.job.init and request.tty:
            listener = storage.listen(f"{scratch}/{TERMINAL_SOCKET}", socket.SOCK_STREAM)
            self.terminal_listener = self._held.enter_context(listener)
        elif not request.job.init and request.takes_input:
            self._held.callback(os.close, stdin := streams.input())
        self.given = stdin, self._pipes[0][1], self._pipes[-1][1]

    def take_pipes(self) -> list[Pipe]:
        """Hands over the pipes of PID 1's output, for the caller to close. A second call returns none."""
        pipes, self._pipes = self._pipes, []
        return pipes

    def close(self) -> None:
        for pipe in self.take_pipes():
            os.close(pipe[0])
            os.close(pipe[1])
        self._held.close()
