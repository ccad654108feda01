"""Finds the job, instance or attempt that a name stands for, and warns if the job has lost its client."""

from executor.config import state_folder
from executor.framework import background
from executor.framework.record import JobRecord, Jobs, Target
from isolators.base import log
from isolators.errors import EXIT_USAGE, Invalid


def why_unattended(record: JobRecord) -> str:
    """Says that the job has no client, and quotes the error that ended the client's log, if there is one."""
    said = background.last_words(record)
    why = f" ({said})" if said and not said.startswith("warning: ") else ""
    return f"the client of {record.id} has ended{why}, so its queue, retries and results wait"


def warn_if_unattended(record: JobRecord) -> None:
    if not record.has_client and not record.progress().is_over:
        log.warning("%s: `gpuexec attach -d %s` resumes it", why_unattended(record), record.id)


def check_attempt(target: Target, *, any_attempt: bool) -> None:
    """Refuses an attempt that does not exist, and without `any_attempt` also one that is not the latest."""
    record, number, attempt = target
    if number is not None and attempt is not None:
        latest = record.progress().instances[number].attempt
        if not 1 <= attempt <= latest or (attempt < latest and not any_attempt):
            why = "has ended" if 1 <= attempt < latest else "does not exist"
            problem = f"attempt {attempt} of {record.id}.{number} {why}"
            raise Invalid(problem, f"`gpuexec ps {record.id}.{number}` lists them.", EXIT_USAGE)


def find_target(text: str, *, takes_over: bool = False, any_attempt: bool = False) -> Target:
    """Finds a job, an instance or an attempt by name, and warns if the job has lost its client.

    `takes_over` says that the caller will become the client then. Without `any_attempt`, only an instance's
    latest attempt can be named."""
    record = (target := Jobs(state_folder()).target(text)).record
    check_attempt(target, any_attempt=any_attempt)
    if not takes_over:
        warn_if_unattended(record)
    elif not record.has_client and not record.progress().is_over:
        log.warning("the client of %s has ended, so this one takes over", record.id)
    return target
