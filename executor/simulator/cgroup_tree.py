"""A cgroup subtree that the simulation sees as the whole of /sys/fs/cgroup."""

import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from isolators.base import linux, storage
from isolators.base.cgroups import caller_limits, host_cgroups, placement
from isolators.base.cgroups.host_cgroups import TOP, UNIFIED

# These two can be mounted as v1 beside cgroup v2, and are all that a Mesos 1.11 agent needs for GPUs.
_V1_BESIDE_V2 = ("devices", "freezer")
_DELEGATED = {"cpu", "cpuset", "memory", "pids"}


class CgroupTree:
    """The simulated host's cgroups: one new folder in each of the machine's hierarchies."""

    def __init__(self, stack: ExitStack, force_v1: bool) -> None:
        """Makes the cgroups, and registers their removal with `stack`."""
        own, name = host_cgroups.own_cgroups(), f"gpuexec-simulator-{storage.random_name()}"
        self._is_v2 = host_cgroups.is_v2() and not force_v1
        left = ""
        if self._is_v2:
            place = placement.for_limits(())
            own, left = {UNIFIED: place.parent}, place.left
        elif host_cgroups.is_v2():
            own = {hierarchy: own.get(hierarchy, "/") for hierarchy in _V1_BESIDE_V2}
        self._paths: dict[str, Path] = {}
        for hierarchy, cgroup in own.items():
            if hierarchy != UNIFIED or self._is_v2:
                parent = Path(stack.enter_context(host_cgroups.opened(hierarchy, cgroup)))
            elif not (parent := Path(f"{TOP}/unified{cgroup}")).is_dir():
                continue
            # systemd hands down only the controllers that some unit uses, so ask the top what there is.
            for controller in _available(Path(TOP)) if self._is_v2 else ():
                with suppress(OSError):
                    host_cgroups.enable_controllers(str(parent), [controller])
            self._paths[hierarchy] = path = parent / name
            path.mkdir()
            stack.callback(placement.give_back, str(parent))
            stack.callback(lambda path=path: host_cgroups.destroy(str(path), time.monotonic() + 10))  # type: ignore[misc]
            if left:
                caller_limits.carry_over(left, str(path), "the simulated host")
            for file in ("cpuset.cpus", "cpuset.mems") if "cpuset" in hierarchy.split(",") else ():
                (path / file).write_text((parent / file).read_text())

    def thaw(self) -> None:
        """Lets every frozen process run again. Under cgroup v1, not even SIGKILL ends a frozen process."""
        folders = (Path(folder) for path in self._paths.values() for folder, _, _ in os.walk(path))
        for folder in folders:
            for file, thawed in (("freezer.state", "THAWED"), ("cgroup.freeze", "0")):
                with suppress(OSError):
                    (folder / file).write_text(thawed)

    def enter(self) -> None:
        """Moves the caller into the cgroups, and mounts them as the whole of /sys/fs/cgroup.

        The caller must be in a private mount namespace."""
        for path in self._paths.values():
            (path / "cgroup.procs").write_text("0")
        linux.unshare(linux.CLONE_NEWCGROUP)
        while os.path.ismount(TOP):
            linux.detach(TOP)
        if self._is_v2:
            linux.mount("cgroup2", TOP, "cgroup2")
            # Like a booted host, the top holds no process, so that its children can have limits.
            Path(TOP, "init").mkdir()
            Path(TOP, "init/cgroup.procs").write_text("0")
            host_cgroups.enable_controllers(TOP, _available(Path(TOP)))
            return
        linux.mount("tmpfs", TOP, "tmpfs", options="mode=755")
        for hierarchy in self._paths:
            if hierarchy == UNIFIED:
                os.mkdir(f"{TOP}/unified")
                linux.mount("cgroup2", f"{TOP}/unified", "cgroup2")
            else:
                host_cgroups.mount_v1(hierarchy)


def _available(path: Path) -> set[str]:
    return _DELEGATED & set((path / "cgroup.controllers").read_text().split())
