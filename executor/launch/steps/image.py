"""Finds the task's image, and pulls or unpacks it if the host lacks it."""

from contextlib import AbstractContextManager
from functools import partial

from executor import cleanup
from executor.images.model import Image
from executor.job.keys.program import is_local_image
from executor.job.keys.supervision import DockerCheck
from executor.launch.steps import Launch
from executor.state import records

UNDONE_BY = (cleanup.remove_folders,)
"""The image stays in the store. The note that keeps `gc` off its layers goes with the task's folder."""


def _permit_mount(launch: Launch, path: str) -> AbstractContextManager[str]:
    from executor.launch.mount_policy import permitted

    request = launch.request
    assert request.confinement
    return permitted(path, request.confinement, launch.config, request.state_dir, launch.record.scratch)


def _find(launch: Launch, reference: str) -> Image:
    from executor.images.request import ImageRequest

    state_dir, is_trusted = launch.request.state_dir, launch.is_trusted
    is_pinned = not is_trusted and is_local_image(reference)
    return launch.backend.find_image(
        ImageRequest(
            reference=reference,
            state_dir=state_dir,
            settings=launch.config.images,
            hold=records.gc_protector(state_dir, launch.record.id),
            path=launch.host_path(reference, writable=False, is_image=True) if is_pinned else None,
            pull=launch.job.pull,
            auth=launch.job.registry_auth,
            host_credentials=launch.may_use_host_credentials(reference),
            trusted=is_trusted,
            is_early=launch.request.only_fetches,
            scratch=launch.record.scratch,
            permit_mount=None if is_trusted else partial(_permit_mount, launch, reference),
        )
    )


def run(launch: Launch) -> None:
    if launch.job.image:
        launch.image = _find(launch, launch.job.image)
        check = launch.request.docker_check
        if check and check.test is None and check != DockerCheck():
            launch.image.require_whole_config("change the image's health check")
    elif launch.request.rootfs:
        launch.image = Image(layers=[launch.request.rootfs])
    else:
        launch.image = None
