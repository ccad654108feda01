"""Leaves a task's supervisor in the background once the task has started, for `run -d`."""

import os
import select
import signal
from collections.abc import Callable
from contextlib import suppress

from isolators.base import process
from isolators.base.child import close_all_but

_CHUNK = 1 << 16


def _wait_for_start(supervisor: int, messages: int, started: int) -> int:
    """Waits for the task to start, prints its id, and returns the exit code for `run -d`.

    Meanwhile it shows the launch's messages, and SIGINT or SIGTERM stops the launch."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os.kill(supervisor, signal.SIGTERM))
    watched = [messages, started]
    while (ready := select.select(watched, [], [])[0]) != [started]:
        if messages in ready and (text := os.read(messages, _CHUNK)):
            with suppress(OSError):
                os.write(2, text)
        else:
            watched = [started]
    if task_id := os.read(started, _CHUNK):
        os.write(1, task_id + b"\n")
        return 0
    code = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
    return code if code >= 0 else 128 - code


def into_background(*, keeps_input_open: bool) -> Callable[[str], None]:
    """Forks, and returns only in the child, which has nothing of the caller's terminal or pipes.

    The child must call the returned function with its task's id, and the parent then exits. If the child
    exits first, the parent exits with the same code."""
    (messages, to_caller), (started, tell) = os.pipe(), os.pipe()
    if supervisor := os.fork():
        os.close(to_caller)
        os.close(tell)
        process.end(_wait_for_start(supervisor, messages, started))
    os.setsid()
    null = os.open(os.devnull, os.O_RDWR)
    # With -i the input is a pipe that nobody writes to or closes, so that a shell stays and waits.
    stdin, held = os.pipe() if keeps_input_open else (null, tell)
    for target, fd in enumerate((stdin, null, to_caller)):
        os.dup2(fd, target)
    close_all_but({tell, held})

    def report(task_id: str) -> None:
        with suppress(BrokenPipeError):
            os.write(tell, task_id.encode())

    return report
