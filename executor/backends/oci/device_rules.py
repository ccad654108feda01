"""A task's v1 device rules, for where the runtime cannot write them.

crun and runc always allow mknod of every device. The kernel refuses that rule below a cgroup that
denies any device, which is how Slurm keeps a job to its GPUs.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from executor.backends.runtime_files import is_crun
from isolators.edits import Device

# null, zero, full, random, urandom, tty, ptmx and the terminals.
_STANDARD = ("1:3", "1:5", "1:7", "1:8", "1:9", "5:0", "5:2", "136:*")


def _write(path: str, rule: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(rule.encode())


def runtime_is_refused(cgroup: str) -> bool:
    """Whether the kernel would refuse the runtime's rules in this cgroup. It finds out by writing that
    rule."""
    try:
        _write(f"{cgroup}/devices.allow", "c *:* m")
    except PermissionError:
        return True
    return False


def leave_to_us(spec: dict[str, Any], program: str) -> list[str]:
    """Changes the spec so that the runtime leaves the inherited rules alone. Returns the flags for that."""
    resources = spec["linux"]["resources"]
    if is_crun(program):
        del resources["devices"]
        return []
    # runc takes no rules to mean deny all. The flag only makes it pass over a rule that is refused.
    resources["devices"] = [{"allow": True, "access": "rwm"}]
    return ["--rootless=true"]


def enforce(cgroup: str, devices: Iterable[Device]) -> None:
    """Allows the cgroup only the standard devices and these. Call it between `create` and `start`, before any
    of the task has run."""
    _write(f"{cgroup}/devices.deny", "a")
    for numbers in _STANDARD:
        with suppress(PermissionError):
            _write(f"{cgroup}/devices.allow", f"c {numbers} rw")
    for device in devices:
        _write(f"{cgroup}/devices.allow", f"{device.kind} {device.major}:{device.minor} {device.access}")
