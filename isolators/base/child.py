"""Runs work that is heavy or can hang in a forked child, which reports in messages."""

import gc
import os
import select
import signal
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, Self

import msgspec

from isolators.base import linux, log
from isolators.errors import Cause, Failure, as_failure

_REAP_SECONDS = 1.0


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


class Inbox:
    """The pipe that a child reports on."""

    def __init__(self, fd: int, messages: Any) -> None:
        self.fd, self._decoder, self._partial = fd, msgspec.json.Decoder(messages | _Failed), b""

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


class Child(Inbox):
    """A forked process that does one piece of work, and reports on a pipe.

    The child dies with its parent and holds only the descriptors in `keep`: one that hangs in the driver must
    not keep a lock or a socket open.
    """

    def __init__(
        self,
        work: Callable[[Send], None],
        doing: str,
        messages: Any,
        keep: Collection[int] = (),
        awaited_signals: Collection[int] = (),
    ) -> None:
        ours, pipe = os.pipe()
        super().__init__(ours, messages)
        parent = os.getpid()
        # The child inherits the mask, so these wait for its sigwait however early they come.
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

    def signal(self, number: int) -> None:
        os.kill(self.pid, number)

    def close(self) -> None:
        super().close()
        end_process(self.pid)


def wait_readable(fd: int, seconds: float | None) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(None if seconds is None else min(max(seconds, 0), 86400) * 1000))


def end_process(*pids: int) -> None:
    """Kills and reaps children. Any that are stuck in the kernel are left behind, after one short wait."""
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
