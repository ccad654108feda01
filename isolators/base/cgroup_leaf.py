"""Makes room for a task's own limits in the cgroup v2 leaf that a Mesos agent gives its executor.

A v2 cgroup that has processes cannot have limited children. Mesos's rule for a container that wants some
is that it first moves its own processes one level down.
"""

import os
from contextlib import suppress

from isolators.base.storage import read_text

MESOS_LEAF = "leaf"
EXECUTOR_CGROUP = "gpuexec-executor"
_ROUNDS = 10


def offered(leaf: str) -> set[str]:
    """The controllers that the agent has enabled, which its `--isolation` decides."""
    return set(read_text(f"{leaf}/cgroup.controllers").split())


def vacate(leaf: str) -> bool:
    """Returns whether the leaf itself is now empty. Each round takes those that forked during the last."""
    os.makedirs(below := f"{leaf}/{EXECUTOR_CGROUP}", exist_ok=True)
    for _ in range(_ROUNDS):
        if not (pids := read_text(f"{leaf}/cgroup.procs").split()):
            return True
        for pid in pids:
            with suppress(ProcessLookupError), open(f"{below}/cgroup.procs", "w") as file:
                file.write(pid)
    return False
