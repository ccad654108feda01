"""Adds the task's volumes and tmpfs mounts, and a home folder for a user who has none to write to."""

import os

from msgspec.structs import replace

from executor import cleanup
from executor.launch.steps import Launch
from isolators.edits import Mount
from isolators.resources import SHM

UNDONE_BY = (cleanup.remove_folders,)
"""Volumes with no name are in the task's scratch folder. Named volumes and host folders are the user's, and
stay. The note that a named volume is in use goes with the task's folder."""


def run(launch: Launch) -> None:
    request, job, image, container = launch.request, launch.job, launch.image, launch.container
    mounts = list(map(job.resources(launch.config.resources).mount_of, job.tmpfs))
    wants_home = job.user and launch.user.uid and "HOME" not in (*request.base_env, *job.env)
    if job.volumes or wants_home or (image and image.config.volumes):
        from executor.launch.volume_folders import TaskVolumes

        volumes = TaskVolumes(
            request, launch.config, launch.record, launch.rootfs, launch.owner, launch.host_path
        )
        mounts = volumes.mounts(image) + mounts
        if wants_home and (home := volumes.home(container.env["HOME"], launch.user)):
            mounts.append(home)
            launch.user = replace(launch.user, home=home.container_path)
            container = replace(container, env={**container.env, "HOME": launch.user.home}, user=launch.user)
    if job.ipc == "host" and all(mount.container_path != SHM for mount in mounts):
        mounts.append(Mount(SHM, os.path.realpath(SHM), options=("nosuid", "nodev")))
    launch.container = replace(container, volumes=[*container.volumes, *mounts])
