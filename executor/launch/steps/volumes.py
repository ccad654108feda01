"""Adds the task's volumes and tmpfs mounts, and a home folder for a user who has none to write to."""

import os

from msgspec.structs import replace

from executor import cleanup
from executor.launch.steps import Launch
from isolators.base.users import home_in
from isolators.edits import Mount
from isolators.resources import SHM

UNDONE_BY = (cleanup.remove_folders,)
"""Volumes with no name are in the task's scratch folder. Named volumes and host folders are the user's, and
stay. The note that a named volume is in use goes with the task's folder."""


def _named_home(launch: Launch, mounts: list[Mount]) -> str:
    """Returns the home that the image's ENV names, or else the /etc/passwd that the task will see."""
    if launch.image and (home := launch.image.config.variables.get("HOME")):
        return home
    for mount in (*mounts, *(volume.mount() for volume in launch.config.filesystem.volumes)):
        if mount.container_path == "/etc/passwd" and mount.host_path and os.path.exists(mount.host_path):
            return home_in(mount.host_path, launch.user.uid)
    return launch.user.home


def run(launch: Launch) -> None:
    request, job, image, container = launch.request, launch.job, launch.image, launch.container
    mounts = list(map(job.resources(launch.config.resources).mount_of, job.tmpfs))
    is_home_set = "HOME" in (*request.base_env, *job.env)
    wants_home, volumes = job.user and launch.user.uid and not is_home_set, None
    if job.volumes or wants_home or (image and image.config.volumes):
        from executor.launch.volume_folders import TaskVolumes

        volumes = TaskVolumes(
            request, launch.config, launch.record, launch.rootfs, launch.owner, launch.host_path
        )
        mounts = volumes.mounts(image) + mounts
    if not is_home_set:
        home = _named_home(launch, mounts)
        if volumes and wants_home and (made := volumes.home(home, launch.user)):
            mounts.append(made)
            home = made.container_path
        launch.user = replace(launch.user, home=home)
        container = replace(container, env={**container.env, "HOME": home}, user=launch.user)
    if job.ipc == "host" and all(mount.container_path != SHM for mount in mounts):
        mounts.append(Mount(SHM, os.path.realpath(SHM), options=("nosuid", "nodev")))
    launch.container = replace(container, volumes=[*container.volumes, *mounts])
