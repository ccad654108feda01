"""Records which folders take the task's writes, so that whoever cleans up can keep what it wrote."""

from executor import cleanup
from executor.launch.steps import Launch
from executor.results import written
from isolators.errors import step

UNDONE_BY = (cleanup.keep_files,)
"""The note is in the task's history, and goes when the task is forgotten."""


def run(launch: Launch) -> None:
    request, job = launch.request, launch.job
    settings = job.logs or launch.config.logs, *(process.logs for process in job.processes)
    is_shown = not request.is_detached and all(each.destination != "file" for each in settings if each)
    with step("note what the task starts with"):
        written.note(request, launch.record, launch.launched.written, shows_logs=is_shown)
