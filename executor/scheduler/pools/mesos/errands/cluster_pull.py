"""Has a cluster's agents store images ahead of their jobs, for `gpuexec image pull --master`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from executor import documents
from executor.images.resolve import stored_name
from executor.job.job_file import with_absolute_paths
from executor.job.model import Job
from executor.scheduler.pools.mesos.api.master import Master
from executor.scheduler.pools.mesos.errands import warming
from executor.scheduler.store.records import Deployment, Destination

_WAIT_SECONDS = 60.0


class Pulled(NamedTuple):
    """How one agent fared with one image. There is no `problem` if the agent now has the image."""

    hostname: str
    image: str | None
    problem: str | None


def job_for(reference: str, user: str | None, constraints: Sequence[str] | None) -> Job:
    """Returns a job that pulls the image and then exits at once."""
    # A bad name is refused here, and not by every agent.
    stored_name(reference)
    keys = {"name": "image-pull", "image": reference, "pull": "always", "entrypoint": list(warming.COMMAND)}
    given = {key: value for key, value in {"user": user, "constraints": constraints}.items() if value}
    return with_absolute_paths(documents.convert({**keys, "memory": "256m", **given}, Job, "the flags"), ".")


def pull(
    jobs: Sequence[Job], destination: Destination, deployment: Deployment, gpus: int, wait: float | None
) -> Iterator[Pulled]:
    """Runs each job on every agent that fits it and has that many GPUs, and yields each agent once done.

    An agent that fails does not stop the others. `wait` is how long a busy agent may take to have room."""
    wait = _WAIT_SECONDS if wait is None else wait
    for job in jobs:
        master = Master(destination)
        agents = warming.fitting_agents(master, job, gpus)
        for hostname, _, problem in warming.warm(master, job, deployment, agents, destination.role, wait):
            yield Pulled(hostname, job.image, problem)
