"""Has agents store an image ahead of its jobs, with one short task on each that holds no GPU."""

from collections.abc import Iterator, Sequence
from typing import Any

from executor.backends.oci.spec import INIT_PATH
from executor.job.model import Job
from executor.mesos.wire import Labels
from executor.scheduler.policy import attributes
from executor.scheduler.pools.mesos.api.master import Master
from executor.scheduler.pools.mesos.cluster_view import AgentView, read_cluster
from executor.scheduler.pools.mesos.errands.framework import Done, Errands
from executor.scheduler.pools.mesos.launching import local_executor
from executor.scheduler.pools.mesos.locality import image_label
from executor.scheduler.pools.mesos.offers import Lot
from executor.scheduler.pools.mesos.task_builder import Member, TaskBuilder, demand_of
from executor.scheduler.store.records import Deployment
from isolators.errors import Failure

COMMAND = INIT_PATH, "--version"
"""The command of a task that only stores its image. Every container has the init, so it runs in any."""


def fitting_agents(master: Master, job: Job, gpus: int) -> list[AgentView]:
    """Returns the agents that could run the job with that many GPUs, however busy they are now."""
    constraints = attributes.constraints_of(job)
    found = [
        agent
        for agent in read_cluster(master)
        if agent.state == "active"
        and agent.gpus >= gpus
        and all(c.holds(agent.attributes) for c in constraints)
    ]
    if not found:
        wanted = list(map(str, constraints))
        if gpus:
            wanted.append(f"{gpus} GPUs")
        problem = "there is no active agent"
        if wanted:
            problem += f" with {', '.join(wanted)}"
        raise Failure(problem, "Check the cluster, or ask for less.")
    return found


def warm(
    master: Master, job: Job, deployment: Deployment, agents: Sequence[AgentView], role: str, wait: float
) -> Iterator[Done]:
    """Runs the job on each agent, and yields each result. Finished layers stay stored however a task ends."""
    label = image_label(job)
    builder = TaskBuilder(job, deployment, labels=Labels.of({"image": label}) if label else None)

    def build(task_id: str, lot: Lot) -> list[dict[str, Any]]:
        first = lot.offers[0]
        return builder.build([Member(task_id, 0, first, lot.pool, local_executor(first))])

    errands = Errands(master, "pull", demand_of(job), build, {agent.id: agent.hostname for agent in agents})
    return errands.run("image pull", role, wait)
