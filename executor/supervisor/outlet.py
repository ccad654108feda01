"""Writes to a descriptor whose reader may be slow, or may have stopped, without blocking the loop."""

import os
import select
import socket
import stat
from collections.abc import Callable
from contextlib import suppress

from isolators.base import log
from isolators.base.loop import Loop

_BACKLOG_BYTES = 1 << 20


class Outlet:
    """A descriptor that is written to as fast as its reader allows. Writers should pause while it lags."""

    def __init__(self, loop: Loop, fd: int, *, is_shared: bool = True) -> None:
        self._loop, self._pending, self.broken = loop, bytearray(), False
        self.has_no_reader = self._can_block = False
        self._waiting: dict[Callable[[], None], None] = {}
        mode = os.fstat(fd).st_mode
        self._socket = socket.socket(fileno=os.dup(fd)) if stat.S_ISSOCK(mode) else None
        self._fd = self._socket.fileno() if self._socket else os.dup(fd)
        if not is_shared:
            os.set_blocking(self._fd, False)
        elif stat.S_ISFIFO(mode) or os.isatty(fd):
            # The caller's own descriptor must stay blocking, so the pipe or terminal is opened afresh.
            with (
                suppress(OSError),
                open(os.open(f"/proc/self/fd/{fd}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY), "wb") as own,
            ):
                os.dup2(own.fileno(), self._fd, inheritable=False)
            # Opening is refused if the pipe or terminal is another user's, and then a write can block.
            self._can_block = os.get_blocking(self._fd)

    @property
    def is_lagging(self) -> bool:
        return bool(self._pending)

    @property
    def is_full(self) -> bool:
        """Whether the backlog has reached its limit. A writer that cannot pause should then drop its data."""
        return len(self._pending) >= _BACKLOG_BYTES

    def write(self, data: bytes) -> None:
        if not self.broken:
            self._pending += data
            self._send()

    def _has_room(self, seconds: float | None) -> bool:
        poller = select.poll()
        poller.register(self._fd, select.POLLOUT)
        return bool(poller.poll(None if seconds is None else seconds * 1000))

    def _send_some(self) -> int:
        if self._socket:
            return self._socket.send(self._pending, socket.MSG_DONTWAIT)
        if not self._can_block:
            return os.write(self._fd, self._pending)
        if not self._has_room(0):
            raise BlockingIOError
        return os.write(self._fd, self._pending[: select.PIPE_BUF])

    def _send(self) -> None:
        try:
            while self._pending:
                del self._pending[: self._send_some()]
        except BlockingIOError:
            self._loop.watch(self._fd, self._send, writing=True)
            return
        except OSError as error:
            self._pending, self.broken = bytearray(), True
            self.has_no_reader = isinstance(error, ConnectionError)
            if not self.has_no_reader:
                log.warning("the rest of the task's output is lost: %s", error.strerror)
        self._loop.unwatch(self._fd)
        waiting, self._waiting = self._waiting, {}
        for resume in waiting:
            resume()

    def when_caught_up(self, resume: Callable[[], None]) -> None:
        self._waiting[resume] = None

    def forget(self, resume: Callable[[], None]) -> None:
        self._waiting.pop(resume, None)

    def flush(self, patience: float | None) -> int:
        """Blocks until the reader has taken the backlog, or has taken nothing for `patience` seconds.

        Returns the number of bytes that are left."""
        self._waiting = {}
        while self._pending and self._has_room(patience):
            self._send()
        return len(self._pending)

    def close(self) -> None:
        self._pending, self._waiting, self.broken = bytearray(), {}, True
        self._loop.unwatch(self._fd)
        if self._socket:
            self._socket.close()
        else:
            os.close(self._fd)
