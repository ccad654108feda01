"""Begins what the isolators are told of the container: its root, user, variables and sandbox."""

import os

from executor.config import CONFIG_FOLDER
from executor.launch.steps import Launch
from isolators.base import programs
from isolators.contract import ContainerConfig
from isolators.edits import Mount

UNDONE_BY = ()


def run(launch: Launch) -> None:
    request, job, image = launch.request, launch.job, launch.image
    env = {"PATH": programs.SYSTEM_PATH, "HOME": launch.user.home}
    if image:
        env |= {"HOSTNAME": job.hostname or os.uname().nodename} | image.config.variables
    launch.container = ContainerConfig(
        rootfs=launch.rootfs,
        has_image=image is not None,
        image_id=image.id if image else None,
        env={**env, **request.base_env, **job.env, **job.gpus.variables},
        job_env=job.env,
        sandbox=Mount(request.sandbox_path, launch.record.sandbox) if request.sandbox_path else None,
        private_paths=[request.state_dir, CONFIG_FOLDER, *request.private_paths],
        user=launch.user,
    )
