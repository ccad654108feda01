"""Finds the host's device nodes that a job or the operator names, or that a privileged task gets."""

import os
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress

from msgspec.structs import replace

from isolators.base.cgroups.host_cgroups import is_forbidden
from isolators.base.volumes import split_device
from isolators.edits import Device, plain_path
from isolators.errors import Failure, Invalid
from isolators.gpu.inventory.kernel import character_majors, drm_nodes, gpu_addresses

_NVIDIA_MAJOR, _DRM_MAJOR = 195, 226
# Every container has its own of these. The numbered terminals are the host's screen, which a systemd in the
# container would take over.
_NOT_PASSED_ON = r"/dev/(pts|shm|mqueue|null|zero|full|u?random|tty[0-9]*|console|ptmx)"


def parts(entry: str) -> tuple[str, str, str]:
    """Reads an entry as the host's path, the task's path and the access."""
    return split_device(entry) if entry.startswith("/dev/") else (entry, entry, "rw")


def _gpu_majors() -> set[int]:
    return {_NVIDIA_MAJOR, *(major for name, major in character_majors().items() if "nvidia" in name)}


def _described(path: str, found: os.stat_result) -> Device:
    """Returns the device of a node, with that node's owner and mode."""
    return Device(
        path,
        os.major(found.st_rdev),
        os.minor(found.st_rdev),
        "b" if stat.S_ISBLK(found.st_mode) else "c",
        mode=found.st_mode & 0o777,
        uid=found.st_uid,
        gid=found.st_gid,
    )


def named_by(entry: str, granted: Collection[Device] = ()) -> Iterator[Device]:
    """Yields the devices that an entry names. A folder stands for its character devices alone.

    A node that the task has been `granted` with its GPUs is left out, since the task has it already. A
    folder also leaves out the DRM nodes of NVIDIA's other GPUs."""
    path, inner, access = parts(entry)
    inside = [f"{folder}/{name}" for folder, _, names in os.walk(path) for name in sorted(names)]
    gpu_majors, granted_at = _gpu_majors(), {device.path: device for device in granted}
    withheld = {os.makedev(node.major, node.minor) for pci in gpu_addresses() for node in drm_nodes(pci)}
    withheld -= {os.makedev(device.major, device.minor) for device in granted}
    for node in inside if os.path.isdir(path) else [path]:
        target = plain_path(f"{inner}/{node.removeprefix(path)}")
        # The grant has the node's true numbers, even where the host's node is missing or stale.
        if own := granted_at.get(plain_path(node)):
            if target != own.path:
                yield replace(own, path=target, host_path=node)
            continue
        found = os.stat(node) if os.path.exists(node) else None
        is_block = found is not None and node == path and stat.S_ISBLK(found.st_mode)
        if not found or not (is_block or stat.S_ISCHR(found.st_mode)):
            if node == path:
                what = "a character device, a folder of them or a block device"
                raise Invalid(
                    f"{path} is not {what}" if found else f"there is no {path}", "Correct the path."
                )
        elif node != path and found.st_rdev in withheld:
            continue
        elif not is_block and (os.major(found.st_rdev) in gpu_majors or found.st_rdev in withheld):
            raise Invalid(
                f"{node} is the NVIDIA driver's, and comes only with a grant",
                "This task's grant does not have it. Leave it out, or choose GPUs with --gpus device=N."
                if granted
                else "Ask for GPUs instead.",
            )
        elif is_forbidden(node):
            raise Failure(
                f"the cgroup that gpuexec runs in does not allow {node}",
                "Add it to the agent's --allowed_devices.",
            )
        else:
            yield replace(_described(target, found), access=access, host_path=node if inner != path else None)


def all_but_gpus() -> Iterator[Device]:
    """Yields every device that this process may use, except those that come only with a grant of GPUs.

    None is opened to find that out, because opening a watchdog or a tape drive sets it going."""
    closed = {_DRM_MAJOR, *_gpu_majors()}
    for folder, subfolders, names in os.walk("/dev"):
        subfolders[:] = (name for name in subfolders if not re.fullmatch(_NOT_PASSED_ON, f"{folder}/{name}"))
        for path in sorted(f"{folder}/{name}" for name in names):
            with suppress(FileNotFoundError):
                mode = (found := os.lstat(path)).st_mode
                is_wanted = stat.S_ISBLK(mode) or (
                    stat.S_ISCHR(mode) and os.major(found.st_rdev) not in closed
                )
                if (
                    is_wanted
                    and not re.fullmatch(_NOT_PASSED_ON, path)
                    and os.access(path, os.R_OK | os.W_OK)
                ):
                    yield _described(path, found)
