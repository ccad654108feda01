"""Picks a task's backend. This is the one place that knows them all, and each is imported only when used."""

import os

from executor.backends.contract import Backend
from executor.config import Config
from executor.job.request import TaskRequest
from executor.state.records import TaskRecord
from isolators.errors import EXIT_USAGE, Invalid, require_root


def name_for(request: TaskRequest, config: Config) -> str | None:
    """Returns the name of the task's backend, as its record keeps it. With None, the task gets the usual one:
    `oci` with an image and `host` without, which are one class."""
    image = request.job.image
    # Docker's daemon follows a job's paths as root, which would lend a team's users its rights.
    is_configured = image and os.geteuid() == 0 and not request.submitter
    name = request.backend or (config.runtime.backend if is_configured else None)
    if name == "docker":
        if not image:
            raise Invalid(
                "the docker backend needs an image", "Give one, or leave out --backend.", EXIT_USAGE
            )
        require_root("use the docker backend", "Use sudo, or leave out --backend.")
    elif name == ("host" if request.has_image else "oci"):
        problem = "the host backend takes no image" if image else "the oci backend needs an image"
        raise Invalid(problem, "Leave out --backend, and the right one is chosen.", EXIT_USAGE)
    return name


def backend_named(name: str | None, *, rootless: bool) -> type[Backend]:
    if rootless:
        from executor.backends.rootless.backend import RootlessBackend

        return RootlessBackend
    if name == "docker":
        from executor.backends.docker.backend import DockerBackend

        return DockerBackend
    from executor.backends.oci.backend import OciBackend

    return OciBackend


def backend_of(record: TaskRecord) -> type[Backend]:
    return backend_named(record.backend, rootless=record.rootless)
