"""Keeps a stalled terminal or pipe from holding up the thread that deals with the master."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress

_MOST_WAITING = 10_000


class Backlog:
    """Does writes in order, in a thread of its own. If too many are waiting, further ones are dropped."""

    def __init__(self) -> None:
        self._writes: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        while True:
            with suppress(OSError):
                self._writes.get()()

    @property
    def is_empty(self) -> bool:
        return self._writes.empty()

    def add(self, write: Callable[[], object]) -> None:
        if self._writes.qsize() < _MOST_WAITING:
            self._writes.put(write)

    def wait(self, seconds: float) -> bool:
        """Waits for all writes that were added, for `seconds` at most, and returns whether they are done."""
        self._writes.put((done := threading.Event()).set)
        return done.wait(seconds)
