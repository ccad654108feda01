"""Makes the task's backend, and moves the launcher into a mount namespace of its own."""

from executor import cleanup
from executor.backends.choice import backend_of
from executor.launch.steps import Launch
from isolators.base import linux
from isolators.errors import step

UNDONE_BY = (cleanup.end_container, cleanup.remove_folders)
"""The Docker backend notes in the task's folder that Docker may have containers of the task's."""


def run(launch: Launch) -> None:
    launch.backend = backend_of(launch.record)(launch.request, launch.config, launch.record)
    with step("make a mount namespace"):
        linux.enter_private_mounts()
