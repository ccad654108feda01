"""Stays with a submitted job for a command: watches the job's client or is its client, and on leaving hands
the job to a background client.

Run as a module, this file is the background client.
"""

import sys
from typing import NoReturn

from executor.config import state_folder
from executor.framework import background, wording
from executor.framework.attachment import Attachment
from executor.framework.progress import Progress
from executor.framework.record import JobRecord, Jobs
from executor.framework.storing import job_to_launch
from executor.framework.user_interface import Mode, UserInterface
from executor.framework.watching import watch
from executor.handles.contract import FollowChoice
from executor.handles.job.fetching import Fetched, Fetcher
from executor.job.model import Job
from isolators.base import log, process
from isolators.errors import as_failure

_MODULE = "executor.handles.job.client"


def mode_of(choice: FollowChoice) -> Mode:
    if choice.detaches:
        return Mode.DETACH
    return Mode.WATCH if choice.keeps_running else Mode.FOLLOW


def _say_it_goes_on(record: JobRecord, progress: Progress) -> None:
    log.warning("the job goes on (%s): `gpuexec attach` or `kill` %s", wording.tally(progress), record.id)


def _job_for(record: JobRecord, mode: Mode) -> Job:
    """Returns the job that this client is to run, with its secrets only if more of it may be launched."""
    is_done = mode is Mode.STOP or record.progress().is_over or record.is_asked_to_stop
    return record.job if is_done else job_to_launch(record)


def _be_its_client(record: JobRecord, job: Job, ui: UserInterface, wait: float | None) -> int:
    """Schedules the job and fetches its results. Whatever is left to do goes to a background client."""
    mode, fetcher = ui.mode, Fetcher(record, reports_failures=ui.mode is not Mode.STOP)
    leaves_soon = mode in (Mode.DETACH, Mode.START)
    attachment = Attachment(record, job, ui, wait, (lambda _: None) if leaves_soon else fetcher.add)
    progress = attachment.progress
    if leaves_soon:
        background.mark_unwatched(record, record.length)
    for instance in () if leaves_soon else progress.instances:
        fetcher.add(instance)
    try:
        attachment.run()
    except Exception:
        if not (progress.is_over or attachment.came_to_nothing or mode is Mode.BACKGROUND):
            tally = wording.tally(progress)
            log.warning(
                "the job is left with no client (%s): `gpuexec attach` or `kill` %s", tally, record.id
            )
        raise
    finally:
        if attachment.came_to_nothing:
            record.remove()
    if attachment.came_to_nothing:
        return ui.exit_code(progress)
    if progress.is_over:
        ui.wait_for_output()
    if progress.is_over or mode is Mode.STOP:
        ui.wait_for(fetcher.wait)
    is_owing = bool(Fetched(record).owed(progress.instances))
    has_more = not progress.is_over or (is_owing and (leaves_soon or not fetcher.wait(0)))
    if has_more and mode not in (Mode.BACKGROUND, Mode.STOP):
        background.mark_unwatched(record, record.length)
        background.start(record, job, _MODULE, [state_folder(), record.id])
        if not leaves_soon or ui.signals:
            _say_it_goes_on(record, progress)
    code = ui.exit_code(progress, is_owing and not has_more)
    if progress.is_over and mode.shows_output:
        background.mark_watched(record)
    if progress.is_over and code and record.job.instances > 1 and mode is not Mode.BACKGROUND:
        log.error("%s: %s", record.id, wording.tally(progress))
    return code


def attend(record: JobRecord, mode: Mode, wait: float | None = None, job: Job | None = None) -> int:
    """Stays with the job for as long as `mode` says, and returns the command's exit code.

    Only a caller that has just submitted the job passes `job`, which has its secrets. The caller must hold
    the record's lock, unless the mode shows output: then this watches another client until that leaves."""
    ui = UserInterface(record, mode, says_id=job is not None and mode in (Mode.FOLLOW, Mode.START))
    with ui.present():
        if mode.shows_output and job is None:
            is_watching = record.lock is None
            job = None if is_watching else _job_for(record, mode)
            progress = watch(record, ui, wait)
            if record.lock is None:
                _say_it_goes_on(record, progress)
                return ui.exit_code(progress)
            if is_watching and not progress.is_over:
                log.warning("the client of %s has ended, so this one takes over", record.id)
        return _be_its_client(record, job or _job_for(record, mode), ui, wait)


def _in_background(state_dir: str, job_id: str, lock: str) -> NoReturn:
    try:
        record = Jobs(state_dir).target(job_id).record
        record.lock = int(lock)
        process.end(attend(record, Mode.BACKGROUND, job=background.job_given(record)))
    except Exception as error:
        log.error("%s", failure := as_failure(error, "run the job"))
        process.end(failure.exit_code)


if __name__ == "__main__":
    _in_background(*sys.argv[1:])
