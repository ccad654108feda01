"""Where a task's cgroups go, and how they are read and removed. The OCI runtime writes the limits.

Left alone, a runtime puts a container at the top of each hierarchy, outside the Mesos container or
whatever else holds the caller. So it is shown a /sys/fs/cgroup whose top is where the task belongs.
"""

import errno
import os
import signal
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress

from msgspec import Struct

from isolators.base import cgroup_leaf, cgroup_search, linux
from isolators.base.child import wait_readable
from isolators.base.paths import is_within
from isolators.base.storage import read_text
from isolators.edits import Device
from isolators.errors import Failure

TOP = "/sys/fs/cgroup"
UNIFIED = ""
_V2_LEAF = "task"
_RETRY_SECONDS = 0.005
_KILLED_AT_ONCE = 256


def own_cgroups(pid: int | str = "self") -> dict[str, str]:
    """Maps each hierarchy, named by its controllers, to the process's cgroup in it."""
    with open(f"/proc/{pid}/cgroup") as file:
        return {name: path for _, name, path in (line.rstrip("\n").split(":", 2) for line in file)}


def is_v2() -> bool:
    return os.path.exists(f"{TOP}/cgroup.controllers")


def can_open(device_path: str) -> bool:
    """access(2) consults the devices cgroup, v1 or v2, without waking a GPU as open(2) would."""
    return os.access(device_path, os.R_OK | os.W_OK)


def is_forbidden(device_path: str) -> bool:
    return os.path.exists(device_path) and not can_open(device_path)


def _namespace() -> int:
    return os.stat("/proc/self/ns/cgroup").st_ino


def _v2_path(cgroup: str) -> str | None:
    """The mount may show only a part of the hierarchy, as it does inside a Mesos container."""
    with open("/proc/self/mountinfo", errors="replace") as file:
        roots = [fields[3] for fields in map(str.split, file) if fields[4] == TOP]
    if not roots or not is_within(cgroup, roots[-1]):
        return None
    return os.path.normpath(os.path.join(TOP, os.path.relpath(cgroup, roots[-1])))


@contextmanager
def opened(hierarchy: str, cgroup: str) -> Iterator[str]:
    """Yields a path to the cgroup, even if its v1 hierarchy is not mounted where this process can see."""
    if hierarchy == UNIFIED:
        if (path := _v2_path(cgroup)) is None:
            raise OSError(errno.EXDEV, f"Not visible under {TOP}", cgroup)
        yield path
        return
    fd = linux.mount_detached("cgroup", hierarchy.split(","))
    try:
        yield f"/proc/self/fd/{fd}{cgroup}"
    finally:
        os.close(fd)


def mount_v1(hierarchy: str) -> str:
    """Mounts it under the names that a booted host gives it."""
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
    """Waits for them to end until the deadline. They go in lots, because each takes a descriptor."""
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
    so True proves that they are all gone, whichever PID namespace they were in."""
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


def _in_agents_container(limited: Collection[str]) -> tuple[str, tuple[str, ...]]:
    """Readies a Mesos container's v2 cgroup to hold tasks. Returns it, and the controllers they can have."""
    own = own_cgroups()[UNIFIED]
    if own.startswith("/../") and _v2_path(own) == TOP:
        # The agent makes the namespace before it moves us into our cgroup, which is then outside it. Under
        # `nsdelegate`, systemd's default, the kernel moves no process to or from such a cgroup.
        linux.unshare(linux.CLONE_NEWCGROUP)
        own = "/"
    if os.path.basename(own) == cgroup_leaf.EXECUTOR_CGROUP:
        own = os.path.dirname(own)
    path = _v2_path(own)
    # Any other cgroup may be the agent's own, whose processes are not ours to move.
    if not path or not (path == TOP or os.path.basename(own) == cgroup_leaf.MESOS_LEAF):
        return own, ()
    offered = cgroup_leaf.offered(path)
    # The first task does this even if only a later one of its group needs it. By then a runtime would be at
    # work, and a process that it had just put in a task's cgroup could be taken out again.
    if not offered & {"pids", "cpuset"} or cgroup_search.is_real_top(path) or not cgroup_leaf.vacate(path):
        return own, ()
    usable = offered & set(limited)
    # For memory alone the container's own limit will do.
    return own, tuple(sorted(usable)) if usable - {"memory"} else ()


