"""Finds the task of this host, or the submitted job, that an id or a name stands for."""

import os
import re
from collections.abc import Iterator

from executor import cleanup
from executor.config import state_folder
from executor.handles.contract import Handle
from executor.handles.task import TaskHandle
from executor.job.references import is_job_reference
from executor.state.history import History


def names_a_job(text: str) -> bool:
    """Where both have the name, a running task comes first, then a job that is not over, then the newer."""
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


def find(text: str) -> Handle:
    """The code for jobs is imported only when one is named."""
    if names_a_job(text):
        from executor.handles.job import JobHandle, find_job

        return JobHandle(find_job(text, any_attempt=True))
    return find_task(text)


def find_task(text: str) -> TaskHandle:
    cleanup.recover(state_dir := state_folder())
    return TaskHandle(state_dir, History(state_dir).find(text))


def every_ended() -> Iterator[tuple[Handle, float]]:
    """This host's ended tasks and the submitted jobs that are over, each with the time of its end."""
    cleanup.recover(state_dir := state_folder())
    yield from ((TaskHandle(state_dir, task), task.ended) for task in History(state_dir).all() if task.ended)
    if os.path.isdir(f"{state_dir}/jobs"):
        from executor.handles.job import ended_jobs

        yield from ended_jobs(state_dir)
