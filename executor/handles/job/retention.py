"""Decides which ended jobs' records can be forgotten."""

from contextlib import suppress

from executor.framework import background
from executor.framework.record import JobRecord, Jobs
from executor.handles.job.fetching import Fetched
from isolators.errors import Failure


def ended_records(state_dir: str) -> list[JobRecord]:
    """Returns the jobs that are over, the last to end first. A record that cannot be read is left out."""
    ended = []
    for record in Jobs(state_dir).all():
        with suppress(OSError, Failure):
            if record.progress().is_over and (record.is_closed or not record.framework_id):
                ended.append((record.last_step, record))
    return [record for _, record in sorted(ended, key=lambda pair: -pair[0])]


def _is_dispensable(record: JobRecord) -> bool:
    """Says whether the user has seen the job's output and has all that it wrote.

    Otherwise the record must stay, because it is the only way to the logs and files on the agents."""
    fetched = Fetched(record)
    for attempt in (each for own in record.attempts().values() for each in own.values() if each.has_run):
        kept = attempt.ending and attempt.ending.kept
        if background.is_unwatched(record) or not kept or kept.has_more:
            return False
        if kept.has_output and not fetched.has_come(attempt):
            return False
    return True


def forget_old_jobs(state_dir: str, keep: int) -> None:
    """Removes the records of ended jobs, except the last `keep` and any that the user may still need."""
    if Jobs(state_dir).count() > keep:
        for record in ended_records(state_dir)[keep:]:
            with suppress(OSError, Failure):
                if _is_dispensable(record) and not record.has_client:
                    record.remove()
