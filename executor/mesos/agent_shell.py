"""Keeps the agent's shell from going on with a line that the executor has refused.

In `executor a | b; c` that shell outlives the executor. It would then run c outside the task, and the
container would last for as long as b does.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import suppress

from isolators.base.storage import read_text


def _shells_running(line: str) -> Iterator[int]:
    """Yields this process's nearest ancestors that are `sh -c LINE`. If the line used `exec`, there is
    none."""
    pid = os.getppid()
    while read_text(f"/proc/{pid}/cmdline").split("\0")[1:3] == ["-c", line]:
        yield pid
        if not (status := read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()):
            return
        pid = int(status[1])


def halt(line: str) -> None:
    """Suspends the agent's shell that runs `line`, and has that shell killed when the executor exits.

    The agent destroys the container as soon as the shell is dead, so killing it now would lose the task's
    last update."""
    with suppress(OSError):
        if not (shells := list(_shells_running(line))):
            return
        for pid in shells:
            os.kill(pid, signal.SIGSTOP)
        # The pipe's other end stays open in this process until it exits.
        at_exit, _ = os.pipe()
        argv = ["sh", "-c", 'read _; kill -9 "$@"', "sh", *map(str, shells)]
        os.posix_spawn("/bin/sh", argv, {}, file_actions=[(os.POSIX_SPAWN_DUP2, at_exit, 0)])
