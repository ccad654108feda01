"""Writes Edits as a Docker HostConfig. Rlimits and variables are not in it: they go with each process."""

import json
from collections.abc import Mapping
from typing import Any

from executor.backends.oci.binds import FOLLOW_HOST
from executor.backends.oci.seccomp import default_profile
from isolators.edits import Edits

# Docker's name for each of the OCI spec's limits.
_LIMITS = {
    "Memory": ("memory", "limit"),
    "MemorySwap": ("memory", "swap"),
    "CpuShares": ("cpu", "shares"),
    "CpuQuota": ("cpu", "quota"),
    "CpuPeriod": ("cpu", "period"),
    "CpusetCpus": ("cpu", "cpus"),
    "CpusetMems": ("cpu", "mems"),
    "PidsLimit": ("pids", "limit"),
}
# Docker 20.10 refuses these. The task's processes get them all the same, since runc is told each one's own.
_TOO_NEW = "CAP_PERFMON", "CAP_BPF", "CAP_CHECKPOINT_RESTORE"


def bind(source: str, target: str, read_only: bool = True) -> dict[str, Any]:
    return {"Type": "bind", "Source": source, "Target": target, "ReadOnly": read_only}


def host_config(
    edits: Edits, resources: Mapping[str, Any], sources: Mapping[str, str], nodes: Mapping[str, str]
) -> dict[str, Any]:
    """Returns the HostConfig. `resources` is that table of the OCI spec. `sources` and `nodes` say, by path
    in the container, where the daemon finds each bind mount and device."""
    privileges = edits.privileges
    assert privileges
    seccomp = (
        json.dumps(default_profile(privileges.capabilities))
        if privileges.seccomp == "default"
        else "unconfined"
    )
    security = [f"seccomp={seccomp}"]
    if privileges.no_new_privileges:
        security.append("no-new-privileges")
    limits = {name: resources.get(table, {}).get(key) for name, (table, key) in _LIMITS.items()}
    if limits["Memory"] and not limits["MemorySwap"]:
        limits["MemorySwap"] = -1
    return {name: value for name, value in limits.items() if value} | {
        "Mounts": [
            bind(sources[m.container_path], m.container_path, m.read_only)
            | ({"BindOptions": {"Propagation": FOLLOW_HOST}} if FOLLOW_HOST in m.options else {})
            for m in edits.mounts
            if m.host_path
        ],
        # Docker's own default is noexec.
        "Tmpfs": {
            m.container_path: ",".join(["exec", *m.options, "ro" if m.read_only else "rw"])
            for m in edits.mounts
            if m.host_path is None
        },
        "Devices": [
            {
                "PathOnHost": nodes[device.path],
                "PathInContainer": device.path,
                "CgroupPermissions": device.access,
            }
            for device in edits.devices
        ],
        "CapAdd": [name for name in privileges.capabilities if name not in _TOO_NEW],
        "SecurityOpt": security,
        "MaskedPaths": list(privileges.masked_paths),
        "ReadonlyPaths": list(privileges.read_only_paths),
        "ReadonlyRootfs": edits.read_only_root,
        "NetworkMode": "none" if edits.no_network else "host",
        "IpcMode": "host" if edits.host_ipc else "private",
    }
