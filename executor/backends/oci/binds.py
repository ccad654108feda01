"""Readies what is mounted below a volume: read-only if the volume is, and reachable if it is automounted.

Runtimes cannot be asked to make submounts read-only: crun 0.17 ignores `rro`, and some builds of later
versions fail on it. So the runtime is given a copy of the mounts that is read-only already.
"""

import errno
import os
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from executor.backends.oci.overlay import KERNEL_FOLDERS
from isolators.base import linux, log
from isolators.base.paths import is_within
from isolators.edits import Mount

if TYPE_CHECKING:
    from isolators.base.mount_table import Mounted

FOLLOW_HOST = "rslave"

# statvfs and mount give these the same bits. A remount clears those that it does not repeat.
_KEPT_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC


def _mounted() -> list["Mounted"]:
    from isolators.base import mount_table

    return mount_table.read()


def _automounts() -> list["Mounted"]:
    with open("/proc/self/mountinfo", "rb") as file:
        has_any = b" - autofs " in file.read()
    return [mounted for mounted in _mounted() if mounted.kind == "autofs"] if has_any else []


def _mount_now(volume: Mount, automounts: list["Mounted"]) -> None:
    for automount in automounts:
        if "indirect" in automount.options:
            log.warning(
                "in the read-only volume %s, the task cannot enter what %s has not mounted yet. "
                "Give each such folder as a volume of its own.",
                volume.container_path,
                automount.path,
            )
        else:
            with suppress(OSError):
                os.stat(f"{automount.path}/.")


def with_automounts(mounts: list[Mount]) -> list[Mount]:
    """Returns the mounts, changed so that the task can enter automounted folders in its volumes.

    The host mounts such a folder in its own namespace, so a volume that has one must follow the host's
    mounts. Those would arrive writable, so a read-only volume has its folders mounted now instead."""
    automounts, result = _automounts(), []
    for mount in mounts:
        source = automounts and mount.host_path and os.path.realpath(mount.host_path)
        below = [automount for automount in automounts if source and is_within(automount.path, source)]
        if mount.read_only:
            _mount_now(mount, below)
        follows = below and not mount.read_only
        result.append(replace(mount, options=(*mount.options, FOLLOW_HOST)) if follows else mount)
    return result


def reconnect_automounts(init: int, mounts: list[Mount]) -> None:
    """Makes the host's automounts work in a task with no image. crun cuts all of a container's root off from
    the host's mounts."""
    replaced = [*KERNEL_FOLDERS, *(os.path.realpath(mount.container_path) for mount in mounts)]
    for path in (automount.path for automount in _automounts()):
        if not any(is_within(path, folder) for folder in replaced):
            # The kernel refuses this for a mount that follows the host's already, as under runc.
            with suppress(OSError):
                linux.copy_propagation(path, f"/proc/{init}/root{path}")


def _remount_each_read_only(top: str) -> None:
    for path in {mounted.path for mounted in _mounted() if is_within(mounted.path, top)}:
        try:
            kept = os.statvfs(path).f_flag & _KEPT_FLAGS
            linux.mount("", path, flags=linux.MS_REMOUNT | linux.MS_BIND | linux.MS_RDONLY | kept)
        except OSError as error:
            # Another mount covers it, so the task cannot reach it either.
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EINVAL):
                raise


def _read_only_copy(source: str, copy: str) -> str:
    os.makedirs(copy)
    linux.bind(source, copy)
    linux.mount("", copy, flags=linux.MS_REC | linux.MS_PRIVATE)
    try:
        linux.restrict_mount(copy, ["ro"], recursive=True)
    except OSError as error:
        # The call is missing before Linux 5.12, and a seccomp profile of that age refuses it.
        if error.errno not in (errno.ENOSYS, errno.EPERM):
            raise
        _remount_each_read_only(os.path.realpath(copy))
    return copy


def prepare(mounts: list[Mount], scratch: str) -> list[Mount]:
    """Returns the mounts to give the runtime. The caller must be in a private mount namespace."""
    return [
        replace(mount, host_path=_read_only_copy(mount.host_path, f"{scratch}/read-only/{number}"))
        if mount.read_only and mount.host_path and os.path.isdir(mount.host_path)
        else mount
        for number, mount in enumerate(with_automounts(mounts))
    ]
