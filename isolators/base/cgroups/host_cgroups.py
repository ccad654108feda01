"""This host's cgroups, v1 or v2: which a process is in, how to reach one, and how to remove one."""

import errno
import os
import signal
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from isolators.base import linux
from isolators.base.child import wait_readable
from isolators.base.paths import is_within
from isolators.base.storage import read_text

TOP = "/sys/fs/cgroup"
UNIFIED = ""
_RETRY_SECONDS = 0.005
_KILLED_AT_ONCE = 256


def own_cgroups(pid: int | str = "self") -> dict[str, str]:
    """Maps each hierarchy, named by its controllers, to the process's cgroup in it."""
    with open(f"/proc/{pid}/cgroup") as file:
        return {name: path for _, name, path in (line.rstrip("\n").split(":", 2) for line in file)}


def is_v2() -> bool:
    return os.path.exists(f"{TOP}/cgroup.controllers")


def can_open(device_path: str) -> bool:
    """Whether this process may open a device.

    access(2) consults the devices cgroup, v1 or v2, without waking a GPU as open(2) would."""
    return os.access(device_path, os.R_OK | os.W_OK)


def is_forbidden(device_path: str) -> bool:
    return os.path.exists(device_path) and not can_open(device_path)


def v2_path(cgroup: str) -> str | None:
    """Returns the folder of a v2 cgroup, or None if it is out of view.

    The mount may show only a part of the hierarchy, as it does inside a Mesos container."""
    with open("/proc/self/mountinfo", errors="replace") as file:
        roots = [fields[3] for fields in map(str.split, file) if fields[4] == TOP]
    if not roots or not is_within(cgroup, roots[-1]):
        return None
    return os.path.normpath(os.path.join(TOP, os.path.relpath(cgroup, roots[-1])))


@contextmanager
def opened(hierarchy: str, cgroup: str) -> Iterator[str]:
    """Yields a path to the cgroup, even if its v1 hierarchy is not mounted where this process can see."""
    if hierarchy == UNIFIED:
        if (path := v2_path(cgroup)) is None:
            raise OSError(errno.EXDEV, f"Not visible under {TOP}", cgroup)
        yield path
        return
    fd = linux.mount_detached("cgroup", hierarchy.split(","))
    try:
        yield f"/proc/self/fd/{fd}{cgroup}"
    finally:
        os.close(fd)


def join(hierarchy: str, cgroup: str) -> None:
    with opened(hierarchy, cgroup) as path, open(f"{path}/cgroup.procs", "w") as file:
        file.write("0")


def leave_devices_cgroup() -> None:
    """Moves this process to the top of the v1 devices hierarchy, if there is one."""
    if own_cgroups().get("devices", "/") != "/":
        join("devices", "/")


def leave_container() -> bool:
    """Moves this process to the top of every hierarchy, as far as it can.

    Returns whether the process will now outlive the Mesos container or the service that it was in."""
    try:
        own, inits = own_cgroups(), own_cgroups(1)
        # A container's own root filesystem is removed with it.
        is_free = os.path.samefile("/", "/proc/1/root")
    except OSError:
        return False
    # A PID 1 that is in the same container is the container's own, and all the others die with it.
    if any(path != "/" and is_within(own[name], path) for name, path in inits.items()):
        is_free = False
    # The real top of v2 lacks this file. Any other top is a cgroup namespace's, which cannot be left.
    if is_v2() and os.path.exists(f"{TOP}/cgroup.type"):
        return False
    for hierarchy in (name for name, path in own.items() if path != "/"):
        try:
            join(hierarchy, "/")
        except OSError:
            # Beside v1, the unified hierarchy is not what a container is destroyed by.
            is_free = is_free and hierarchy == UNIFIED and not is_v2()
    return is_free


def mount_v1(hierarchy: str) -> str:
    """Mounts a v1 hierarchy under the names that a booted host gives it, and returns the mount's path."""
    os.mkdir(top := f"{TOP}/{hierarchy.removeprefix('name=')}")
    linux.mount("cgroup", top, "cgroup", options=hierarchy)
    for controller in hierarchy.split(",") if "," in hierarchy else ():
        os.symlink(hierarchy, f"{TOP}/{controller}")
    return top


def enable_controllers(path: str, controllers: Collection[str]) -> None:
    """Makes v2 controllers available to the children of `path`."""
    if missing := set(controllers) - set(read_text(f"{path}/cgroup.subtree_control").split()):
        if path != TOP:
            enable_controllers(os.path.dirname(path), missing)
        with open(f"{path}/cgroup.subtree_control", "w") as file:
            file.write(" ".join(f"+{name}" for name in sorted(missing)))


def _kill_members(path: str, deadline: float) -> None:
    """Kills a cgroup's processes, and waits until the deadline for them to end.

    They are killed in lots, because each takes a descriptor."""
    pids = list(map(int, read_text(f"{path}/cgroup.procs").split()))
    for first in range(0, len(pids), _KILLED_AT_ONCE):
        is_last = first + _KILLED_AT_ONCE >= len(pids)
        _kill_lot(path, pids[first : first + _KILLED_AT_ONCE], deadline if is_last else 0)


def _kill_lot(path: str, pids: list[int], deadline: float) -> None:
    pidfds = {}
    for pid in pids:
        with suppress(OSError):
            pidfds[pid] = os.pidfd_open(pid)
    # Read again, because a number may have passed to another process before its pidfd was opened.
    still = map(int, read_text(f"{path}/cgroup.procs").split())
    members = [pidfds[pid] for pid in still if pid in pidfds]
    for pidfd in members:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(pidfd, signal.SIGKILL)
    for pidfd in members:
        wait_readable(pidfd, deadline - time.monotonic())
    for pidfd in pidfds.values():
        os.close(pidfd)


def destroy(path: str, deadline: float) -> bool:
    """Kills what is in the cgroup and removes it. The kernel refuses to remove one that has a process,
    so True proves that its processes are gone, whichever PID namespace they were in."""
    while True:
        try:
            for folder, _, _ in os.walk(path, topdown=False):
                _kill_members(folder, deadline)
                os.rmdir(folder)
            return True
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.ENOENT, errno.ENODEV):
                raise
            if time.monotonic() > deadline:
                return False
            # The kernel gives no notice when a dead process has finally left a v1 cgroup.
            time.sleep(_RETRY_SECONDS)
