"""Ends a task whose supervisor is killed outright: the lifeline takes its processes, the guard the rest."""

import os
import socket
import sys

from isolators.base.child import end_process
from isolators.errors import step

_SCRIPT = 'cd /; trap "" HUP INT TERM; read _; exec "$@"'
_PASSED_ON = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "HOME", "LD_LIBRARY_PATH")


class Lifeline:
    """Keeps a container up for only as long as its supervisor lives.

    The lifeline is a pipe that nobody writes to. The init's one child waits to read from it, so the container
    stays up with no shell in it, and ends when the supervisor's end closes. A container with no init is ended
    by the guard instead.
    """

    def __init__(self) -> None:
        self.far_end, self._ours = os.pipe()
        # The init's child opens the pipe again by name, as the task's user.
        os.fchmod(self.far_end, 0o444)

    def handed_over(self) -> None:
        os.close(self.far_end)

    def close(self) -> None:
        os.close(self._ours)


class LockSocket:
    """Keeps the lock on a task's resume folder, which the launcher sends to this socket's far end.

    The socket is never read, so the lock's descriptor stays open in its queue until the socket is closed.
    """

    def __init__(self) -> None:
        self._ours, self._theirs = socket.socketpair()
        self.far_end = self._theirs.fileno()

    def close(self) -> None:
        self._theirs.close()
        self._ours.close()


class Guard:
    """Cleans up after a task whose supervisor has been killed.

    The guard is a shell that reads a pipe whose other end only the supervisor holds. It starts Python only
    when the pipe closes.
    """

    def __init__(self, state_dir: str, task_id: str) -> None:
        reader, self._writer = os.pipe()
        with step("start the task's guard"):
            self.pid = os.posix_spawn(
                "/bin/sh",
                ["sh", "-c", _SCRIPT, "gpuexec-guard", sys.executable, "-Pm", __name__, state_dir, task_id],
                {name: os.environ[name] for name in _PASSED_ON if name in os.environ},
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, reader, 0),
                    (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                    (os.POSIX_SPAWN_DUP2, 1, 2),
                ],
                setsid=True,
            )
        os.close(reader)

    def dismiss(self) -> None:
        end_process(self.pid)
        os.close(self._writer)


if __name__ == "__main__":
    from executor.cleanup import clean_up_after

    clean_up_after(*sys.argv[1:])
