"""Finds submitted jobs, in every scheduler that may have one of the caller's."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from executor.handles.job.handle import JobHandle
from executor.scheduler import protocol
from executor.scheduler.client.choosing import every_scheduler
from executor.scheduler.protocol import Found, Listed
from executor.scheduler.whereabouts import Where
from isolators.errors import EXIT_USAGE, Invalid, brief


class Match(NamedTuple):
    handle: JobHandle
    found: Found


def match(text: str, where: Where) -> Match | None:
    """Returns the job that the text names: one that is not over, or else the newest."""
    matches = []
    found_or_not: Any = Found | None
    for scheduler in every_scheduler(where):
        if found := scheduler.ask(protocol.Find(text), found_or_not):
            matches.append(Match(JobHandle(scheduler, found.id, found.number, found.attempt), found))
    return max(matches, key=lambda each: (not each.found.is_over, each.found.stamp), default=None)


def find_job(text: str, where: Where) -> JobHandle:
    if (found := match(text, where)) is None:
        raise Invalid(
            f"{brief(text, 80)!r} is not a job of yours", "`gpuexec ps --jobs --all` lists them.", EXIT_USAGE
        )
    return found.handle


def ended_jobs(where: Where, *, of_all_users: bool) -> Iterator[tuple[JobHandle, float]]:
    """Yields each job that is over, with the time of its end. Only root is ever told of others' jobs."""
    for scheduler in every_scheduler(where):
        for job in scheduler.ask(protocol.ListJobs(ended_too=True, only_own=not of_all_users), list[Listed]):
            if job.standing.ended:
                yield JobHandle(scheduler, job.id), job.standing.ended
