"""Checks that tasks can use the host's RDMA devices, and prints the flags that a Mesos agent needs."""

import json
import os
import shlex
from collections.abc import Iterator, Sequence

from executor.config import Config
from executor.doctor.findings import Finding
from isolators.base.units import Size
from isolators.base.volumes import split_device
from isolators.rdma.adapters import CONNECTION_MANAGER, Adapter, adapters, device_at
from isolators.rdma.isolator import ENOUGH_LOCKED_MEMORY, MORE_LOCKED_MEMORY, node_obstacle
from isolators.resources import UNLIMITED, can_set, inherited_limit

_CHECK = "rdma"


def offered_adapters(config: Config) -> list[Adapter]:
    return [adapter for adapter in adapters() if adapter.matches(config.filesystem.rdma)]


def _for_every_task(config: Config) -> Iterator[str]:
    """Yields the paths that filesystem.devices stands for. An agent that closes one fails every task."""
    for path in (split_device(entry)[0] for entry in config.filesystem.devices if entry.startswith("/dev/")):
        yield path
        yield from (f"{folder}/{name}" for folder, _, names in os.walk(path) for name in sorted(names))


def _agent_flags(nodes: Sequence[str]) -> str:
    """Returns advice for an agent. Mesos takes each node by its own path, and stops at one that is absent."""
    access = {"read": True, "write": True, "mknod": True}
    allowed = {"allowed_devices": [{"device": {"path": path}, "access": access} for path in nodes]}
    flag = f"--allowed_devices={shlex.quote(json.dumps(allowed, separators=(',', ':')))}"
    return f"A Mesos agent needs linux/devices in its --isolation, and these among its devices: {flag}"


def _locked_memory(config: Config) -> Iterator[Finding]:
    most = UNLIMITED if can_set("memlock", UNLIMITED) else inherited_limit("memlock")
    configured, remedy = config.resources.rlimits.get("memlock"), MORE_LOCKED_MEMORY
    if configured and configured.soft < most:
        most, remedy = configured.soft, "Raise memlock in the config's resources.rlimits."
    if most < ENOUGH_LOCKED_MEMORY:
        detail = f"tasks may lock only {Size(most)} of memory, so RDMA will fail to register more"
        yield Finding(_CHECK, "warning", detail, remedy)


def rdma(config: Config) -> Iterator[Finding]:
    """Reports on the host's RDMA devices. A host that has none gets no finding."""
    if not (offered := offered_adapters(config)):
        if present := adapters():
            names = ", ".join(adapter.name for adapter in present)
            # An empty list is how an operator turns RDMA off, while any other that fits nothing is a mistake.
            if config.filesystem.rdma:
                detail = f"filesystem.rdma fits none of {names}, so NCCL falls back to TCP"
                yield Finding(_CHECK, "warning", detail, "Correct the config.")
            else:
                yield Finding(_CHECK, "ok", f"filesystem.rdma keeps {names} from tasks")
        return
    usable = []
    for adapter in offered:
        if obstacle := node_obstacle(adapter.node):
            yield Finding(_CHECK, "warning", f"{adapter.name} {obstacle.problem}", obstacle.remedy)
        else:
            usable.append(adapter)
    if not usable:
        return
    # A port that is down now is listed too, so that the agent needs no restart when the port comes up.
    paths = (*(adapter.node for adapter in offered if adapter.node), CONNECTION_MANAGER)
    every = dict.fromkeys(map(os.path.realpath, (*paths, *_for_every_task(config))))
    flags = _agent_flags([path for path in every if device_at(path)])
    network = config.filesystem.network
    up = [adapter for adapter in usable if adapter.is_up]
    reachable = [each.name for each in up if network == "host" or not each.is_ethernet]
    if not up:
        detail = f"no port of {', '.join(each.name for each in usable)} is active, so NCCL falls back to TCP"
        yield Finding(_CHECK, "warning", detail, f"Check the cables and the subnet manager. {flags}")
    elif network == "none" or not reachable:
        detail = f"tasks get no RDMA device, because filesystem.network is {network}"
        yield Finding(_CHECK, "warning", detail, "Give them the host's network, or set filesystem.rdma = [].")
        return
    else:
        yield Finding(_CHECK, "ok", f"a GPU task gets the nearest of {', '.join(reachable)}", flags)
    if not device_at(CONNECTION_MANAGER):
        detail = f"{CONNECTION_MANAGER} is missing, so programs that use librdmacm will fail"
        yield Finding(_CHECK, "warning", detail, "Run `modprobe rdma_ucm`, and do so at each boot.")
    yield from _locked_memory(config)
