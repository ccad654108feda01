"""A container's processes as a family tree, and which of them a signal is meant for.

`families` and `receivers` decide, with no I/O. The rest asks the kernel.
"""

import os
import signal
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from isolators.base.storage import read_text
from isolators.errors import LOOK_IN_DMESG, Failure

_SHELLS = frozenset(("sh", "ash", "bash", "dash", "ksh", "mksh", "zsh"))
# A shell holds SIGINT back until its foreground program has ended, and pausing a shell pauses no work.
_FOR_SHELL_AND_PROGRAM = (signal.SIGINT, signal.SIGSTOP, signal.SIGCONT)
_FORKED_WITHOUT_EXEC = 0x40


class LiveProcess(NamedTuple):
    """A live process. Each set of signals is a mask, as the kernel shows it, of those below 32."""

    pid: int
    parent: int
    started: int = 0
    """The start time. Together with `pid`, it tells the process from a later one of the same number."""
    is_shell: bool = False
    caught: int = 0
    ignored: int = 0
    awaited: int = 0
    """The signals that the process takes without a handler, as an init such as tini does."""


def mask(*numbers: int) -> int:
    return sum(1 << (number - 1) for number in numbers)


def read(pid: int) -> LiveProcess | None:
    """Reads a process from /proc, or returns None if it has ended.

    A process shows as a zombie once its first thread has ended, while other threads may run on."""
    # The numbers are those of proc_pid_stat(5), where the third field follows the name.
    stat = dict(enumerate(read_text(f"/proc/{pid}/stat").rpartition(")")[2].split(), 3))
    if not stat or (stat[3] in "ZX" and int(stat[20]) <= 1):
        return None
    return LiveProcess(pid, int(stat[4]), int(stat[22]), False, int(stat[34]), int(stat[33]), int(stat[32]))


@contextmanager
def needing_init(pid: int) -> Iterator[None]:
    """Explains an error in the block by the death of the container's PID 1, if that process has died."""
    try:
        yield
    except (OSError, Failure) as error:
        # A dying process loses its root before it shows as ended.
        if os.path.exists(f"/proc/{pid}/root"):
            raise
        raise Failure("the container's init died as the task was being launched", LOOK_IN_DMESG) from error


def has_started_a_program(pid: int) -> bool:
    """Whether a process has called exec since its fork, even if it has ended since. A runtime may return
    before its child has tried."""
    flags = read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()[6:7]
    return not any(int(value) & _FORKED_WITHOUT_EXEC for value in flags)


def with_signal_handling(process: LiveProcess) -> LiveProcess:
    """Adds whether the process is a shell, and whether it waits for signals. Only `receivers` needs those."""
    name = read_text(f"/proc/{process.pid}/comm").strip()
    # A script goes by its own name, so its program says more; but busybox is many programs.
    with suppress(OSError):
        program = os.path.basename(os.readlink(f"/proc/{process.pid}/exe"))
        name = program if program != "busybox" else _first_word(process.pid)
    # For as long as it is in sigwait(2), the signals that it waits for do not show as blocked.
    is_waiting = "sigtimedwait" in read_text(f"/proc/{process.pid}/wchan")
    return process._replace(is_shell=name in _SHELLS, awaited=-1 if is_waiting else process.awaited)


def _first_word(pid: int) -> str:
    return os.path.basename(read_text(f"/proc/{pid}/cmdline").partition("\0")[0])


def open_pidfd(process: LiveProcess) -> int | None:
    """Opens a pidfd for the process. Returns None if it has ended, even if another has its number now."""
    with suppress(ProcessLookupError):
        pidfd = os.pidfd_open(process.pid)
        if (now := read(process.pid)) and now.started == process.started:
            return pidfd
        os.close(pidfd)
    return None


def send(process: LiveProcess, number: int) -> None:
    if (pidfd := open_pidfd(process)) is not None:
        try:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(pidfd, number)
        finally:
            os.close(pidfd)


def families(heads: Iterable[LiveProcess], everyone: Collection[LiveProcess]) -> list[LiveProcess]:
    """Returns the heads, and then all the processes that descend from them."""
    children: dict[int, list[LiveProcess]] = {}
    for process in everyone:
        children.setdefault(process.parent, []).append(process)
    found = list(heads)
    for process in found:
        found += children.pop(process.pid, ())
    return found


def _is_in_background(process: LiveProcess) -> bool:
    """Whether a shell started the process with `&`. A shell starts such a process with SIGINT and SIGQUIT
    ignored."""
    both = mask(signal.SIGINT, signal.SIGQUIT)
    return process.ignored & both == both


def receivers(top: LiveProcess, number: int, everyone: Collection[LiveProcess]) -> list[LiveProcess]:
    """Chooses who gets a signal that is passed on to a command: the command, unless it is a wrapping shell.

    SIGUSR1 would end `sh -c "train; upload"`, and `train` would never hear of it. So a shell that has no
    trap for the signal stands aside for the programs in its foreground that are ready for it. If none is,
    the shell gets it after all, and the command ends as any unprepared program would.
    """
    bit, is_for_both = mask(number), number in _FOR_SHELL_AND_PROGRAM

    def is_wrapper(process: LiveProcess) -> bool:
        return process.is_shell and (is_for_both or not process.caught & bit)

    wrappers = {process.pid for process in everyone if is_wrapper(process)}
    foreground = families([top], [p for p in everyone if p.parent in wrappers and not _is_in_background(p)])
    if is_for_both:
        return foreground
    ready = [p for p in foreground if not is_wrapper(p) and (p.caught | p.ignored | p.awaited) & bit]
    return ready or [top]
