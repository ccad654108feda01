"""Finds the task of this host, or the submitted job, that an id or a name stands for.

Only this module tells the two apart. It imports the code for jobs, and asks a scheduler, only when a job may
be meant.
"""

import re
from collections.abc import Iterator

from executor import cleanup
from executor.config import state_folder
from executor.handles.contract import Handle, Status
from executor.handles.task import status as task_status
from executor.handles.task.handle import TaskHandle
from executor.job.references import is_job_reference
from executor.scheduler.whereabouts import Where, may_have_jobs
from executor.state.history import History
from isolators.base import log
from isolators.errors import Failure


def _job_named(text: str, where: Where) -> Handle | None:
    """Decides between a task and a job of one name: a running task, else a job not over, else the newer."""
    tasks = History(state_folder()).all()
    if not text or any(text == task.id for task in tasks):
        return None
    # A submitted job's own tasks have its name too, and are reached through the job.
    is_a_jobs = re.compile(r"job-\w{12}\.").match
    own = [task for task in tasks if not is_a_jobs(task.mesos_task_id or "")]
    rivals = [task for task in own if text in (task.name, task.mesos_task_id)]
    if any(task.ended is None for task in rivals) or any(text == task.mesos_task_id for task in tasks):
        return None
    try:
        if not may_have_jobs(where):
            return None
        from executor.handles.job.finding import match

        found = match(text, where)
    except Failure as failure:
        if not (rivals or any(task.id.startswith(text) for task in tasks)):
            raise
        log.warning("no job is looked for: %s", failure.problem)
        return None
    is_older = (
        found
        and rivals
        and found.found.is_over
        and found.found.stamp < (rivals[0].stamp or rivals[0].created)
    )
    return found.handle if found and not is_older else None


def find(text: str, where: Where) -> Handle:
    if is_job_reference(text) or where.scheduler not in (None, "local"):
        return find_job(text, where)
    if job := _job_named(text, where):
        return job
    cleanup.recover(state_dir := state_folder())
    return TaskHandle(state_dir, History(state_dir).find(text))


def find_job(text: str, where: Where) -> Handle:
    """Returns the submitted job that `text` names, even if a task of this host has the same name."""
    from executor.handles.job import finding

    return finding.find_job(text, where)


def status_of_tasks(*, ended_too: bool) -> Status:
    cleanup.recover(state_dir := state_folder())
    return task_status.of_all(state_dir, ended_too=ended_too)


def status_of_jobs(where: Where, *, ended_too: bool) -> Status:
    from executor.handles.job import status as job_status

    return job_status.of_all(where, ended_too=ended_too)


def every_ended(where: Where, *, of_all_users: bool) -> Iterator[tuple[Handle, float]]:
    """Yields this host's ended tasks and the jobs that are over, each with the time of its end."""
    if where.scheduler in (None, "local"):
        cleanup.recover(state_dir := state_folder())
        yield from (
            (TaskHandle(state_dir, task), task.ended) for task in History(state_dir).all() if task.ended
        )
    if may_have_jobs(where):
        from executor.handles.job.finding import ended_jobs

        yield from ended_jobs(where, of_all_users=of_all_users)
