"""Gives a task RDMA devices, or tells it why not. Without them NCCL falls back to TCP and says nothing.

A task gets each device's `uverbs` node, and `rdma_cm`. It never gets `umad` or `issm`, which manage the
fabric itself.
"""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from isolators.base import log, userns
from isolators.base.cgroups.host_cgroups import can_open
from isolators.base.units import Size
from isolators.contract import ContainerConfig
from isolators.edits import Edits
from isolators.errors import Failure, Invalid
from isolators.filesystem import Network
from isolators.rdma import listings, nearness
from isolators.rdma.adapters import CONNECTION_MANAGER, Adapter, adapters, device_at

VARIABLE = "GPUEXEC_RDMA"
ENOUGH_LOCKED_MEMORY = Size(1 << 30)
"""Below this a task is warned. Hosts either keep the kernel's few MiB or lift the limit altogether."""
MORE_LOCKED_MEMORY = (
    "Raise `memlock` in /etc/security/limits.conf or LimitMEMLOCK= in the unit, or give gpuexec "
    "CAP_SYS_RESOURCE."
)

_AGENT_FLAGS = "`gpuexec doctor` on the host prints the flags that a Mesos agent needs."


class Obstacle(NamedTuple):
    """Why a task cannot use a device. `problem` completes a sentence that starts with the device's name."""

    problem: str
    remedy: str


_DOWN = Obstacle("has no active port", "Check its cable, and the fabric's subnet manager.")


def node_obstacle(path: str | None) -> Obstacle | None:
    """Says why this process cannot pass a device's node on to a task, or returns None if it can."""
    if path is None:
        return Obstacle("has no node for programs to open", "Run `modprobe ib_uverbs` on the host.")
    if device_at(path) is None:
        return Obstacle("has no node in the /dev that gpuexec sees", _AGENT_FLAGS)
    if not can_open(path):
        return Obstacle("is closed to gpuexec, by its node's mode or by a cgroup", _AGENT_FLAGS)
    return None


def _explained(obstacles: dict[Adapter, Obstacle]) -> Obstacle:
    """Joins the obstacles of several devices, and names together those that have the same one."""
    names: dict[Obstacle, list[str]] = {}
    for adapter, obstacle in obstacles.items():
        names.setdefault(obstacle, []).append(adapter.name)
    subjects = {key: f"each of {', '.join(same)}" if same[1:] else same[0] for key, same in names.items()}
    return Obstacle(
        "; ".join(f"{subject} {obstacle.problem}" for obstacle, subject in subjects.items()),
        " ".join(dict.fromkeys(obstacle.remedy for obstacle in names)),
    )


def _warn_of_locked_memory(container: ContainerConfig) -> None:
    limits, privileges = container.others.limits, container.others.privileges
    assert limits and privileges
    held = privileges.ambient if container.user.uid else privileges.capabilities
    # The kernel honours this capability only in the host's own user namespace.
    if "CAP_IPC_LOCK" in held and not userns.is_inside():
        return
    for limit in limits.rlimits:
        if limit.name == "memlock" and limit.soft < ENOUGH_LOCKED_MEMORY:
            log.warning(
                "the task may lock only %s of memory, so RDMA will fail to register more. %s "
                "With --rdma none, NCCL uses TCP.",
                Size(limit.soft),
                MORE_LOCKED_MEMORY,
            )


