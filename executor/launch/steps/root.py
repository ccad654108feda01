"""Opens the files that the task will start with: an overlay of its image, or the executor's own files."""

from executor import cleanup
from executor.launch.steps import Launch

UNDONE_BY = (cleanup.end_container, cleanup.remove_folders)
"""The overlay's folders are in the task's scratch folder. Docker starts a container to show its image."""


def run(launch: Launch) -> None:
    launch.rootfs = launch.backend.open_root(launch.image)
