"""`gpuexec retry`: runs a submitted job's failed instances again."""

import argparse
import time

from executor.cli.attach import add_follow_flags, mode_from
from executor.framework import background, wording
from executor.framework.instance import FINAL, State
from executor.framework.record import JobRecord, Request
from executor.framework.storing import job_to_launch
from executor.framework.user_interface import Mode, announce
from executor.handles.job import find_job
from executor.handles.job_client import attend
from isolators.errors import Failure

_CLIENT_SECONDS = 60.0


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB[.N]", help="a submitted job's id or name, or one instance")
    parser.add_argument("--killed", action="store_true", help="those that were stopped, too")
    add_follow_flags(parser)


def _await_effect(record: JobRecord, position: int) -> None:
    """Returns once the job's client has obeyed, or the lock is ours."""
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
    if not record.is_closed:
        attend(record, Mode.STOP)
    if record.framework_id and not record.is_closed:
        raise Failure(f"the master has not closed the last run of {record.id}", "Try again when it is back.")
    record.reopen()


def main(args: argparse.Namespace) -> int:
    record, number, _ = find_job(args.job, takes_over=True)
    progress = record.progress()
    wanted = {State.FAILED, State.KILLED} if args.killed or number is not None else {State.FAILED}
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
        hint = "; --killed runs those that were stopped" * bool(progress.counts[State.KILLED])
        announce("nothing of %s has failed (%s)%s", record.id, wording.tally(progress), hint)
        return 0
    if not background.pid_of(record):
        # A secret that is missing is found out before anything changes.
        job_to_launch(record)
    _await_effect(record, record.request(Request(retry=numbers)))
    if record.lock is not None and record.progress().is_over:
        background.mark_watched(record)
        _reopen(record)
    return 0 if args.detach and record.lock is None else attend(record, mode_from(args), args.wait)
