"""The proof that a task without root, which has no cgroup, has no process left.

Its init holds a lock, which any namespace can test. But a dying init closes its descriptors before the
kernel kills the rest of its PID namespace, and exits only after that. So its exit is awaited too.
"""

import os
import signal
import time
from contextlib import suppress

from executor.backends.rootless.pid_namespace import end_lock_holders
from isolators.base import storage
from isolators.base.child import wait_readable
from isolators.leasing.record import ProcessId

_INIT_FILE = "init.json"


class _Init(storage.Record):
    process: ProcessId
    holds_lock: bool = True
    """This is False for a command that is PID 1, which could close the lock at any time."""


def note_init(folder: str, pid: int, *, holds_lock: bool) -> None:
    storage.write_record(f"{folder}/{_INIT_FILE}", _Init(process=ProcessId.of(pid), holds_lock=holds_lock))


def rootless_task_has_ended(folder: str, seconds: float) -> bool:
    """Kills the task's init, and returns whether every process of the task ended within `seconds`.

    From another PID namespace the init cannot be seen, and the lock is the only proof."""
    deadline = time.monotonic() + seconds
    if not end_lock_holders(folder, seconds):
        return False
    if init := storage.read_record(f"{folder}/{_INIT_FILE}", _Init):
        with suppress(ProcessLookupError):
            if ProcessId.of(init.process.pid) == init.process:
                pidfd = os.pidfd_open(init.process.pid)
                try:
                    signal.pidfd_send_signal(pidfd, signal.SIGKILL)
                    return wait_readable(pidfd, deadline - time.monotonic())
                finally:
                    os.close(pidfd)
        return init.holds_lock or init.process.has_ended()
    return True
