"""Stands in for a poststop hook where the engine will call none, as Docker does not for `--gpus`.

Otherwise only the next command would notice the container's end, and its GPUs would be billed until then.
"""

import os
import subprocess
import sys

from executor.integrations.installation import Installation

# The waiting process imports next to nothing, since it stays for as long as the container.
_SCRIPT = "import os, select, sys; select.select([0], [], []); os.execv(sys.argv[1], sys.argv[1:])"


def release_at_end(installation: Installation, lease_id: str, pid: int) -> None:
    """Starts a process that waits for `pid` to exit, and then releases the lease."""
    command, env = installation.hook("release", lease_id)
    with open(os.pidfd_open(pid), "rb", buffering=0) as container:
        subprocess.Popen(
            [sys.executable, "-ISc", _SCRIPT, *command],
            stdin=container,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=dict(entry.split("=", 1) for entry in env),
            start_new_session=True,
        )
