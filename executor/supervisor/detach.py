"""`run -d`: leaves a task's supervisor in the background, once the task has started."""

import os
import select
import signal
from collections.abc import Callable
from contextlib import suppress

from isolators.base import process
from isolators.base.child import close_all_but

_CHUNK = 1 << 16


def _wait_for_start(supervisor: int, messages: int, started: int) -> int:
    """Shows the launch's messages meanwhile. A signal that would end us stops the launch."""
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
    """Returns only in a child, which has nothing of the caller's terminal or pipes. It must call the
    result with its task's id; if it exits first, so does the caller's process, with the same code."""
    (messages, to_caller), (started, tell) = os.pipe(), os.pipe()
    if supervisor := os.fork():
        os.close(to_caller)
        os.close(tell)
        process.end(_wait_for_start(supervisor, messages, started))
    os.setsid()
    null = os.open(os.devnull, os.O_RDWR)
    # A shell that is given -i waits on a pipe which nobody writes to.
    stdin, held = os.pipe() if keeps_input_open else (null, tell)
    for target, fd in enumerate((stdin, null, to_caller)):
        os.dup2(fd, target)
    close_all_but({tell, held})

    def report(task_id: str) -> None:
        with suppress(BrokenPipeError):
            os.write(tell, task_id.encode())

    return report
