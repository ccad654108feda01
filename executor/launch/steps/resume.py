"""Gives the task $GPUEXEC_RESUME, its folder on shared storage, once any other task has left that folder."""

from executor import cleanup
from executor.launch import pins
from executor.launch.resume import choice
from executor.launch.steps import Launch
from isolators.errors import step

UNDONE_BY = (cleanup.remove_folders,)
"""That removes only the folder's pin. The resume folder is never removed, and its lock is a descriptor."""


def run(launch: Launch) -> None:
    assert launch.job.resume
    with step("make the task's folders"):
        source = launch.host_path(launch.job.resume, writable=True)
        if not launch.request.dry_run:
            folder, launch.resume_lock = choice.take(launch.request, source, launch.owner)
            source = pins.pin(folder, launch.record.scratch)
    launch.give_folder("GPUEXEC_RESUME", "resume", source)
