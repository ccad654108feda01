"""Pins: private mounts of what a host path led to when it was checked.

A task or another user can swap a link into a path at any time. A pin is where no task can reach, so what was
checked is what gets mounted. Only the launcher makes pins, in its own mount namespace.
"""

import os

from executor.config import Config
from executor.job.request import Confinement
from executor.launch.policy import check_host_path, check_mountable, full_path
from isolators.base import linux, storage
from isolators.base.paths import is_within
from isolators.errors import Invalid


def pin(fd: int, scratch: str) -> str:
    """Mounts an open file or folder where no task can reach, and returns the path of that mount."""
    handle = f"/proc/self/fd/{fd}"
    path = f"{storage.make_folder(f'{scratch}/pins')}/{storage.random_name()}"
    (os.mkdir if os.path.isdir(handle) else os.mknod)(path)
    linux.bind(handle, path)
    return path


def pinned_host_path(
    path: str,
    writable: bool,
    confinement: Confinement,
    config: Config,
    state_dir: str,
    scratch: str,
    *,
    only_listed: bool = False,
    is_image: bool = False,
) -> str:
    """Checks a job's host path against the policy, and returns a pin of what the path leads to.

    `only_listed` is for a squashfs image, which must be in one of the operator's own host paths."""
    full = full_path(path, confinement)
    # The path is checked before it is opened, so that a job cannot learn what exists where it may not look.
    check_host_path(path, os.path.realpath(full), writable, confinement, config, state_dir)
    try:
        fd = os.open(full, os.O_PATH)
    except OSError as error:
        if confinement.submitter:
            from executor.launch.own_rights import unreadable

            # The reason would tell what is in a folder that the submitter cannot enter.
            raise unreadable(confinement.submitter, path, is_image=is_image) from error
        raise Invalid(f"cannot use {path}: {error.strerror}", "Check the path.") from error
    try:
        check_host_path(
            path, os.readlink(handle := f"/proc/self/fd/{fd}"), writable, confinement, config, state_dir
        )
        if confinement.submitter and not is_within(os.readlink(handle), confinement.open_paths[0]):
            from executor.launch.own_rights import check_readable

            check_readable(confinement.submitter, path, full, fd, is_image=is_image)
        if only_listed:
            check_mountable(os.readlink(handle), confinement, config)
        return pin(fd, scratch)
    finally:
        os.close(fd)
