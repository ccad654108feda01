"""Finds the task of this host, or the submitted job, that an id or a name stands for.

Only this module tells the two apart. It imports the code for jobs only when a job is meant.
"""

import os
import re
from collections.abc import Iterator

from executor import cleanup
from executor.config import state_folder
from executor.handles.contract import Handle, Status
from executor.handles.task import status as task_status
from executor.handles.task.handle import TaskHandle
from executor.job.references import is_job_reference
from executor.state.history import History


def _names_a_job(text: str) -> bool:
    """Decides between a task and a job of one name: a running task, else a job not over, else the newer."""
    if is_job_reference(text):
        return True
    if not text or not os.path.isdir(f"{(state_dir := state_folder())}/jobs"):
        return False
    from executor.framework.record import Jobs

    if not (jobs := [target.record for target in Jobs(state_dir).candidates(text)]):
        return False
    tasks = History(state_dir).all()
    if any(text in (task.id, task.mesos_task_id) for task in tasks):
        return False
    # On an agent, a submitted job's own tasks have its name too.
    rivals = [t for t in tasks if t.name == text and not re.match(r"job-\w{12}\.", t.mesos_task_id or "")]
    if not rivals or any(task.ended is None for task in rivals):
        return not rivals
    is_newer = (jobs[0].stored.stamp or jobs[0].stored.created) > (rivals[0].stamp or rivals[0].created)
    return is_newer or not all(job.progress().is_over for job in jobs)


def find(text: str, *, takes_over: bool = False) -> Handle:
    """Returns the task or job that `text` names. `takes_over` says that the caller is about to attach."""
    if _names_a_job(text):
        return find_job(text, takes_over=takes_over)
    cleanup.recover(state_dir := state_folder())
    return TaskHandle(state_dir, History(state_dir).find(text))


def find_job(text: str, *, takes_over: bool = False) -> Handle:
    """Returns the submitted job that `text` names, even if a task of this host has the same name."""
    from executor.handles.job.handle import JobHandle
    from executor.handles.job.targets import find_target

    return JobHandle(find_target(text, takes_over=takes_over, any_attempt=not takes_over))


def status_of_tasks(*, ended_too: bool) -> Status:
    cleanup.recover(state_dir := state_folder())
    return task_status.of_all(state_dir, ended_too=ended_too)


def status_of_jobs(*, ended_too: bool) -> Status:
    from executor.handles.job import status as job_status

    return job_status.of_all(state_folder(), ended_too=ended_too)


def every_ended() -> Iterator[tuple[Handle, float]]:
    """Yields this host's ended tasks and the jobs that are over, each with the time of its end."""
    cleanup.recover(state_dir := state_folder())
    yield from ((TaskHandle(state_dir, task), task.ended) for task in History(state_dir).all() if task.ended)
    if os.path.isdir(f"{state_dir}/jobs"):
        from executor.handles.job.handle import ended_jobs

        yield from ended_jobs(state_dir)
