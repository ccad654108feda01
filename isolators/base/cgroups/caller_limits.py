"""Copies the limits of the caller's v2 cgroup to a task that cannot be below it, and warns of the change."""

import os
from contextlib import suppress

from isolators.base import linux, log
from isolators.base.cgroups.host_cgroups import v2_path
from isolators.base.storage import read_text

_FILES = (
    *("memory.max", "memory.high", "memory.swap.max", "cpu.max", "cpu.weight"),
    *("cpuset.cpus", "cpuset.mems", "io.max", "pids.max"),
)
_DEFAULT_WEIGHT = "cpu.weight", "100"
# Ingress, egress and the two for bind, where systemd attaches IPAddressDeny= and the like. A device filter
# is not lost: a task gets no device that its caller cannot open.
_NETWORK_HOOKS = (0, 1, 8, 9)
_NETWORK = "the network rules"
_DELEGATE = "Give its systemd unit Delegate=yes."


def _limits(cgroup: str) -> list[tuple[str, str]]:
    path = v2_path(cgroup)
    lines = [(name, line) for name in _FILES if path for line in read_text(f"{path}/{name}").splitlines()]
    return [(name, v) for name, v in lines if v and not v.startswith("max") and (name, v) != _DEFAULT_WEIGHT]


def _has_network_rules(cgroup: str) -> bool:
    with suppress(OSError):
        return any(linux.programs_attached(v2_path(cgroup) or "", hook) for hook in _NETWORK_HOOKS)
    return False


def carry_over(cgroup: str, sibling_path: str, whose: str) -> None:
    """Copies a cgroup's limits to its sibling, and warns of what differs.

    A copy counts apart from the original, so two tasks can use twice the limit between them."""
    for name, value in (limits := _limits(cgroup)):
        with open(f"{sibling_path}/{name}", "w") as file:
            file.write(value)
    # systemd limits the processes of every service, whether or not anyone asked.
    copied = ", ".join(dict.fromkeys(name for name, _ in limits if name != "pids.max"))
    changes = []
    if copied:
        changes.append(f"has a separate copy of its {copied}")
    if _has_network_rules(cgroup):
        changes.append(f"is not under {_NETWORK} there")
    if changes:
        where = os.path.basename(cgroup)
        log.warning(
            "%s runs beside the cgroup %s, and %s. %s", whose, where, " and ".join(changes), _DELEGATE
        )


def warn_of_loss(cgroup: str, whose: str, remedy: str) -> None:
    """Warns that a container which someone else has placed is free of the limits of the caller's cgroup."""
    lost = list(dict(_limits(cgroup)))
    if _has_network_rules(cgroup):
        lost.append(_NETWORK)
    if lost:
        where = os.path.basename(cgroup)
        log.warning(
            "%s is outside the cgroup %s, and so free of %s. %s", whose, where, ", ".join(lost), remedy
        )
