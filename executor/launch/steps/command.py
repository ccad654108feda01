"""Works out the task's command and its working folder, from the job and the image, by Docker's rules."""

import os

from executor.images.model import Image
from executor.job.keys.program import CODE_FOLDER, argv_of
from executor.job.model import Job
from executor.job.request import TaskRequest
from executor.job.sweeps import VARIABLE_PREFIX
from executor.launch.steps import Launch
from isolators.errors import EXIT_USAGE, Invalid

UNDONE_BY = ()


def _argv(job: Job, image: Image | None) -> list[str]:
    if job.processes:
        return argv_of(job.processes[0].command)
    entrypoint, default = (image.config.entrypoint, image.config.cmd) if image else (None, None)
    if job.entrypoint is not None:
        words = [job.entrypoint] if isinstance(job.entrypoint, str) else job.entrypoint
        entrypoint, default = [word for word in words if word], None
    elif entrypoint and job.command and any(name.startswith(VARIABLE_PREFIX) for name in job.env):
        from executor.job.shell_commands import check_image_entrypoint

        check_image_entrypoint(entrypoint, argv_of(job.command), job.env)
    argv = [*(entrypoint or ()), *(argv_of(job.command) if job.command else default or ())]
    if not argv or not argv[0]:
        raise Invalid(
            "there is no command to run", "Give one after --, or as `command` in the job.", EXIT_USAGE
        )
    return argv


def _workdir(request: TaskRequest, image: Image | None) -> str:
    job, sandbox = request.job, request.sandbox_path
    if (job.files or job.code) and sandbox and not job.workdir:
        return f"{sandbox}/{CODE_FOLDER}" if job.code else sandbox
    if chosen := job.workdir or (image and image.config.working_dir):
        return os.path.join("/", chosen)
    if sandbox and request.starts_in_sandbox:
        return sandbox
    return "/" if image else os.getcwd()


def run(launch: Launch) -> None:
    image = launch.image
    launch.argv = [*(image.wrapper if image else ()), *_argv(launch.job, image)]
    launch.workdir = _workdir(launch.request, image)
