"""Keeps the runtime, which is root, from making a mount point where a job's submitter could not.

The runtime follows links to each mount point, and makes what is missing there. Inside a volume that would
write to the host as root. So each mount point gets a path that has no link and that the submitter cannot
change, and none may be inside a volume.
"""

import os
import stat

from msgspec.structs import replace

from executor import cleanup
from executor.backends.oci.overlay import KERNEL_FOLDERS
from executor.launch.steps import Launch
from isolators.base.paths import is_within
from isolators.base.rootfs import Root
from isolators.edits import Mount, plain_path
from isolators.errors import Invalid
from isolators.resources import SHM

UNDONE_BY = (cleanup.remove_folders,)
"""The mount points are made in the task's overlay."""


def _refusal(path: str, why: str, remedy: str = "Choose another path in the task.") -> Invalid:
    return Invalid(f"on the team's scheduler only root may have a mount at {path}, {why}", remedy)


def _is_the_kernels(path: str) -> bool:
    return any(is_within(path, folder) for folder in KERNEL_FOLDERS)


def _is_folder(mount: Mount) -> bool:
    return mount.host_path is None or os.path.isdir(mount.host_path)


def _fixed_in_image(rootfs: Root, mount: Mount) -> str:
    """Makes the mount point, and holds it open. The overlay then keeps that path as it is, even if the image
    is a folder that its owner changes."""
    try:
        (rootfs.make_folder if _is_folder(mount) else rootfs.make_file)(mount.container_path)
        with rootfs.locate(mount.container_path) as at:
            os.open(at.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=at.folder_fd)
            return at.path
    except OSError as error:
        problem = f"cannot make {mount.container_path} in the image: {error.strerror}"
        raise Invalid(problem, "Remove what is in its way.") from error


def _check_only_root_can_change(path: str) -> None:
    """Refuses a path on the host's own filesystem that someone could swap for a link."""
    while (folder := os.path.dirname(path)) != path:
        if os.path.exists(folder):
            found = os.lstat(folder)
            is_guarded = found.st_mode & stat.S_ISVTX and os.path.exists(path) and not os.lstat(path).st_uid
            if found.st_uid or not stat.S_ISDIR(found.st_mode) or (found.st_mode & 0o022 and not is_guarded):
                remedy = (
                    "A task with no image sees the host's files already. Mount it elsewhere, or use an image."
                )
                raise _refusal(path, f"since others can change {folder}", remedy)
        path = folder


def run(launch: Launch) -> None:
    job, edits, places = launch.job, launch.edits, dict[Mount, str]()
    jobs_own = {plain_path(each.container_path) for each in job.volumes} | {
        plain_path(t.path) for t in job.tmpfs
    }
    for device in edits.devices:
        if not is_within(device.path, "/dev") or is_within(device.path, SHM):
            raise _refusal(device.path, "which is no place for a device")
    for mount in edits.mounts:
        place = path = plain_path(mount.container_path)
        if not _is_the_kernels(path):
            place = _fixed_in_image(launch.rootfs, mount) if launch.image else os.path.realpath(path)
        if path in jobs_own or place != path:
            if place == "/" or (_is_the_kernels(place) and not is_within(place, SHM)):
                raise _refusal(place, "which the container itself needs")
            if not (launch.image or _is_the_kernels(place)):
                _check_only_root_can_change(place)
        places[mount] = place
    for outer in (mount for mount in places if mount.host_path and _is_folder(mount)):
        for inner, place in places.items():
            written = plain_path(inner.container_path), plain_path(outer.container_path)
            is_by_design = jobs_own.isdisjoint(written) and is_within(*written)
            if place != places[outer] and is_within(place, places[outer]) and not is_by_design:
                raise _refusal(
                    place, f"which is inside the mount at {places[outer]}", "Mount them side by side."
                )
    mounts = (replace(mount, container_path=place) for mount, place in places.items())
    launch.edits = replace(edits, mounts=sorted(mounts, key=lambda mount: mount.container_path.count("/")))
