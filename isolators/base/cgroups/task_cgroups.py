"""One task's cgroups: how they are made, read and removed. The OCI runtime writes the limits.

Left alone, a runtime puts a container at the top of each hierarchy, outside the Mesos container or
whatever else holds the caller. So it is shown a /sys/fs/cgroup whose top is where the task belongs.
"""

import os
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from msgspec import Struct

from isolators.base import linux
from isolators.base.cgroups import caller_limits, placement, search
from isolators.base.cgroups.host_cgroups import (
    TOP,
    UNIFIED,
    destroy,
    is_v2,
    mount_v1,
    opened,
    own_cgroups,
    v2_path,
)
from isolators.base.storage import read_text
from isolators.edits import Device
from isolators.errors import Failure

_V2_LEAF = "task"


def _namespace() -> int:
    return os.stat("/proc/self/ns/cgroup").st_ino


class TaskCgroups(Struct, frozen=True):
    """One task's cgroups: where they are, what they have counted, and how to remove them."""

    name: str
    parents: dict[str, str]
    namespace: int
    controllers: tuple[str, ...]
    """The controllers that can limit the task."""
    leaf: str = _V2_LEAF
    """On v2, the cgroup below `name` that has the task's processes."""
    left: str = ""
    """On v2, the caller's cgroup if the task is beside it and not below."""

    @classmethod
    def plan(cls, name: str, limited: Collection[str], *, confined: bool) -> "TaskCgroups":
        """Chooses where a task's cgroups will be. `limited` names the controllers that have a limit.

        A `confined` task never leaves the caller's cgroup, whose own limits then stand in for any that cannot
        be set beneath it."""
        if is_v2():
            place = (placement.under_mesos if confined else placement.for_task)(limited)
            return cls(name, {UNIFIED: place.parent}, _namespace(), place.controllers, left=place.left)
        own = own_cgroups()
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
        """Returns no cgroups, for a user who is not root, whose task stays in the caller's cgroups."""
        return cls("", {}, _namespace(), ())

    def as_made_for(self, pid: int) -> "TaskCgroups":
        """Returns the cgroups that someone else made, in place of the planned ones, for the init `pid`."""
        paths = {hierarchy: path for hierarchy, path in own_cgroups(pid).items() if hierarchy in self.parents}
        parents = {hierarchy: os.path.dirname(path) for hierarchy, path in paths.items()}
        return TaskCgroups(
            os.path.basename(max(paths.values())), parents, self.namespace, self.controllers, ""
        )

    @property
    def runtime_path(self) -> str:
        """The OCI cgroupsPath, for a runtime that runs after `expose`."""
        return f"/{_V2_LEAF if UNIFIED in self.parents else self.name}"

    def open_callers_members(self) -> int | None:
        """Opens the file that moves a process into one of the caller's own cgroups, if that is allowed."""
        for hierarchy, cgroup in own_cgroups().items():
            if hierarchy in self.parents:
                with suppress(OSError), opened(hierarchy, cgroup) as at:
                    return os.open(f"{at}/cgroup.procs", os.O_WRONLY)
                break
        return None

    def expose(self) -> dict[str, str]:
        """Replaces /sys/fs/cgroup in a private mount namespace. Returns where the task should see each
        of its cgroups, and where that is here."""
        if UNIFIED in self.parents:
            with opened(UNIFIED, self.parents[UNIFIED]) as parent:
                os.makedirs(f"{parent}/{self.name}/{_V2_LEAF}")
                placement.hand_down(f"{parent}/{self.name}", self.controllers)
                if self.left:
                    caller_limits.carry_over(self.left, f"{parent}/{self.name}", "the task")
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

    def v2_folder(self) -> AbstractContextManager[str | None]:
        """Yields the folder of the cgroup that has the task's processes, or None without cgroup v2."""
        return self._own(UNIFIED)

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
        """Returns the task's memory in bytes. With no memory controller, resident pages are summed."""
        if counted := self.read("memory", "memory.usage_in_bytes", "memory.current"):
            return int(counted)
        pages = (read_text(f"/proc/{pid}/statm").split()[1:2] for pid in self.members())
        return sum(int(count) for counts in pages for count in counts) * os.sysconf("SC_PAGE_SIZE")

    def accounts_swap(self) -> bool:
        """Whether the task's swap can be limited. Call this only after `expose`."""
        names = f"{TOP}/memory/memory.memsw.limit_in_bytes", f"{TOP}/memory.swap.max"
        return any(map(os.path.exists, names))

    def oom_kills(self) -> int:
        return self._counter("memory", "memory.oom_control", "memory.events", "oom_kill") or 0

    def peak_memory(self) -> int | None:
        return int(self.read("memory", "memory.max_usage_in_bytes", "memory.peak") or 0) or None

    def denied(self, devices: Collection[Device]) -> list[Device]:
        """Returns the devices that the cgroup's rules deny. Only v1 lists its rules, so v2 gives none."""
        rules = [line.split() for line in self.read("devices", "devices.list").splitlines()]
        allowed = {numbers for kind, numbers, access in rules if kind in "ac" and "rw" in access}
        return [
            device
            for device in (devices if rules else ())
            if not allowed & {"*:*", f"{device.major}:*", f"{device.major}:{device.minor}"}
        ]

    def remove(self, seconds: float, *, planned_here: bool = False) -> bool:
        """Kills the task's processes and removes its cgroups. Returns whether all are known to be gone.

        Only the process that planned the cgroups is sure what their paths mean, because a namespace's number
        is used again once the namespace has ended."""
        deadline = time.monotonic() + seconds
        return all(self._remove_from(hierarchy, deadline, planned_here) for hierarchy in self.parents)

    def _remove_from(self, hierarchy: str, deadline: float, planned_here: bool) -> bool:
        parent = self.parents[hierarchy]
        seems_in_view = self.namespace == _namespace() and bool(hierarchy != UNIFIED or v2_path(parent))
        if seems_in_view:
            with opened(hierarchy, parent) as path:
                if planned_here or os.path.isdir(f"{path}/{self.name}"):
                    is_gone = destroy(f"{path}/{self.name}", deadline)
                    placement.give_back(path)
                    return is_gone
        # A damaged record must not aim the search at anything else.
        if not self.name.startswith("gpuexec-") or (hierarchy == UNIFIED and not is_v2()):
            return False
        with (
            nullcontext(TOP) if hierarchy == UNIFIED else opened(hierarchy, "") as mounted,
            search.real_top(mounted) as top,
        ):
            if top is None:
                return seems_in_view
            return all(destroy(path, deadline) for path in search.find(top, self.name))
