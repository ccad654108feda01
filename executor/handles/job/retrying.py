"""Runs a submitted job's failed instances again."""

import time

from executor.framework import background, wording
from executor.framework.instance import FINAL, State
from executor.framework.record import JobRecord, Request
from executor.framework.storing import job_to_launch
from executor.framework.user_interface import Mode, announce
from executor.handles.contract import FollowChoice
from executor.handles.job.client import attend, mode_of
from executor.handles.job.targets import find_target
from isolators.errors import Failure

_CLIENT_SECONDS = 60.0


def _await_effect(record: JobRecord, position: int) -> None:
    """Waits until the job's client has obeyed the request, or this process has become the client."""
    deadline = time.monotonic() + _CLIENT_SECONDS
    while not record.attach():
        list(record.news())
        if record.obeyed >= position:
            return
        if time.monotonic() > deadline:
            raise Failure(
                f"the client of {record.id} has not taken the request within {_CLIENT_SECONDS:g} s",
                "It may be suspended, or still fetching results. Try again.",
            )


def _reopen(record: JobRecord) -> None:
    """Begins a new round of a job that is over, once the master has closed the framework of the last."""
    if not record.is_closed:
        attend(record, Mode.STOP)
    if record.framework_id and not record.is_closed:
        raise Failure(f"the master has not closed the last run of {record.id}", "Try again when it is back.")
    record.reopen()


def retry(name: str, choice: FollowChoice, *, killed_too: bool) -> int:
    """Retries what has failed of the named job or instance, follows the job, and returns the exit code."""
    record, number, _ = find_target(name, takes_over=True)
    progress = record.progress()
    wanted = {State.FAILED, State.KILLED} if killed_too or number is not None else {State.FAILED}
    numbers = [
        each.number for each in progress.instances if each.state in wanted and number in (None, each.number)
    ]
    if record.is_asked_to_stop and not progress.is_over:
        raise Failure(f"{record.id} is still stopping", f"`gpuexec kill {record.id}` waits for that.")
    if number is not None and not numbers:
        state = progress.instances[number].state
        remedy = "Submit it anew." if state in FINAL else "Wait for its end, or kill it first."
        raise Failure(f"{record.id}.{number} has not failed: it is {state}", remedy)
    if not numbers:
        hint = "; --killed runs those that were stopped" if progress.counts[State.KILLED] else ""
        announce("nothing of %s has failed (%s)%s", record.id, wording.tally(progress), hint)
        return 0
    if not background.pid_of(record):
        # A secret that is missing is found out before anything changes.
        job_to_launch(record)
    _await_effect(record, record.request(Request(retry=numbers)))
    if record.lock is not None and record.progress().is_over:
        background.mark_watched(record)
        _reopen(record)
    if choice.detaches and record.lock is None:
        return 0
    return attend(record, mode_of(choice), choice.wait)
