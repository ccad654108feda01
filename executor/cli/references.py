"""Tells a submitted job from a task of this host, since commands take either by its id or its name."""

import os
import re

from executor.config import state_folder
from executor.job.parts import is_job_reference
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
    is_newer = (jobs[0].order.stamp or jobs[0].order.created) > (rivals[0].stamp or rivals[0].created)
    return is_newer or not all(job.progress().is_over for job in jobs)
