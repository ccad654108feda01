"""Keeps other tasks out of a resume folder for as long as any process of this task can write to it.

The lock is on a file beside the folder, and no process of the task has its descriptor. The launcher takes the
lock and is then killed, so two others keep it, and either is enough: the supervisor, and a lock keeper.
"""

import hashlib
import os
import random
import signal
import socket
import sys
import time

from executor.launch.resume import locks
from isolators.base import log
from isolators.errors import ASK_DOCTOR, Failure, step

_QUIET_SECONDS = 1.0
# The pauses differ, so that two tasks that have stepped back for each other do not meet again.
_PAUSE_SECONDS = 0.02, 0.2
# Standard input is a pidfd of the container's init, which exits only after every other process in it.
_KEEPER = "import os, select; os.write(1, b'.'); select.select([0], [], [])"
_PASSED_ON = ("PYTHONHOME", "LD_LIBRARY_PATH")


def take(lock: int, folder: str, party: str, patience: float) -> None:
    """Takes the lock on a resume folder, waiting up to `patience` seconds for other tasks to end.

    Tasks of the same `party`, such as the members of a gang, hold the folder together."""
    number = int.from_bytes(hashlib.sha256(party.encode()).digest())
    began, has_said = time.monotonic(), False
    while not locks.try_to_hold(lock, number):
        waited = time.monotonic() - began
        if waited >= patience:
            raise Failure(
                f"another task still holds the resume folder {folder} after {patience:g} s",
                "It has the same name and values, or is an earlier attempt on a host that is cut off. Stop "
                "it and try again, or give this job another name.",
            )
        if waited >= _QUIET_SECONDS and not has_said:
            has_said = True
            log.warning("waiting up to %g s for another task to leave the resume folder %s", patience, folder)
        time.sleep(random.uniform(*_PAUSE_SECONDS))


def _start_keeper(lock: int, init: int) -> None:
    pidfd, (ready, says_ready) = os.pidfd_open(init), os.pipe()
    os.posix_spawn(
        sys.executable,
        [sys.executable, "-SPc", _KEEPER, "gpuexec-lock-keeper"],
        {name: os.environ[name] for name in _PASSED_ON if name in os.environ},
        file_actions=[
            (os.POSIX_SPAWN_DUP2, pidfd, 0),
            (os.POSIX_SPAWN_DUP2, says_ready, 1),
            (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
            (os.POSIX_SPAWN_DUP2, lock, 3),
        ],
        setsid=True,
        setsigmask=signal.valid_signals(),
    )
    os.close(pidfd)
    os.close(says_ready)
    with open(ready, "rb") as answer:
        if not answer.read(1):
            raise Failure("the process that holds the resume folder did not start", ASK_DOCTOR)


def hand_over(lock: int, init: int, lock_socket: int) -> None:
    """Makes the lock outlast the launcher, by passing it to the supervisor and to a lock keeper.

    `lock_socket` is the launcher's end of a socket whose queue keeps the lock open for the supervisor."""
    with step("hold the resume folder"):
        with socket.socket(fileno=os.dup(lock_socket)) as supervisor:
            socket.send_fds(supervisor, [b"."], [lock])
        _start_keeper(lock, init)
