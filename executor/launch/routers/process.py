"""Starts a router's process, and adjusts it in the ways that every router needs."""

import os
import signal
import socket
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

from isolators.base import linux, log, programs
from isolators.base.child import end_process
from isolators.errors import Failure, describe_os_error

# A scheduler may send these to every process of its job, and the task needs its network through its grace.
_UNHEARD = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2


def descriptors(router: int, is_wanted: Callable[[os.stat_result], bool]) -> Iterator[int]:
    """Yields a copy of each wanted descriptor of the router's, for the caller to close. This needs Linux 5.6,
    and the right to trace the router."""
    pidfd, folder = os.pidfd_open(router), f"/proc/{router}/fd"
    try:
        for name in os.listdir(folder):
            # The router closes connections meanwhile.
            with suppress(FileNotFoundError):
                if is_wanted(os.stat(f"{folder}/{name}")):
                    yield linux.descriptor_of(pidfd, int(name))
    finally:
        os.close(pidfd)


def _lengthen_queues(router: int) -> None:
    """Lets a burst of new connections wait at the router's ports.

    slirp4netns listens with a queue of one, and pasta with 128. The kernel drops the rest, which try again a
    second later."""
    try:
        for fd in descriptors(router, lambda found: stat.S_ISSOCK(found.st_mode)):
            with socket.socket(fileno=fd) as each:
                if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    each.listen(socket.SOMAXCONN)
    except OSError as error:
        log.info("published ports will take new connections a few at a time: %s", describe_os_error(error))


@contextmanager
def starting(
    argv: Sequence[str],
    stdio: programs.Stdio,
    passed: Collection[int] = (),
    prepare: programs.Enter = lambda: None,
) -> Iterator[int]:
    """Starts a router that outlives the launcher, and yields its pid. `prepare` is called in the child.

    The block must wait until the router's ports are open. If the block raises, the router is ended."""

    def enter() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _UNHEARD)
        prepare()

    pid = programs.spawn(argv, stdio, enter, passed, outlives_us=True)
    try:
        yield pid
        _lengthen_queues(pid)
    except (Failure, OSError):
        end_process(pid)
        raise
