"""Starts supervisors before they are needed, so that no GPU waits while Python starts."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

from executor.scheduler.pools.host import supervisor

_MOST = 2


def _installation() -> object:
    """Returns a value that changes when gpuexec is upgraded, since an upgrade writes every file anew."""
    with suppress(OSError):
        return (found := os.stat(supervisor.__file__)).st_ino, found.st_ctime_ns
    return None


class Supervisor:
    """A supervisor's process, which imports its code and then waits for a task."""

    def __init__(self, stderr: int | None = None) -> None:
        self.installation = _installation()
        self._socket, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with far_end:
            self.process = subprocess.Popen(
                [sys.executable, "-Pm", supervisor.__name__],
                stdin=far_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                cwd="/",
                start_new_session=True,
            )

    def give(self, fds: Sequence[int]) -> None:
        """Hands over a task's descriptors. Raises OSError if the process has ended."""
        with self._socket:
            socket.send_fds(self._socket, [b"!"], fds)

    def dismiss(self) -> None:
        self._socket.close()
        self.process.kill()
        self.process.wait()


class Spares:
    """The supervisors that have no task yet. Any thread may use them. They exit if the scheduler dies."""

    def __init__(self) -> None:
        self._turn, self._ready, self._wanted = threading.Lock(), list[Supervisor](), 0

    def keep(self, count: int) -> None:
        """Has spares started or dismissed until there are that many. This does not block."""
        self._wanted = min(count, _MOST)
        if self._wanted != len(self._ready):
            threading.Thread(target=self._restock, daemon=True).start()

    def _restock(self) -> None:
        with self._turn, suppress(OSError):
            while len(self._ready) < self._wanted:
                self._ready.append(Supervisor())
            while len(self._ready) > self._wanted:
                self._ready.pop().dismiss()

    def _take(self) -> Supervisor | None:
        with self._turn:
            return self._ready.pop(0) if self._ready else None

    def start(self, fds: Sequence[int], stderr: int) -> "subprocess.Popen[bytes]":
        """Gives a task's descriptors to a spare, or else to a new supervisor, and returns its process."""
        while spare := self._take():
            # A spare from before an upgrade would mix its own code with what it has yet to import.
            if spare.installation == _installation():
                with suppress(OSError):
                    spare.give(fds)
                    return spare.process
            spare.dismiss()
        (new := Supervisor(stderr)).give(fds)
        return new.process
