"""Prints who holds which of a cluster's GPUs, and since when, for `gpus --master` and `ps --master`."""

import time
from collections.abc import Iterator, Sequence

from executor.cli.printing.tables import print_json, print_table
from executor.scheduler.pools.mesos.cluster_view import AgentView, Holder
from isolators.base.units import Size, clock


def _since(holder: Holder) -> tuple[str | None, str | None]:
    if not holder.since:
        return None, None
    began = time.strftime("%Y-%m-%d %H:%M", time.localtime(holder.since))
    return began, clock(time.time() - holder.since)


def _gpu_rows(agent: AgentView) -> Iterator[tuple[object, ...]]:
    where, holders = (
        (agent.hostname, agent.attributes.get("gpu_model")),
        [h for h in agent.holders if h.gpus or h.gpu_memory],
    )
    for holder in holders:
        uuids = ",".join(holder.gpu_uuids) or None
        name = f"bad: {holder.bad_gpu}" if holder.bad_gpu else holder.name
        yield (
            *where,
            holder.gpus or Size(holder.gpu_memory),
            holder.task_id,
            name,
            holder.user,
            *_since(holder),
            uuids,
        )
    unseen = agent.gpus - agent.free_gpus - sum(holder.gpus for holder in holders)
    idle = "free" if agent.state == "active" else f"idle ({agent.state})"
    for count, text in (unseen, "held by no task that you can see"), (agent.free_gpus, idle):
        if count > 0:
            yield *where, count, text, *[None] * 5
    for number, size in agent.free_gpu_memory.items():
        yield *where, Size(size), f"{idle}, of the shared GPU {number}", *[None] * 5


def print_gpus(agents: Sequence[AgentView], *, as_json: bool) -> None:
    if as_json:
        print_json({"agents": agents})
        return
    free = sum(agent.free_gpus for agent in agents if agent.state == "active")
    print(f"{free} of {sum(agent.gpus for agent in agents)} GPUs are free")
    headings = "AGENT", "MODEL", "GPUS", "HOLDER", "NAME", "USER", "SINCE", "TIME", "UUIDS"
    print_table(headings, (row for agent in agents for row in _gpu_rows(agent)))


def print_tasks(agents: Sequence[AgentView], *, as_json: bool) -> None:
    tasks = [holder for agent in agents for holder in agent.holders]
    if as_json:
        print_json(tasks)
        return
    health = {True: " (healthy)", False: " (unhealthy)", None: ""}
    rows = (
        (t.task_id, t.name, t.user, t.state + health[t.healthy], t.hostname, t.gpus, *_since(t), t.framework)
        for t in tasks
    )
    print_table(("TASK", "NAME", "USER", "STATE", "AGENT", "GPUS", "SINCE", "TIME", "FRAMEWORK"), rows)
