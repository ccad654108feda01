"""Writes Edits as an OCI runtime spec."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from executor.backends.launched import Process
from executor.backends.oci.binds import FOLLOW_HOST
from executor.backends.oci.seccomp import default_profile
from executor.backends.runtime_files import identity_spec
from isolators.base.storage import read_text
from isolators.edits import Device, Edits, Limits, Mount, User
from isolators.errors import Failure

INIT_PATH, LOADER_PATH = "/dev/init", "/dev/keeper"
DOCKER_LIFELINE = "/dev/lifeline"
PING_GROUPS = "net.ipv4.ping_group_range"

_INIT_PROCESSES = 2
_CPU_PERIOD_US = 100_000
_HARDENED = ["nosuid", "noexec", "nodev"]
_KERNEL_MOUNTS = (
    ("/proc", "proc", _HARDENED),
    ("/dev", "tmpfs", ["nosuid", "strictatime", "mode=755", "size=65536k"]),
    ("/dev/pts", "devpts", ["nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5"]),
    ("/dev/mqueue", "mqueue", _HARDENED),
)


class HostFeatures(NamedTuple):
    """What the spec must know of this host, beyond the task's Edits."""

    keepers: tuple[str, ...]
    """The host's paths of the init and of the dynamic loader, or none if the command is to be PID 1."""
    cgroups_path: str
    cgroup_mounts: Mapping[str, str]
    swap_accounting: bool


def mount_spec(mount: Mount) -> dict[str, Any]:
    options = [*mount.options, "ro" if mount.read_only else "rw"]
    if mount.host_path is None:
        return {"destination": mount.container_path, "type": "tmpfs", "source": "tmpfs", "options": options}
    options += ["rbind"] if FOLLOW_HOST in options else ["rbind", "rprivate"]
    return {
        "destination": mount.container_path,
        "type": "bind",
        "source": mount.host_path,
        "options": options,
    }


def device_spec(device: Device) -> dict[str, Any]:
    numbers = {"major": device.major, "minor": device.minor}
    rights = {"fileMode": device.mode, "uid": device.uid, "gid": device.gid}
    return {"path": device.path, "type": device.kind, **numbers, **rights}


def device_rule(device: Device) -> dict[str, Any]:
    numbers = {"major": device.major, "minor": device.minor}
    return {"allow": True, "type": device.kind, **numbers, "access": device.access}


def _own_mounts(host: HostFeatures, writable_sys: bool) -> list[Mount]:
    keepers = zip((INIT_PATH, LOADER_PATH), host.keepers, strict=False)
    mounts = [Mount(path, source, read_only=True) for path, source in keepers]
    if "/sys/fs/cgroup" not in host.cgroup_mounts:
        mounts.append(Mount("/sys/fs/cgroup", options=(*_HARDENED, "mode=755", "size=64k")))
    # Programs size their thread pools and heaps from these. The rules in `devices` keep others' GPUs closed.
    return mounts + [
        Mount(path, source, not writable_sys or path.endswith("/devices"), tuple(_HARDENED))
        for path, source in host.cgroup_mounts.items()
    ]


def resources_spec(edits: Edits, swap_accounting: bool, *, has_init: bool) -> dict[str, Any]:
    limits = edits.limits or Limits()
    rules = map(device_rule, edits.devices)
    resources: dict[str, Any] = {"devices": [{"allow": False, "access": "rwm"}, *rules]}
    if limits.memory:
        resources["memory"] = {"limit": int(limits.memory)}
        if swap_accounting:
            resources["memory"]["swap"] = limits.memory + (limits.swap or 0)
        elif len(read_text("/proc/swaps").splitlines()) > 1:
            raise Failure(
                "this host swaps but does not account for it, so it cannot limit memory",
                "Boot with swapaccount=1.",
            )
    cpu = {"shares": limits.cpu_shares, "cpus": limits.cpuset, "mems": limits.memory_nodes}
    if limits.cpus:
        cpu |= {"quota": round(limits.cpus * _CPU_PERIOD_US), "period": _CPU_PERIOD_US}
    if cpu := {key: value for key, value in cpu.items() if value}:
        resources["cpu"] = cpu
    if limits.pids:
        resources["pids"] = {"limit": limits.pids + (_INIT_PROCESSES if has_init else 0)}
    return resources


def process_spec(process: Process, edits: Edits) -> dict[str, Any]:
    assert edits.privileges
    return {
        "args": process.argv,
        "env": [f"{name}={value}" for name, value in process.env.items()],
        "cwd": process.cwd,
        **identity_spec(process.user, edits.privileges.capabilities, edits.privileges.ambient),
        "rlimits": [
            {"type": f"RLIMIT_{r.name.upper()}", "soft": r.soft, "hard": r.hard}
            for r in (edits.limits or Limits()).rlimits
        ],
        "noNewPrivileges": edits.privileges.no_new_privileges,
    }


def init_spec(user: User) -> dict[str, Any]:
    """Returns the process that keeps a container up while the task's own are started one by one.

    The init's one child, the keeper, is the dynamic loader. It is asked to load the lifeline, which is its
    descriptor 3, and so waits until the supervisor closes that. It needs nothing of the image's."""
    return {
        "args": [INIT_PATH, "--", LOADER_PATH, "/proc/self/fd/3"],
        "cwd": "/",
        "user": {"uid": user.uid, "gid": user.gid, "additionalGids": user.groups},
        "env": ["PATH=/dev"],
        "capabilities": {"bounding": []},
        "noNewPrivileges": True,
    }


def container_spec(root: str, edits: Edits, first: Mapping[str, Any], host: HostFeatures) -> dict[str, Any]:
    """Returns the container's OCI spec. `first` is the process that becomes its PID 1."""
    privileges = edits.privileges
    assert privileges
    namespaces = ["mount", "pid", "uts", "cgroup"]
    if not edits.host_ipc:
        namespaces.append("ipc")
    if edits.no_network:
        namespaces.append("network")
    linux: dict[str, Any] = {
        "namespaces": [{"type": kind} for kind in namespaces],
        "devices": list(map(device_spec, edits.devices)),
        # Otherwise crun cuts every volume off from the host's mounts, whatever its own options are.
        "rootfsPropagation": FOLLOW_HOST,
        "cgroupsPath": host.cgroups_path,
        "resources": resources_spec(edits, host.swap_accounting, has_init=bool(host.keepers)),
        "maskedPaths": privileges.masked_paths,
        "readonlyPaths": privileges.read_only_paths,
    }
    if privileges.seccomp == "default":
        linux["seccomp"] = default_profile(privileges.capabilities)
    if edits.no_network:
        # As in Docker, any user may listen on a low port of the task's own, and ping.
        linux["sysctl"] = {"net.ipv4.ip_unprivileged_port_start": "0", PING_GROUPS: "0 2147483647"}
    sysfs = "/sys", "sysfs", [*_HARDENED, "rw" if privileges.writable_sys else "ro"]
    kernel_mounts = [
        {"destination": path, "type": kind, "source": kind, "options": options}
        for path, kind, options in (*_KERNEL_MOUNTS, sysfs)
    ]
    mounts = list(map(mount_spec, (*_own_mounts(host, privileges.writable_sys), *edits.mounts)))
    return {
        "ociVersion": "1.0.2",
        "root": {"path": root, "readonly": edits.read_only_root},
        **({"hostname": edits.hostname} if edits.hostname else {}),
        "process": first,
        "mounts": kernel_mounts + mounts,
        "linux": linux,
    }
