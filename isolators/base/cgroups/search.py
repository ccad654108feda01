"""Finds a task's cgroup by its name, from a cgroup namespace or a mount that does not show it.

A path means nothing outside the namespace that it was read in. But a file handle names a cgroup to the
kernel itself, through any mount of its hierarchy, so root can open the hierarchy's real top and look there.
"""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from isolators.base import linux

# Since Linux 5.5 a cgroup's handle is its 64-bit id, and a hierarchy's top is the first.
_KERNFS_HANDLE = 0xFE
_TOP_ID = (1).to_bytes(8, sys.byteorder)


def is_real_top(path: str) -> bool:
    """Whether a cgroup is the top of its hierarchy, and not just of a namespace or a mount.

    Only v1's top has release_agent, and only v2's top has cgroup.controllers without cgroup.type."""
    v1_top, v2, v2_below = (
        os.path.exists(f"{path}/{name}") for name in ("release_agent", "cgroup.controllers", "cgroup.type")
    )
    return v1_top or (v2 and not v2_below)


@contextmanager
def real_top(mounted: str) -> Iterator[str | None]:
    """Yields a path to the top of the hierarchy that `mounted` is in, or None if that is out of reach."""
    if is_real_top(mounted):
        yield mounted
        return
    try:
        fd = linux.open_by_handle(mounted, _KERNFS_HANDLE, _TOP_ID)
    except OSError:
        yield None
        return
    try:
        yield path if is_real_top(path := f"/proc/self/fd/{fd}") else None
    finally:
        os.close(fd)


def find(top: str, name: str) -> list[str]:
    """Returns every cgroup of that name below `top`.

    Finding none proves that a task is gone, so a cgroup that cannot be listed is an error."""

    def unless_removed(error: OSError) -> None:
        if error.errno not in (errno.ENOENT, errno.ENODEV):
            raise error

    return [f"{folder}/{name}" for folder, names, _ in os.walk(top, onerror=unless_removed) if name in names]
