"""What a master knows of its cluster: the agents, their GPUs, and who holds them.

It covers every framework's tasks, as far as the master's ACLs let the caller see them, and needs no
subscription.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from executor.mesos.gpu_shares import gpu_of
from executor.mesos.owner import BAD_GPU, SUBMITTER
from executor.mesos.wire import TERMINAL_STATES, Labels
from executor.scheduler.policy import attributes
from executor.scheduler.pools.mesos.api.master import Master
from executor.scheduler.pools.mesos.api.wire import (
    ClusterState,
    FullTask,
    ListedAgent,
    ListedFramework,
    ListedFrameworkInfo,
    StateAnswer,
)
from executor.scheduler.store.records import Destination


class Holder(Struct, frozen=True, kw_only=True):
    """A task that has not ended, and so still holds resources on an agent."""

    task_id: str
    name: str
    state: str
    """Mesos's state in lower case and without its TASK_, such as `running`."""
    framework_id: str
    framework: str
    user: str | None
    """Who submitted the task, by its scheduler's word, else the task's user, else its framework's."""
    agent_id: str
    hostname: str
    gpus: int
    gpu_uuids: list[str]
    """The task's GPUs. They are known only for a running task whose executor is gpuexec."""
    since: float | None
    """The time of the task's first status, by its agent's clock."""
    healthy: bool | None
    bad_gpu: str | None = None
    """For a placeholder, what was wrong with the GPU that it holds."""
    gpu_memory: int = 0
    """The bytes of the task's share of a GPU."""


class AgentView(Struct, frozen=True, kw_only=True):
    """One agent, and the tasks on it."""

    id: str
    hostname: str
    address: str
    state: str
    """One of `active`, `disconnected`, `deactivated`, `draining` and `drained`."""
    attributes: dict[str, str]
    gpus: int
    free_gpus: int
    """The free GPUs by the master's own count, which allows for tasks that the caller may not see."""
    holders: list[Holder]
    free_gpu_memory: dict[int, int] = {}
    """The bytes that are free on each GPU that the agent offers in shares, by the GPU's number."""


def _gpus(resources: Iterable[Mapping[str, Any]]) -> int:
    return round(sum(each["scalar"]["value"] for each in resources if each["name"] == "gpus"))


def _shared(resources: Iterable[Mapping[str, Any]]) -> Counter[int]:
    """Returns the bytes that the resources hold of each shared GPU, by its number."""
    found = Counter[int]()
    for each in resources:
        if (number := gpu_of(each["name"])) is not None:
            found[number] += round(each["scalar"]["value"] * (1 << 20))
    return found


def _label(labels: Labels | None, name: str) -> str | None:
    return next((each.value for each in (labels.labels if labels else ()) if each.key == name), None)


def _user(task: FullTask, framework: ListedFrameworkInfo) -> str | None:
    submitter = _label(task.labels, SUBMITTER) or _label(framework.labels, SUBMITTER)
    return submitter or task.user or framework.principal or framework.user


def _holder(task: FullTask, hostname: str, framework: ListedFramework | None) -> Holder:
    info = framework.framework_info if framework else None
    uuids = next(filter(None, (status.label("gpus") for status in task.statuses)), "")
    return Holder(
        task_id=task.task_id.value,
        name=task.name,
        state=task.state.removeprefix("TASK_").lower(),
        framework_id=task.framework_id.value,
        framework=info.name if info else "",
        user=_user(task, info) if info else task.user,
        agent_id=task.agent_id.value,
        hostname=hostname,
        gpus=_gpus(task.resources),
        gpu_uuids=uuids.split(",") if uuids else [],
        since=task.statuses[0].timestamp if task.statuses else None,
        healthy=task.statuses[-1].healthy if task.statuses else None,
        bad_gpu=_label(task.labels, BAD_GPU),
        gpu_memory=sum(_shared(task.resources).values()),
    )


def _state(agent: ListedAgent) -> str:
    if agent.drain_info:
        return agent.drain_info.state.lower()
    return "deactivated" if agent.deactivated else "active" if agent.active else "disconnected"


def view_of(state: ClusterState) -> list[AgentView]:
    frameworks = {each.framework_info.id.value: each for each in state.get_frameworks.frameworks}
    tasks: dict[str, list[FullTask]] = {}
    for task in sorted(state.get_tasks.tasks, key=lambda task: task.task_id.value):
        # The master lists an ended task until its framework has acknowledged that.
        if task.state not in TERMINAL_STATES:
            tasks.setdefault(task.agent_id.value, []).append(task)
    return [
        AgentView(
            id=info.id.value,
            hostname=info.hostname,
            address=agent.pid.partition("@")[2],
            state=_state(agent),
            attributes=dict(attributes.from_wire(info.attributes, info.hostname)),
            gpus=_gpus(agent.total_resources),
            free_gpus=_gpus(agent.total_resources) - _gpus(agent.allocated_resources),
            free_gpu_memory={
                number: size - _shared(agent.allocated_resources)[number]
                for number, size in _shared(agent.total_resources).items()
            },
            holders=[
                _holder(task, info.hostname, frameworks.get(task.framework_id.value))
                for task in tasks.get(info.id.value, ())
            ],
        )
        for agent in sorted(state.get_agents.agents, key=lambda agent: agent.agent_info.hostname)
        for info in [agent.agent_info]
    ]


def read_cluster(master: Master | Destination) -> list[AgentView]:
    """Returns the cluster's agents, from one blocking call to the leading master, or raises a Failure.

    A caller that asks often should keep a Master, which keeps its session with ZooKeeper."""
    asked = master if isinstance(master, Master) else Master(master)
    return view_of(asked.ask({"type": "GET_STATE"}, StateAnswer).get_state)
