"""Keeps a child that calls NVML away from the GPUs that it is not about.

NVML opens every GPU that it can when it starts, and holds them. Each open can take seconds or hang, and a
GPU that is held cannot be reset. But it passes over a node that it may not open.
"""

import os
from collections.abc import Collection

from isolators.base import linux, log, userns
from isolators.base.cgroups.host_cgroups import can_open
from isolators.errors import Failure
from isolators.gpu.inventory import kernel

_LOCKED_FLAGS = os.ST_NOSUID | os.ST_NOEXEC | os.ST_RDONLY


def hide_other_gpus(minors: Collection[int]) -> None:
    """Leaves this process able to open only the GPUs with these minors.

    It remounts the other nodes as `nodev` in a mount namespace of its own, which needs no cgroup and no root.
    The nodes still look right, so NVML does not try to make them again."""
    others = list(filter(can_open, map(kernel.gpu_node, kernel.node_minors() - set(minors))))
    if not others:
        return
    try:
        if os.geteuid() != 0:
            userns.enter()
        linux.enter_private_mounts()
        for path in others:
            linux.bind(path, path)
            # A user namespace may add to a mount's restrictions, but must repeat those that it has.
            kept = os.statvfs(path).f_flag & _LOCKED_FLAGS
            linux.mount("", path, flags=linux.MS_REMOUNT | linux.MS_BIND | linux.MS_NODEV | kept)
    except (Failure, OSError) as error:
        # A process that cannot do this cannot make a container either, so it is only listing the GPUs.
        log.info("NVML will open every GPU, because the others cannot be hidden: %s", error)
