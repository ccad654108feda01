"""The program that a launcher folder's `mesos-executor` script starts.

Its arguments are the path of Mesos's own command executor, and then the agent's flags.
"""

import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from executor.mesos import main
from isolators.base import log, process, userns
from isolators.base.storage import read_text
from isolators.errors import Failure

if TYPE_CHECKING:
    from executor.mesos.executor import Executor

# The script has renamed variables with this prefix, because they are the task's and could break this Python.
_PUT_ASIDE = "GPUEXEC_ORIGINAL_"
_CAP_SYS_ADMIN = 21


def _inherited() -> dict[str, str]:
    """Returns the environment as the agent gave it. `os.environ` will not do, since Python adds to it."""
    with open("/proc/self/environ", "rb") as file:
        pairs = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0") if entry)
        return {name.removeprefix(_PUT_ASIDE): value for name, _, value in pairs}


def _has_user_namespaces() -> bool:
    if (child := os.fork()) == 0:
        try:
            userns.enter()
        except Failure:
            os._exit(1)
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


def _why_no_container() -> str | None:
    """Returns why this process cannot make a container, or None if it can.

    For a task with no image, the agent starts the executor with the task's own user and capabilities."""
    held = int(read_text("/proc/self/status").partition("CapEff:")[2].split()[0], 16)
    if os.geteuid() == 0:
        return None if held >> _CAP_SYS_ADMIN & 1 else "it lacks CAP_SYS_ADMIN"
    if held:
        return "its capabilities would not count in a user namespace"
    return None if _has_user_namespaces() else "its user may not make a user namespace"


def _subscribed_executor(flags: Sequence[str], inherited: dict[str, str]) -> "Executor":
    from executor.mesos.environment import TOKEN

    inherited.pop(TOKEN, None)
    # The variables name the sandbox as the task will see it, and the task's own may have replaced them.
    loop, link, env = main.subscribe(
        {**os.environ, "MESOS_SANDBOX": (here := os.getcwd()), "MESOS_DIRECTORY": here}
    )

    from executor.mesos.command.executor import CommandExecutor

    return CommandExecutor(loop, link, env, flags, inherited)


def _exit_code(mesos_own: str, *flags: str) -> int:
    inherited = _inherited()
    if os.access(mesos_own, os.X_OK) and (why := _why_no_container()):
        log.warning("Mesos's own executor runs this task, with the agent's driver, because %s", why)
        os.execve(mesos_own, ["mesos-executor", *flags], inherited)
    return main.exit_code(partial(_subscribed_executor, flags, inherited))


process.begin()
process.end(_exit_code(*sys.argv[1:]))
