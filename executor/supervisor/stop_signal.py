"""Gives a task its stop signal, and tells when the last of its processes has gone.

A trainer needs its workers while it saves, so a process whose parent lives is left to that parent. The
signal goes to the top of each process of the job, and once to each orphan: one that has daemonized, or
whose parent dies during the grace, as a wrapping `sh -c` does at once.
"""

import os
import time
from collections.abc import Callable, Collection

from executor.backends import process_tree
from executor.backends.container import Container, Exec
from executor.backends.keeper import LOOK_AGAIN_SECONDS
from executor.backends.process_tree import LiveProcess
from isolators.base.loop import Loop, Timer

# The kernel gives no notice of an orphan. Most are found at once, by the end of a process that was seen to
# have children. A search at this interval finds the rest.
_LOOK_SECONDS = 0.5
_MOST_WATCHED = 100


class StopSignal:
    """Signals a task's processes during one stop, and calls `on_all_gone` when they have exited.

    A "top" is a process that the job itself names. `to_all` is the job's `stop_all`."""

    def __init__(
        self, loop: Loop, container: Container, to_all: bool, on_all_gone: Callable[[], None]
    ) -> None:
        self._loop, self._container, self._to_all, self._on_all_gone = loop, container, to_all, on_all_gone
        self._number = container.launched.stop_signal
        self._tops: list[Exec] = []
        self._told: set[tuple[int, int]] = set()
        self._pidfds: list[int] = []
        self._timer: Timer | None = None
        self._send_by: float | None = None

    def send(self, tops: Collection[Exec], grace: float) -> None:
        self._tops, self._send_by = list(tops), time.monotonic() + grace / 2
        for top in tops:
            top.is_being_stopped = True
        self.look()

    def _send_unless_had(self) -> bool:
        """Sends the stop signal, unless the task has had it already. Returns False if it is too soon to tell.

        `systemctl stop` signals every process itself, and to many programs a second signal means "quit now".
        """
        have_had = self._container.keeper.have_all_had(self._number)
        if have_had is None and time.monotonic() < (self._send_by or 0):
            return False
        self._send_by = None
        if have_had:
            self._told |= {(process.pid, process.started) for process in self._container.task_processes()}
        elif self._to_all:
            self._container.signal_all(self._number)
            return True
        for top in self._tops:
            if not have_had or top.pid is None:
                top.stop(self._number)
        return True

    def look(self) -> None:
        """Signals new orphans, and then calls back or waits for the next change."""
        self.close()
        if self._send_by is not None and not self._send_unless_had():
            self._timer = self._loop.after(LOOK_AGAIN_SECONDS, self.look)
            return
        # A process that forks and exits during one search can hide its child from it.
        left = self._search() or self._search()
        if not left and all(top.ended for top in self._tops):
            self._on_all_gone()
            return
        pids, parents = {process.pid for process in left}, {process.parent for process in left}
        tops = {top.pid for top in self._tops if not top.ended}
        # A top need not be watched here: its runner hears of its end, and then has `look` called again.
        telling = [p for p in left if p.pid not in tops and (p.pid in parents or p.parent not in pids)]
        pause = _LOOK_SECONDS
        for process in telling[:_MOST_WATCHED]:
            if (pidfd := process_tree.open_pidfd(process)) is None:
                pause = 0
            else:
                self._pidfds.append(pidfd)
                self._loop.watch(pidfd, self.look)
        self._timer = self._loop.after(pause, self.look)

    def _search(self) -> list[LiveProcess]:
        """Signals new orphans, and returns the processes that the stop waits for.

        As in Docker, what `exec` has started is not waited for, unless the job has `stop_all`."""
        everyone = self._container.task_processes()
        if self._to_all:
            return everyone
        orphans = self._container.orphans(everyone)
        for orphan in orphans:
            if (orphan.pid, orphan.started) not in self._told:
                self._told.add((orphan.pid, orphan.started))
                process_tree.send(orphan, self._number)
        tops = {top.pid for top in self._tops if not top.ended}
        return process_tree.families([*orphans, *(p for p in everyone if p.pid in tops)], everyone)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        while self._pidfds:
            self._loop.unwatch(pidfd := self._pidfds.pop())
            os.close(pidfd)
