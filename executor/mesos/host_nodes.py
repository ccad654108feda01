"""Brings the host's device nodes into the /dev of an executor that has its own root filesystem.

Mesos puts only a few nodes there, so the executor would take the host for one that lacks the others. Bringing
a node opens nothing, since the agent's cgroup still decides which devices can be used.
"""

import os
from collections.abc import Iterator
from contextlib import suppress

from executor.config import Config
from isolators.base import linux, log
from isolators.base.cgroups.host_cgroups import can_open
from isolators.base.host_view import HostView
from isolators.base.paths import is_within
from isolators.base.volumes import split_device
from isolators.filesystem import INFINIBAND

_REMEDY = "The agent needs each node in --allowed_devices, and linux/devices in --isolation."


def _missing_here(path: str, view: HostView) -> Iterator[tuple[str, str]]:
    """Yields each node that the host has at or below `path` and this /dev lacks, with its source."""
    source = view.elsewhere(path) if is_within(path, "/dev") else None
    if source is None or not os.path.exists(source) or os.path.exists(path):
        return
    inside = [f"{folder}/{name}" for folder, _, names in os.walk(source) for name in sorted(names)]
    for node in inside if os.path.isdir(source) else [source]:
        yield os.path.normpath(path + node.removeprefix(source)), node


def _bring(path: str, source: str) -> None:
    # Only root can do this. Whoever needs the node later says that it is missing.
    with suppress(OSError):
        os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
        os.mknod(path)
        linux.bind(source, path)


def bring_nodes(config: Config, view: HostView) -> None:
    """Brings the nodes that tasks may be given, and warns of any that every task should get and will not."""
    listed = [split_device(entry)[0] for entry in config.filesystem.devices if entry.startswith("/dev/")]
    for_every_task = [node for path in listed for node in _missing_here(path, view)]
    on_request = [node for path in (INFINIBAND, *config.policy.devices) for node in _missing_here(path, view)]
    # A closed node that is for every task would fail them all. Any other is brought, so that a task which
    # wants it is told that it is closed.
    closed = {node for node in for_every_task if not can_open(node[1])}
    for path, source in {*for_every_task, *on_request} - closed:
        _bring(path, source)
    if lacking := [path for path, _ in for_every_task if not os.path.exists(path)]:
        log.warning("tasks do not get these of filesystem.devices: %s. %s", ", ".join(lacking), _REMEDY)
    for path in listed:
        if not os.path.exists(path) and view.elsewhere(path) is None:
            log.warning(
                "tasks do not get %s, if the host has it: the executor cannot see it. %s", path, _REMEDY
            )
