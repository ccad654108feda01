"""Runs work that is heavy or can hang in a forked child, which reports in messages.

Code that runs on the loop uses `WatchedChild`, which never blocks. Code that may block, such as the launcher
or a command, uses `Child` and waits for its messages.
"""

import gc
import math
import os
import select
import signal
import time
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import msgspec

from isolators.base import linux, log
from isolators.errors import Cause, Failure, as_failure

if TYPE_CHECKING:
    from isolators.base.loop import Loop, Timer

_REAP_SECONDS = 1.0
"""A killed child that takes longer than this to exit is stuck in the kernel, and is left behind."""


class Message(msgspec.Struct, tag=True):
    pass


class _Failed(Message):
    problem: str
    remedy: str
    cause: Cause
    exit_code: int


Send = Callable[[Message], None]


def close_all_but(keep: Collection[int]) -> None:
    low = 3
    for fd in [*sorted(keep), os.sysconf("SC_OPEN_MAX")]:
        if low < fd:
            os.closerange(low, fd)
        low = max(low, fd + 1)


def _serve(work: Callable[[Send], None], doing: str, pipe: int) -> None:
    def send(message: Message) -> None:
        os.write(pipe, msgspec.json.encode(message) + b"\n")

    try:
        work(send)
    except Exception as error:
        failure = as_failure(error, doing)
        if failure is not error:
            log.trace(doing, error)
        problem = failure.problem.encode(errors="backslashreplace").decode()
        send(_Failed(problem, failure.remedy, failure.cause, failure.exit_code))


class Child:
    """A forked process that does one piece of work, and reports on a pipe.

    The child dies with its parent and holds only the descriptors in `keep`, because a child that hangs in the
    driver must not keep a lock or a socket open.
    """

    def __init__(
        self,
        work: Callable[[Send], None],
        doing: str,
        messages: Any,
        keep: Collection[int] = (),
        awaited_signals: Collection[int] = (),
    ) -> None:
        """`messages` is the type, or the union of types, that `work` may send."""
        self._decoder, self._partial = msgspec.json.Decoder(messages | _Failed), b""
        self.fd, pipe = os.pipe()
        parent = os.getpid()
        # The child inherits the mask, so these signals wait for its sigwait however early they come.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited_signals)
        self.pid = os.fork()
        if self.pid == 0:
            try:
                linux.die_with_parent(parent)
                # A collection would copy the parent's pages, and could close a descriptor twice.
                gc.freeze()
                # The parent decides what a signal means.
                signal.set_wakeup_fd(-1)
                os.setsid()
                close_all_but({pipe, *keep, *log.descriptors()})
                log.never_block()
                _serve(work, doing, pipe)
            finally:
                os._exit(0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(pipe)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read(self) -> Iterator[Any]:
        """Yields what has arrived. Raises the child's Failure, or EOFError once it has ended."""
        if not (data := os.read(self.fd, 1 << 16)):
            raise EOFError
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in lines:
            message = self._decoder.decode(line)
            if isinstance(message, _Failed):
                raise Failure(message.problem, message.remedy, message.cause, message.exit_code)
            yield message

    def messages(self, patience: float | None) -> Iterator[Any]:
        """Yields messages until the child ends. Raises TimeoutError after `patience` seconds of silence."""
        with suppress(EOFError):
            while wait_readable(self.fd, patience):
                yield from self.read()
            raise TimeoutError

    def close(self) -> None:
        os.close(self.fd)
        end_process(self.pid)


class TimeIsUp(Failure):
    """A watched child was killed because it had reached its time limit."""


class WatchedChild:
    """A `Child` that the loop waits for: it passes the messages on, keeps the time limit, and reaps.

    `on_messages` gets each batch of messages as it arrives. `on_end` is called once, when the child is gone,
    with its result: the `Failure` that it raised, `TimeIsUp`, or else its last message, which is None if it
    sent none. Neither is called after `cancel`.
    """

    def __init__(
        self,
        loop: "Loop",
        work: Callable[[Send], None],
        doing: str,
        messages: Any,
        *,
        on_messages: Callable[[list[Any]], None] = lambda _: None,
        on_end: Callable[[Any], None] = lambda _: None,
        limit: float = math.inf,
        keep: Collection[int] = (),
        awaited_signals: Collection[int] = (),
    ) -> None:
        self._loop, self._doing = loop, doing
        self.on_messages, self.on_end = on_messages, on_end
        self._child = Child(work, doing, messages, keep, awaited_signals)
        self.pid = self._child.pid
        self._result: Message | Failure | None = None
        self._is_killed = self._is_gone = False
        self._wake: Callable[[], None] = lambda: None
        self._timer: Timer | None = None
        loop.watch(self._child.fd, self._hear)
        self.set_limit(limit)

    def set_limit(self, seconds: float) -> None:
        """Gives the child that long from now, in place of any earlier limit."""
        if not self._is_killed:
            self._set_timer(seconds, self._run_out_of_time)

    def signal(self, number: int) -> None:
        if not self._is_killed:
            os.kill(self.pid, number)

    def mute(self) -> None:
        """Lets the child work on, but calls neither `on_messages` nor `on_end` again."""
        self.on_messages = self.on_end = lambda _: None

    def cancel(self) -> None:
        """Kills the child and returns at once. The loop reaps the child later."""
        self.mute()
        self._kill()

    def close(self) -> None:
        """Kills the child and blocks until it is reaped, or is plainly stuck in the kernel."""
        self.cancel()
        if not self._is_gone:
            self._loop.forget(self.pid)
            end_process(self.pid)
            self._end()

    def result(self, wake: Callable[[], None]) -> Generator[None, object, Any]:
        """Yields until the child is gone, and then returns what `on_end` is given.

        This is for a generator that the loop drives. `wake` is called when that should be resumed."""
        self._wake = wake
        while not self._is_gone:
            yield
        return self._result

    def _set_timer(self, seconds: float, callback: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.after(seconds, callback)

    def _hear(self) -> None:
        arrived, is_over = [], False
        try:
            for message in self._child.read():
                self._result = message
                arrived.append(message)
        except Failure as failure:
            self._result, is_over = failure, True
        except EOFError:
            is_over = True
        if is_over:
            self._kill()
        if arrived:
            self.on_messages(arrived)

    def _run_out_of_time(self) -> None:
        self._result = TimeIsUp(f"cannot {self._doing} in time", "")
        self._kill()

    def _kill(self) -> None:
        if self._is_killed:
            return
        self._is_killed = True
        self._loop.unwatch(self._child.fd)
        os.close(self._child.fd)
        os.kill(self.pid, signal.SIGKILL)
        self._set_timer(_REAP_SECONDS, self._end)
        self._loop.on_exit(self.pid, lambda _: self._end())

    def _end(self) -> None:
        if self._is_gone:
            return
        self._is_gone = True
        if self._timer:
            self._timer.cancel()
        self.on_end(self._result)
        self._wake()


def wait_readable(fd: int, seconds: float | None) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(None if seconds is None else min(max(seconds, 0), 86400) * 1000))


def end_process(*pids: int) -> None:
    """Kills and reaps children. A child that is stuck in the kernel is left behind after a short wait."""
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    deadline = time.monotonic() + _REAP_SECONDS
    for pid in pids:
        pidfd = os.pidfd_open(pid)
        try:
            if wait_readable(pidfd, deadline - time.monotonic()):
                os.waitpid(pid, 0)
        finally:
            os.close(pidfd)