class RdmaIsolator:
    """Chooses a task's RDMA devices, and hides the others. It must be told what all other isolators give."""

    name = "rdma"

    def __init__(
        self,
        asked: str,
        offered: Sequence[str],
        network: Network,
        scratch: str,
        is_open_to_user: Callable[[str], bool] = lambda _: True,
    ) -> None:
        """`asked` is the job's `rdma`. `offered` has patterns of the names that `auto` and `all` choose from.

        `is_open_to_user` says whether the job's author could open a node, for a job that must be lent no
        rights."""
        self._asked, self._offered, self._network = asked, offered, network
        self._scratch, self._is_open_to_user = scratch, is_open_to_user

    def _node_obstacle(self, path: str | None) -> Obstacle | None:
        obstacle = node_obstacle(path)
        if path and not obstacle and not self._is_open_to_user(path):
            return Obstacle("is closed to the job's submitter", "The operator can change its node's mode.")
        return obstacle

    def _obstacles(self, wanted: Sequence[Adapter]) -> dict[Adapter, Obstacle]:
        found = {}
        for adapter in wanted:
            if obstacle := self._node_obstacle(adapter.node):
                found[adapter] = obstacle
            elif adapter.is_ethernet and self._network != "host":
                found[adapter] = Obstacle("needs the host's network, as RoCE does", "Use --network host.")
            elif not adapter.is_up and self._asked == "auto":
                found[adapter] = _DOWN
        return found

    def _demanded(self, present: list[Adapter]) -> tuple[list[Adapter], dict[Adapter, Obstacle]]:
        """Returns the usable devices that `all` or a list of names stands for, and why others are not."""
        if self._network == "none":
            raise Invalid(
                "a task whose network is none can have no RDMA device, which would be a way out",
                "Drop --rdma, or give the task a network.",
            )
        if self._asked == "all":
            wanted = [adapter for adapter in present if adapter.matches(self._offered)]
            if not wanted:
                within = " within the config's filesystem.rdma" if present else ""
                raise Failure(f"this host has no RDMA device{within}", "Use another host, or --rdma auto.")
        else:
            by_name, names = {adapter.name: adapter for adapter in present}, self._asked.split(",")
            if unknown := [name for name in names if name not in by_name]:
                raise Failure(
                    f"this host has no RDMA device {unknown[0]}; it has {', '.join(by_name) or 'none'}",
                    "Correct the name, or use --rdma auto.",
                )
            wanted = [by_name[name] for name in dict.fromkeys(names)]
        obstacles = self._obstacles(wanted)
        usable = [adapter for adapter in wanted if adapter not in obstacles]
        if not usable or (obstacles and self._asked != "all"):
            why = _explained(obstacles)
            raise Failure(f"the task cannot have its RDMA devices: {why.problem}", why.remedy)
        return usable, obstacles

    def check(self) -> None:
        """Refuses a job that demands devices which it cannot have. `auto` demands none."""
        if self._asked != "auto":
            self._demanded(adapters())

    def _as_demanded(self, present: list[Adapter]) -> list[Adapter]:
        chosen, obstacles = self._demanded(present)
        if obstacles:
            log.warning("some RDMA devices are left out: %s. %s", *_explained(obstacles))
        # A device that was named is wanted for work, while `all` often takes in ports that have no cable.
        down = {adapter: _DOWN for adapter in chosen if not adapter.is_up}
        if down and (self._asked != "all" or len(down) == len(chosen)):
            log.warning("RDMA may not work: %s. %s", *_explained(down))
        return chosen

    def _near_gpus(self, present: list[Adapter], container: ContainerConfig) -> list[Adapter]:
        # RDMA goes around the kernel's network, so it would be a way out for a task that must have none.
        if self._network == "none":
            return []
        offered = [adapter for adapter in present if adapter.matches(self._offered)]
        obstacles = self._obstacles(offered)
        chosen = nearness.nearest([each for each in offered if each not in obstacles], container.gpus)
        if obstacles and not chosen:
            log.warning(
                "the task gets no RDMA device, so NCCL will use TCP between hosts: %s. %s "
                "--rdma none silences this.",
                *_explained(obstacles),
            )
            return []
        # A spare port that has no cable is common, and is worth no warning while its neighbour works.
        for_each_gpu = (nearness.nearest(offered, [gpu]) for gpu in container.gpus)
        lost = [adapter for own in for_each_gpu if set(own) <= set(obstacles) for adapter in own]
        if lost:
            why = _explained({adapter: obstacles[adapter] for adapter in lost})
            log.warning("the task gets RDMA devices that are further from its GPUs: %s. %s", *why)
        return chosen

    def prepare(self, container: ContainerConfig) -> Edits:
        present, others = adapters(), container.others
        given = {device.host_path or device.path for device in others.devices}
        has_already = [adapter for adapter in present if adapter.node in given]
        if self._asked != "auto":
            chosen = self._as_demanded(present)
        else:
            # Whoever has listed a device's node, in the job or in the config, has made the choice.
            chosen = [] if has_already else self._near_gpus(present, container)
        nodes = [adapter.node for adapter in chosen if adapter.node]
        if chosen and os.path.exists(CONNECTION_MANAGER):
            if obstacle := self._node_obstacle(CONNECTION_MANAGER):
                log.warning("programs that use librdmacm will fail: rdma_cm %s. %s", *obstacle)
            else:
                nodes.append(CONNECTION_MANAGER)
        own = nearness.nearest_first(list(dict.fromkeys(chosen + has_already)), container.gpus)
        if not own:
            return Edits()
        _warn_of_locked_memory(container)
        names = [adapter.name for adapter in own]
        listed = {*names, *map(os.path.basename, (*nodes, *given))}
        taken = {*(d.path for d in others.devices), *(mount.container_path for mount in others.mounts)}
        return Edits(
            devices=[device for device in map(device_at, nodes) if device and device.path not in taken],
            mounts=[m for m in listings.narrowed_to(listed, self._scratch) if m.container_path not in taken],
            env={VARIABLE: ",".join(names)},
        )
