"""The one event loop: descriptors, process exits, signals and timers. It never polls."""

import heapq
import itertools
import os
import selectors
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

Callback = Callable[[], None]

_LONGEST_WAIT = 86400.0
_FEW_TIMERS = 256


class Timer:
    """A callback that is due at a set time, unless it is cancelled."""

    def __init__(self, when: float, callback: Callback) -> None:
        self.when = when
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class Loop:
    """Waits for descriptors, process exits, signals and timers, and calls back as each is ready."""

    def __init__(self) -> None:
        self._selector = selectors.EpollSelector()
        self._timers: list[tuple[float, int, Timer]] = []
        self._order, self._tidy_at = itertools.count(), _FEW_TIMERS
        self._pidfds: dict[int, int] = {}
        self._deliver_signals: Callback = lambda: None
        self._stopped = False

    def watch(self, fd: int, callback: Callback, *, writing: bool = False) -> None:
        self.unwatch(fd)
        self._selector.register(fd, selectors.EVENT_WRITE if writing else selectors.EVENT_READ, callback)

    def unwatch(self, fd: int) -> None:
        if fd in self._selector.get_map():
            self._selector.unregister(fd)

    def after(self, seconds: float, callback: Callback) -> Timer:
        if len(self._timers) > self._tidy_at:
            # A cancelled timer would otherwise stay until its time, which may be days away.
            self._timers = sorted(entry for entry in self._timers if entry[2].callback)
            self._tidy_at = _FEW_TIMERS + 2 * len(self._timers)
        timer = Timer(time.monotonic() + seconds, callback)
        heapq.heappush(self._timers, (timer.when, next(self._order), timer))
        return timer

    def on_exit(
        self, pid: int, callback: Callable[[int], None], before_reaping: Callback | None = None
    ) -> None:
        """Reaps a child when it exits, and calls back with its exit code, or its signal's number negated."""

        def reap() -> None:
            # A stop that was sent to us and to the child must be known before the child's end is judged.
            self._deliver_signals()
            if not self.awaits(pid):
                return
            self.forget(pid)
            if before_reaping:
                before_reaping()
            callback(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

        self._pidfds[pid] = os.pidfd_open(pid)
        self.watch(self._pidfds[pid], reap)

    def awaits(self, pid: int) -> bool:
        return pid in self._pidfds

    def forget(self, pid: int) -> None:
        if (pidfd := self._pidfds.pop(pid, None)) is not None:
            self.unwatch(pidfd)
            os.close(pidfd)

    @contextmanager
    def handling_signals(self, numbers: Iterable[int], callback: Callable[[int], None]) -> Iterator[None]:
        def deliver() -> None:
            numbers = b""
            with suppress(BlockingIOError):
                numbers = os.read(reader, 64)
            for number in numbers:
                callback(number)

        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer)
        self.watch(reader, deliver)
        self._deliver_signals = deliver
        # Under nohup, SIGHUP is meant to stay ignored.
        wanted = (n for n in numbers if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN)
        earlier = {number: signal.signal(number, lambda *_: None) for number in wanted}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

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
