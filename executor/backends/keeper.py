"""Keeps a container up through a signal that is sent to all of its processes, and detects such a signal.

The init ends with its one child, the keeper. `systemctl stop` signals every process of a unit, and so would
end the container before the task's grace. So the supervisor holds the keeper stopped, as a debugger would.
Signals then wait there unread, whichever init it is, and the hold ends with the supervisor.
"""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from executor.backends import process_tree
from isolators.base import linux, log
from isolators.base.child import end_process
from isolators.base.loop import Loop, Timer
from isolators.base.storage import read_text

LOOK_AGAIN_SECONDS = 0.01

_LOOKS_FOR_IT = 1000
# How long after the supervisor's own signal the rest may get theirs. systemd signals the main process first.
_LAG_IN_A_SERVICE, _LAG_ELSEWHERE = 1.0, 0.03


class Keeper:
    """The supervisor's hold on a container's keeper. `find` returns the keeper's pid, or None before the init
    has started it."""

    def __init__(self, loop: Loop, find: Callable[[], int | None]) -> None:
        self._loop, self._find, self._looks = loop, find, 0
        self._pid: int | None = None
        self._timer: Timer | None = None
        self._expected: dict[int, float] = {}
        self._counted: set[int] = set()

    def hold(self) -> None:
        """Stops the keeper with ptrace, as soon as the init has started it."""
        if (pid := self._find()) is None:
            if (looks := self._looks + 1) < _LOOKS_FOR_IT:
                self._looks, self._timer = looks, self._loop.after(LOOK_AGAIN_SECONDS, self.hold)
            return
        try:
            linux.suspend_as_tracer(pid)
        except OSError as error:
            log.info("a signal to every process may end the task with no grace: ptrace: %s", error.strerror)
            return
        self._pid = pid
        self._loop.on_exit(pid, self._forget)

    def _forget(self, _: int) -> None:
        self._pid = None

    def expect(self, number: int) -> None:
        """Notes that the supervisor has had this signal, and that the task's processes may be about to get it
        too."""
        in_service = "INVOCATION_ID" in os.environ and not os.isatty(0)
        # A signal that waits at the keeper does so for good, and can be evidence only once.
        if number not in self._counted:
            lag = _LAG_IN_A_SERVICE if in_service else _LAG_ELSEWHERE
            self._expected.setdefault(number, time.monotonic() + lag)

    def have_all_had(self, number: int) -> bool | None:
        """Whether the task's processes got an expected signal too. Returns None if it is too early to say."""
        if number not in self._expected or self._pid is None:
            return False
        waiting = read_text(f"/proc/{self._pid}/status").partition("ShdPnd:")[2].split()[:1]
        # systemd and Slurm add SIGCONT, which tells theirs from an earlier `kill -1` of the task's own.
        both = process_tree.mask(number, signal.SIGCONT)
        if have := any(int(mask, 16) & both == both for mask in waiting):
            self._counted.add(number)
        elif time.monotonic() < self._expected[number]:
            return None
        del self._expected[number]
        return have

    def close(self) -> None:
        """Kills and reaps the keeper. The init cannot finish dying before the keeper's tracer has done so."""
        if self._timer:
            self._timer.cancel()
        if self._pid is not None:
            self._loop.forget(self._pid)
            with suppress(ChildProcessError):
                end_process(self._pid)
            self._pid = None
