"""Speeds up the runtime's moves into cgroups, by moving a child again and again to where it already is.

A move into any cgroup waits for an RCU grace period, some 15 ms, unless another move has just been made. A
launch has two moves on its path, the container's and the command's, and this takes that wait beside them
instead.
"""

import os
import time
from contextlib import suppress

from isolators.base.cgroups.task_cgroups import TaskCgroups
from isolators.base.loop import Loop, Timer

_PAUSE = 0.003
# While this goes on, every fork on the host is a little slower. A launch that takes longer has little to
# gain.
_MOST_SECONDS = 0.2


class QuickMoves:
    def __init__(self, loop: Loop, cgroups: TaskCgroups, child: int) -> None:
        self._loop, self._cgroups, self._child = loop, cgroups, b"%d" % child
        self._members: int | None = None
        self._timer: Timer | None = None
        self._until = 0.0

    def expect(self) -> None:
        """Notes that the runtime is about to move a process."""
        self._until = time.monotonic() + _MOST_SECONDS
        if self._members is None:
            self._members = self._cgroups.open_callers_members()
            self._move()

    def _move(self) -> None:
        if self._members is not None and time.monotonic() < self._until:
            with suppress(OSError):
                os.write(self._members, self._child)
                self._timer = self._loop.after(_PAUSE, self._move)
                return
        self.stop()

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._members is not None:
            os.close(self._members)
        self._members = self._timer = None
