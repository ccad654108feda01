"""The one event loop: descriptors, process exits, signals and timers. It never polls."""

import heapq
import itertools
import os
import selectors
import signal
import time
from collections.abc import Callable, Iterable

Callback = Callable[[], None]

_LONGEST_WAIT = 86400.0


class Timer:
    def __init__(self, when: float, callback: Callback) -> None:
        self.when = when
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class Loop:
    def __init__(self) -> None:
        self._selector = selectors.EpollSelector()
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._stopped = False

    def watch(self, fd: int, callback: Callback, *, writing: bool = False) -> None:
        self.unwatch(fd)
        self._selector.register(fd, selectors.EVENT_WRITE if writing else selectors.EVENT_READ, callback)

    def unwatch(self, fd: int) -> None:
        if fd in self._selector.get_map():
            self._selector.unregister(fd)

    def after(self, seconds: float, callback: Callback) -> Timer:
        timer = Timer(time.monotonic() + seconds, callback)
        heapq.heappush(self._timers, (timer.when, next(self._order), timer))
        return timer

    def on_exit(self, pid: int, callback: Callable[[int], None]) -> None:
        """Reaps the child, and passes its exit code on; a signal's number comes negated."""
        pidfd = os.pidfd_open(pid)

        def reap() -> None:
            self.unwatch(pidfd)
            os.close(pidfd)
            callback(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

        self.watch(pidfd, reap)

    def on_signals(self, numbers: Iterable[int], callback: Callable[[int], None]) -> None:
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer)
        for number in numbers:
            # Under nohup, SIGHUP is meant to stay ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: None)

        def deliver() -> None:
            for number in os.read(reader, 64):
                callback(number)

        self.watch(reader, deliver)

    def stop(self) -> None:
        self._stopped = True

    def _seconds_to_next_timer(self) -> float | None:
        while self._timers and self._timers[0][2].callback is None:
            heapq.heappop(self._timers)
        return min(self._timers[0][0] - time.monotonic(), _LONGEST_WAIT) if self._timers else None

    def run(self) -> None:
        while not self._stopped:
            for key, _ in self._selector.select(self._seconds_to_next_timer()):
                # An earlier callback may have closed this descriptor, or reused its number.
                if self._selector.get_map().get(key.fd) is key:
                    key.data()
            now = time.monotonic()
            while self._timers and self._timers[0][0] <= now and not self._stopped:
                if callback := heapq.heappop(self._timers)[2].callback:
                    callback()
        self._stopped = False
