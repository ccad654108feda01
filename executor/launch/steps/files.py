"""Writes the job's `files` into its sandbox, or into its project folder if it has one."""

from executor import cleanup
from executor.job import packing
from executor.job.keys.program import CODE_FOLDER
from executor.launch.steps import Launch
from isolators.errors import step

UNDONE_BY = (cleanup.keep_files,)
"""The files are part of the sandbox."""


def run(launch: Launch) -> None:
    job, sandbox = launch.job, launch.record.sandbox
    with step("make the task's sandbox"):
        packing.write_files(job.files, f"{sandbox}/{CODE_FOLDER}" if job.project else sandbox, launch.owner)
