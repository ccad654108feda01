"""Chooses where on cgroup v2 a task's cgroup goes.

A v2 cgroup that has processes cannot have limited children. Where the caller's cgroup is ours to arrange,
its processes move one level down and the task goes next to them, still under its limits. Any other cgroup
is someone else's, so a task with limits goes beside it.
"""

import errno
import os
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from isolators.base import linux
from isolators.base.cgroups import search
from isolators.base.cgroups.host_cgroups import TOP, UNIFIED, enable_controllers, own_cgroups, v2_path
from isolators.base.storage import read_text
from isolators.errors import Failure

EXECUTOR_CGROUP = "gpuexec-executor"

_MESOS_LEAF = "leaf"
_ROUNDS = 10
_DELEGATE = "Run it in a unit with Delegate=yes, as `systemd-run --scope -p Delegate=yes gpuexec ...` does"


class Place(NamedTuple):
    """Where a task's cgroup goes."""

    parent: str
    controllers: tuple[str, ...] = ()
    left: str = ""
    """The caller's cgroup, if the task is not below it."""


def home() -> str:
    """Returns the cgroup that the caller began in, even after the caller has moved down."""
    own = own_cgroups()[UNIFIED]
    return os.path.dirname(own) if os.path.basename(own) == EXECUTOR_CGROUP else own


def _is_delegated_unit(path: str) -> bool:
    """Whether systemd has marked this cgroup for Delegate=. Before version 251 it set only `trusted.`."""
    for mark in ("user.delegate", "trusted.delegate"):
        with suppress(OSError):
            return os.getxattr(path, mark) == b"1"
    return False


def _is_ours(path: str) -> bool:
    """Whether gpuexec may rearrange a cgroup: a delegated unit's, or what a container sees as the top."""
    return _is_delegated_unit(path) or (path == TOP and not search.is_real_top(path))


def _offered(path: str) -> set[str]:
    return set(read_text(f"{path}/cgroup.controllers").split())


def _move_down(path: str, pid: str) -> None:
    os.makedirs(below := f"{path}/{EXECUTOR_CGROUP}", exist_ok=True)
    with suppress(ProcessLookupError), open(f"{below}/cgroup.procs", "w") as file:
        file.write(pid)


def _vacate(path: str) -> bool:
    """Moves a cgroup's processes one level down, and returns whether the cgroup itself is now empty.

    Each round takes the processes that were forked during the last."""
    for _ in range(_ROUNDS):
        if not (pids := read_text(f"{path}/cgroup.procs").split()):
            return True
        for pid in pids:
            _move_down(path, pid)
    return False


def is_below_caller() -> bool:
    """Whether a task that has limits would be placed below the caller's cgroup."""
    path = v2_path(home())
    return path is not None and (path == TOP or _is_ours(path))


def for_limits(limited: Collection[str]) -> Place:
    """Readies a place where a cgroup can have controllers."""
    own = home()
    if not (path := v2_path(own)) or not is_below_caller():
        return Place(os.path.dirname(own), tuple(limited), left=own)
    if _is_ours(path) and not _vacate(path):
        raise Failure(f"cannot move every process of {path} into a cgroup below it", f"{_DELEGATE}.")
    # With `memory`, a kill for the caller's limit is reported as such.
    return Place(own, tuple(sorted({*limited, *_offered(path) & {"memory"}})))


def for_task(limited: Collection[str]) -> Place:
    """Chooses the place of a task outside Mesos. `limited` names the controllers that have a limit."""
    if limited:
        return for_limits(limited)
    if (path := v2_path(home())) and _is_ours(path):
        # Another launch may empty this cgroup. It must not find our runtime's child there, and then take
        # it out of the task's cgroup.
        _move_down(path, "0")
    return Place(home())


def under_mesos(limited: Collection[str]) -> Place:
    """Places a task in its Mesos container, with the controllers that the agent's `--isolation` enables."""
    own = own_cgroups()[UNIFIED]
    if own.startswith("/../") and v2_path(own) == TOP:
        # The agent makes the namespace before it moves us into our cgroup, which is then outside it. Under
        # `nsdelegate`, systemd's default, the kernel moves no process to or from such a cgroup.
        linux.unshare(linux.CLONE_NEWCGROUP)
    path = v2_path(own := home())
    # Any other cgroup may be the agent's own, whose processes are not ours to move.
    if not path or not (path == TOP or os.path.basename(own) == _MESOS_LEAF):
        return Place(own)
    offered = _offered(path)
    # The first task does this even if only a later one of its group needs it. By then a runtime would be at
    # work, and a process that it had just put in a task's cgroup could be taken out again.
    if not offered & {"pids", "cpuset"} or search.is_real_top(path) or not _vacate(path):
        return Place(own)
    usable = offered & set(limited)
    # For memory alone the container's own limit will do.
    return Place(own, tuple(sorted(usable)) if usable - {"memory"} else ())


def hand_down(path: str, controllers: Collection[str]) -> None:
    """Enables controllers down to the children of `path`. The kernel then lets nobody above disable them."""
    for rounds_left in reversed(range(_ROUNDS)):
        try:
            enable_controllers(path, controllers)
            return
        except OSError as error:
            # Another task's `give_back` may have come between two levels.
            if error.errno != errno.ENOENT or not rounds_left:
                lacking = " and ".join(sorted(set(controllers) - _offered(path)) or controllers)
                raise Failure(
                    f"cannot enable the {lacking} controller in {os.path.dirname(path)}: {error.strerror}",
                    f"{_DELEGATE}, on a host that has that controller; or drop the limit.",
                ) from error


def give_back(path: str) -> None:
    """Lets a unit's cgroup hold processes again, or systemd could not start the unit's next command there.
    The kernel refuses for as long as another task has the controller."""
    if _is_delegated_unit(path) and os.path.isdir(f"{path}/{EXECUTOR_CGROUP}"):
        for name in read_text(f"{path}/cgroup.subtree_control").split():
            with suppress(OSError), open(f"{path}/cgroup.subtree_control", "w") as file:
                file.write(f"-{name}")
