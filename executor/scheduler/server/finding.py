"""Finds the job, instance or attempt that a caller's word stands for."""

import re

from executor.job.references import is_job_reference
from executor.scheduler.protocol import Found
from executor.scheduler.server.core import no_such_job
from executor.scheduler.server.trust import Caller
from executor.scheduler.store.database import Database
from isolators.errors import EXIT_USAGE, Invalid, brief

_MOST_NAMED = 5


def candidates(database: Database, caller: Caller, text: str) -> list[Found]:
    """Returns all that `JOB`, `JOB.INSTANCE` or `JOB.INSTANCE.ATTEMPT` could mean, newest first.

    A job goes by its id, the start of its id, or its name, which may have dots of its own. To root, a name
    means another user's job only if root has none of that name that is not over."""
    words = text.split(".")
    for count in range(min(len(words), 3)):
        job, rest = ".".join(words[: len(words) - count]), words[len(words) - count :]
        if not all(re.fullmatch("[0-9]{1,9}", word) for word in rest):
            break
        rows = (
            database.matching("id", job, caller.only_uid) if "." not in job and is_job_reference(job) else []
        )
        if len(rows) > 1:
            raise Invalid(f"{job!r} fits several jobs", "`gpuexec ps --jobs --all` lists them.", EXIT_USAGE)
        rows = rows or database.matching("name", job, caller.only_uid)
        own = [row for row in rows if row[1] == caller.account.uid]
        is_own_meant = own and (not all(row[3] for row in own) or all(row[3] for row in rows))
        number, attempt, *_ = *map(int, rest), None, None
        if rows:
            return [
                Found(row[0], number, attempt, row[2], bool(row[3]))
                for row in (own if is_own_meant else rows)
            ]
    return []


def chosen(found: list[Found], text: str) -> Found | None:
    """Of several jobs with one name, returns the one that is not over, or else the newest."""
    if len(unfinished := [each for each in found if not each.is_over]) > 1:
        ids = ", ".join(each.id for each in unfinished[:_MOST_NAMED])
        raise Invalid(f"{brief(text, 80)!r} fits several jobs: {ids}", "Use an id.", EXIT_USAGE)
    return next(iter(unfinished or found), None)


def find_one(database: Database, caller: Caller, text: str) -> str:
    """Returns the id of the whole job that the text names."""
    if (found := chosen(candidates(database, caller, text), text)) is None:
        raise no_such_job(brief(text, 80))
    if found.number is not None:
        raise Invalid(f"{text!r} is one instance", f"Name the whole job, {found.id}.", EXIT_USAGE)
    return found.id
