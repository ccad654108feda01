"""Makes the job that each instance runs, wherever it runs."""

from typing import Any

import msgspec
from msgspec.structs import replace

from executor import documents
from executor.job import sweeps, templates
from executor.job.checkpoint import Checkpoint
from executor.job.keys.supervision import LogSettings
from executor.job.model import Job
from executor.job.resuming import Checkpoints
from isolators.base import storage
from isolators.errors import EXIT_USAGE, Invalid

# Room for what an instance adds to the job.
_ADDED_BYTES = 4096
# A supervisor has no use for these keys, and an older executor would refuse some of them.
_FOR_THE_SCHEDULER = "gang", "retries", "constraints", "placement", "priority", "after", "labels"


def check_runnable(job: Job) -> None:
    if not (job.image or job.command or job.entrypoint or job.processes):
        raise Invalid(
            "there is no command to run", "Give one after --, or as `command` in the job.", EXIT_USAGE
        )
    if len(msgspec.json.encode(documents.plain(job))) > documents.MAX_BYTES - _ADDED_BYTES:
        raise Invalid("with its files, code and secrets the job is over 1 MiB", "Carry less.", EXIT_USAGE)


def gang_variables(job: Job, rank: int, host: str, port: int) -> dict[str, str]:
    """Returns the variables by which a gang's members find each other.

    torchrun reads each of its flags from PET_NAME. A program that runs without torchrun is one rank."""
    shared = {"MASTER_ADDR": host, "MASTER_PORT": port, "NODE_RANK": rank}
    flags = shared | {"NNODES": job.instances, "NPROC_PER_NODE": job.gpus.count or 1}
    values = shared | {"RANK": rank, "WORLD_SIZE": job.instances} | {f"PET_{k}": v for k, v in flags.items()}
    return {name: str(value) for name, value in values.items()}


class Instances:
    """The instances of one job. `job_id` and `resumes_by_name` are the StoredJob's, if it was submitted."""

    def __init__(self, job: Job, job_id: str | None, *, resumes_by_name: bool) -> None:
        self._job_id, self._checkpoints = job_id, None
        if job.resume and resumes_by_name:
            self._checkpoints = Checkpoints(job, job_id or storage.random_name())
        elif job.resume:
            job = replace(job, resume_key=job.resume_key or job_id)
        if job.processes and not (job.logs and job.logs.destination):
            # The processes' output must reach the task's stdout and stderr too, for `submit` to show it.
            job = replace(job, logs=replace(job.logs or LogSettings(), destination="both"))
        self._job, self._params = replace(job, params=()), job.params

    def keys_of(self, number: int, first_task_id: str) -> tuple[dict[str, Any], Checkpoint | None]:
        """Returns one instance's job, with only its own values of a sweep, and its place in `resume`.

        `first_task_id` names the attempt of a gang. An older executor knows nothing of a Checkpoint, but goes
        by the `resume_key` that this sets, and so does not mix two checkpoints up either."""
        job = templates.for_executor(self._job, sweeps.values_of(self._params, number))
        keys = {key: value for key, value in documents.plain(job).items() if key not in _FOR_THE_SCHEDULER}
        keys |= {"instance": number} if number else {}
        if self._checkpoints is None:
            return keys, None
        checkpoint = self._checkpoints.of(number)
        keys["resume_key"] = checkpoint.older_key or checkpoint.key
        job_id = None if checkpoint.key == self._job_id else self._job_id
        return keys, replace(checkpoint, job_id=job_id, gang=first_task_id if job.gang else None)
