"""Follows a job that another client runs, from the journal that it writes."""

import os
import queue
import time
from contextlib import suppress

from executor.framework import background
from executor.framework.progress import Progress
from executor.framework.record import JobRecord
from executor.framework.user_interface import TICK_SECONDS, UserInterface
from isolators.base import log, storage
from isolators.errors import Failure


class _Warnings:
    """Passes on what the background client says, such as why the job waits, or that the master is away."""

    def __init__(self, record: JobRecord, is_waiting: bool) -> None:
        self._path = background.log_of(record)
        self._shown = max(len(self._lines()) - is_waiting, 0)
        self._size = -1

    def _lines(self) -> list[str]:
        return storage.read_text(self._path).split("\n")[:-1]

    def show(self) -> None:
        with suppress(OSError):
            if (size := os.path.getsize(self._path)) != self._size:
                self._size, lines = size, self._lines()
                for line in lines[self._shown :]:
                    log.warning("%s", line.removeprefix("gpuexec: ").removeprefix("warning: "))
                self._shown = len(lines)


def watch(record: JobRecord, ui: UserInterface, wait: float | None) -> Progress:
    """Shows the job until the user leaves or its client does. In the second case the caller then has the
    lock."""
    progress, idle_since = record.progress(), time.monotonic()
    for number in sorted(background.ended_unwatched(record) | progress.live.keys()):
        ui.tell(progress.instances[number], record.is_asked_to_stop)
    warnings = _Warnings(record, bool(progress.waiting and not progress.live))
    with ui.table(progress, lambda: "") as refresh:
        while True:
            # The lock is tried before the journal is read, since a client that has left has written all it
            # will.
            is_ours, is_stopping = record.lock is not None or record.attach(), record.is_asked_to_stop
            for instance in record.news():
                progress.adopt(instance)
                ui.tell(instance, is_stopping)
            if is_ours or ui.is_leaving(is_stopping):
                return progress
            warnings.show()
            refresh()
            if progress.live or not progress.waiting:
                idle_since = time.monotonic()
            elif wait is not None and time.monotonic() - idle_since > wait:
                remedy = f"The job goes on waiting; `gpuexec kill {record.id}` stops it."
                raise Failure(f"no offer fitted within {wait:g} s", remedy)
            with suppress(queue.Empty):
                if isinstance(number_or_event := ui.inbox.get(timeout=TICK_SECONDS / 2), int):
                    ui.hear(number_or_event)
