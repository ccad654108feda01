"""Reads from a TaskInfo which folder of `resume` its task is to have."""

import msgspec

from executor.job.checkpoint import LABEL, Checkpoint
from executor.job.model import Job
from executor.job.resuming import Checkpoints
from executor.mesos import wire


def checkpoint_of(job: Job, task: wire.TaskInfo, own_id: str) -> Checkpoint:
    """Returns the checkpoint that the task's label names, or else the one that follows from the job.

    `job` must be as its framework sent it. Raises ValueError if the label is not valid."""
    for label in task.labels.labels if task.labels else ():
        if label.key == LABEL:
            try:
                return msgspec.json.decode(label.value, type=Checkpoint)
            except msgspec.DecodeError as error:
                raise ValueError(f"its label {LABEL} is not valid: {error}") from error
    if job.resume_key and not job.params:
        # An older `submit` sends this for a sweep too, with the values already filled in.
        return Checkpoint(key=job.resume_key, number=job.instance)
    return Checkpoints(job, own_id).of(job.instance)
