"""The simulation's two processes: an init that runs the command, and the simulator outside that ends it.

The kernel kills all that is in a PID namespace when its init exits. But the init then waits for those
processes, for ever if one is frozen. So the init first reports the exit code through a socket, and whichever
of the two processes is left thaws the cgroups."""

import fcntl
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from executor.simulator import accounts
from executor.simulator.cgroup_tree import CgroupTree
from isolators.base import linux, log
from isolators.errors import as_failure

_ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_AWAITED = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD, signal.SIGIO)
_SI_KERNEL = 0x80
_KILLED = 128 + signal.SIGKILL
_END_SECONDS, _THAW_AGAIN_SECONDS = 10.0, 0.1


def hold_signals() -> None:
    """Blocks signals until they are waited for, so that none ends the simulator before it has cleaned up."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)


def _signal_on_message(channel: socket.socket) -> None:
    """Has the kernel send SIGIO when the socket's other end writes or closes."""
    fcntl.fcntl(channel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(channel, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def _message(channel: socket.socket) -> bytes | None:
    """Returns the byte that the other end has sent, b"" if it has closed, or None if it has done neither."""
    with suppress(BlockingIOError):
        return channel.recv(1)
    return None


def _pass_on(received: signal.struct_siginfo, pid: int) -> None:
    # A signal from the terminal has reached the whole process group already.
    if received.si_signo not in (signal.SIGCHLD, signal.SIGIO) and received.si_code != _SI_KERNEL:
        os.kill(pid, received.si_signo)


def _follow_command(command: int, simulator: socket.socket) -> int:
    """Reaps orphans and passes signals on, until the command ends or the simulator is killed."""
    while _message(simulator) is None:
        _pass_on(signal.sigwaitinfo(_AWAITED), command)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == command:
                code = os.waitstatus_to_exitcode(ended[1])
                return code if code >= 0 else 128 - code
    return _KILLED


def _be_init(start: Callable[[], int], tree: CgroupTree, simulator: socket.socket) -> None:
    _signal_on_message(simulator)
    try:
        code = _follow_command(start(), simulator)
    except Exception as error:
        failure = as_failure(error, "make the simulated host")
        log.trace("simulate", error)
        log.error("%s", failure)
        code = failure.exit_code
    with suppress(BrokenPipeError):
        simulator.send(bytes([code]))
    # From a PID namespace's init, kill(-1) reaches only the other processes of that namespace.
    assert os.getpid() == 1
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)
    tree.thaw()


def _follow_init(init: int, tree: CgroupTree, channel: socket.socket) -> int:
    while (message := _message(channel)) is None:
        received = signal.sigwaitinfo(_AWAITED)
        if received.si_signo in _ENDING:
            tree.thaw()
        _pass_on(received, init)
    deadline = time.monotonic() + _END_SECONDS
    while not os.waitpid(init, os.WNOHANG)[0]:
        if time.monotonic() > deadline:
            log.warning("a process of the simulated host has not ended within %g s", _END_SECONDS)
            break
        if not signal.sigtimedwait([signal.SIGCHLD], _THAW_AGAIN_SECONDS):
            tree.thaw()
    return message[0] if message else _KILLED


def run_under_init(start: Callable[[], int], tree: CgroupTree) -> int:
    """Calls `start` in the init of a new PID namespace, and returns the exit code of what it starts.

    `start` returns the PID of that process."""
    outside, inside = socket.socketpair()
    linux.unshare(linux.CLONE_NEWPID)
    accounts.separate_from_machine()
    if (init := os.fork()) == 0:
        try:
            outside.close()
            _be_init(start, tree, inside)
        finally:
            os._exit(0)
    inside.close()
    with outside:
        _signal_on_message(outside)
        return _follow_init(init, tree, outside)
