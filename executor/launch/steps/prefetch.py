"""Stores the image and the code of a job that is still in the queue, and starts nothing."""

from executor import cleanup
from executor.launch.steps import Launch, code, image

UNDONE_BY = (cleanup.remove_folders,)
"""The images stay in the store. The note that keeps `gc` off their layers goes with the task's folder."""


def run(launch: Launch) -> None:
    if launch.job.project and launch.job.project.image:
        code.pull(launch, launch.job.project.image)
    image.run(launch)