class TaskCgroups(Struct, frozen=True):
    """One task's cgroups: where they are, what they have counted, and how to remove them."""

    name: str
    parents: dict[str, str]
    namespace: int
    controllers: tuple[str, ...]
    """Those that can limit the task."""
    leaf: str = _V2_LEAF
    """On v2, the one below `name` that has the processes."""

    @classmethod
    def plan(cls, name: str, limited: Collection[str], *, confined: bool) -> "TaskCgroups":
        """`limited` names the controllers that have a limit. A `confined` task never leaves the
        caller's cgroup, whose own limits then stand in for any that cannot be set beneath it."""
        own = own_cgroups()
        if is_v2():
            if confined:
                parent, usable = _in_agents_container(limited)
                return cls(name, {UNIFIED: parent}, _namespace(), usable)
            if not limited:
                return cls(name, {UNIFIED: own[UNIFIED]}, _namespace(), ())
            # A v2 cgroup that has processes cannot have limited children, so the task goes beside it.
            return cls(name, {UNIFIED: os.path.dirname(own[UNIFIED])}, _namespace(), tuple(limited))
        # crun starts no process in a container whose freezer it cannot read.
        wanted = {"devices", "freezer", "memory", "cpuacct", *limited}
        parents = {key: path for key, path in own.items() if wanted & set(key.split(","))}
        present = {controller for key in parents for controller in key.split(",")}
        if missing := {"devices", *(() if confined else limited)} - present:
            raise Failure(
                f"this host has no {' or '.join(sorted(missing))} cgroup controller",
                f"Mount cgroup v2, or that v1 controller, under {TOP}.",
            )
        return cls(name, parents, _namespace(), tuple(sorted(present)))

    @classmethod
    def none(cls) -> "TaskCgroups":
        """For a user who is not root, whose task stays in the caller's."""
        return cls("", {}, _namespace(), ())

    def as_made_for(self, pid: int) -> "TaskCgroups":
        """In place of these, the cgroups that someone else made for a container with this init."""
        paths = {hierarchy: path for hierarchy, path in own_cgroups(pid).items() if hierarchy in self.parents}
        parents = {hierarchy: os.path.dirname(path) for hierarchy, path in paths.items()}
        return TaskCgroups(
            os.path.basename(max(paths.values())), parents, self.namespace, self.controllers, ""
        )

    @property
    def runtime_path(self) -> str:
        """The OCI cgroupsPath, for a runtime that runs after `expose`."""
        return f"/{_V2_LEAF if UNIFIED in self.parents else self.name}"

    def expect_moves(self, child: int) -> None:
        """The first move into any cgroup waits for an RCU grace period, some 15 ms, and those soon after it
        do not. Moving a child to where it already is gets that over with before the runtime's."""
        for hierarchy, cgroup in own_cgroups().items():
            if hierarchy in self.parents:
                with (
                    suppress(OSError),
                    opened(hierarchy, cgroup) as at,
                    open(f"{at}/cgroup.procs", "w") as file,
                ):
                    file.write(str(child))
                return

    def expose(self) -> dict[str, str]:
        """Replaces /sys/fs/cgroup in a private mount namespace. Returns where the task should see each
        of its cgroups, and where that is here."""
        if UNIFIED in self.parents:
            with opened(UNIFIED, self.parents[UNIFIED]) as parent:
                try:
                    enable_controllers(parent, self.controllers)
                except OSError as error:
                    raise Failure(
                        f"cannot enable the {' and '.join(self.controllers)} controller in {parent}: "
                        f"{error.strerror}",
                        "Run gpuexec in a cgroup whose parent has it and no processes, or drop the limit.",
                    ) from error
                os.makedirs(f"{parent}/{self.name}/{_V2_LEAF}")
                linux.bind(f"{parent}/{self.name}", TOP)
            return {TOP: f"{TOP}/{_V2_LEAF}"}
        linux.unshare(linux.CLONE_NEWCGROUP)
        while os.path.ismount(TOP):
            linux.detach(TOP)
        linux.mount("tmpfs", TOP, "tmpfs", options="mode=755")
        visible: dict[str, str] = {}
        for hierarchy in self.parents:
            os.mkdir(own := f"{mount_v1(hierarchy)}/{self.name}")
            visible |= {f"{TOP}/{controller}": own for controller in hierarchy.split(",")}
        return visible

    @contextmanager
    def _own(self, controller: str) -> Iterator[str | None]:
        for hierarchy, parent in self.parents.items():
            if hierarchy == UNIFIED or controller in hierarchy.split(","):
                with opened(hierarchy, parent) as path:
                    yield f"{path}/{self.name}" + (f"/{self.leaf}" if hierarchy == UNIFIED else "")
                return
        yield None

    def read(self, controller: str, v1_file: str, v2_file: str | None = None) -> str:
        with self._own(controller) as path:
            name = v2_file if UNIFIED in self.parents else v1_file
            return read_text(f"{path}/{name}") if path and name else ""

    def _counter(self, controller: str, v1_file: str, v2_file: str, key: str) -> int | None:
        lines = map(str.split, self.read(controller, v1_file, v2_file).splitlines())
        return next((int(words[1]) for words in lines if words[:1] == [key]), None)

    def members(self) -> list[int]:
        return list(map(int, self.read("devices", "cgroup.procs", "cgroup.procs").split()))

    def cpu_seconds(self) -> float | None:
        if nanoseconds := self.read("cpuacct", "cpuacct.usage"):
            return int(nanoseconds) / 1e9
        microseconds = self._counter("cpu", "", "cpu.stat", "usage_usec")
        return None if microseconds is None else microseconds / 1e6

    def memory_used(self) -> int:
        """With no memory controller, the sum of its processes' resident pages."""
        if counted := self.read("memory", "memory.usage_in_bytes", "memory.current"):
            return int(counted)
        pages = (read_text(f"/proc/{pid}/statm").split()[1:2] for pid in self.members())
        return sum(int(count) for counts in pages for count in counts) * os.sysconf("SC_PAGE_SIZE")

    def accounts_swap(self) -> bool:
        """Asked after `expose`."""
        names = f"{TOP}/memory/memory.memsw.limit_in_bytes", f"{TOP}/memory.swap.max"
        return any(map(os.path.exists, names))

    def oom_kills(self) -> int:
        return self._counter("memory", "memory.oom_control", "memory.events", "oom_kill") or 0

    def peak_memory(self) -> int | None:
        return int(self.read("memory", "memory.max_usage_in_bytes", "memory.peak") or 0) or None

    def denied(self, devices: Collection[Device]) -> list[Device]:
        """Only v1 lists its rules."""
        rules = [line.split() for line in self.read("devices", "devices.list").splitlines()]
        allowed = {numbers for kind, numbers, access in rules if kind in "ac" and "rw" in access}
        return [
            device
            for device in (devices if rules else ())
            if not allowed & {"*:*", f"{device.major}:*", f"{device.major}:{device.minor}"}
        ]

    def remove(self, seconds: float, *, planned_here: bool = False) -> bool:
        """Returns whether every process of the task is known to be gone. Only the process that planned
        them is sure what their paths mean, because a namespace's number is used again once it has ended."""
        deadline = time.monotonic() + seconds
        return all(self._remove_from(hierarchy, deadline, planned_here) for hierarchy in self.parents)

    def _remove_from(self, hierarchy: str, deadline: float, planned_here: bool) -> bool:
        parent = self.parents[hierarchy]
        seems_in_view = self.namespace == _namespace() and bool(hierarchy != UNIFIED or _v2_path(parent))
        if seems_in_view:
            with opened(hierarchy, parent) as path:
                if planned_here or os.path.isdir(f"{path}/{self.name}"):
                    return destroy(f"{path}/{self.name}", deadline)
        # A damaged record must not aim the search at anything else.
        if not self.name.startswith("gpuexec-") or (hierarchy == UNIFIED and not is_v2()):
            return False
        with (
            nullcontext(TOP) if hierarchy == UNIFIED else opened(hierarchy, "") as mounted,
            cgroup_search.real_top(mounted) as top,
        ):
            if top is None:
                return seems_in_view
            return all(destroy(path, deadline) for path in cgroup_search.find(top, self.name))
