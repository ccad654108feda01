"""Turns the offers that have been chosen into ACCEPT calls, without sending them."""

import os
import socket
import sysconfig
from collections.abc import Sequence
from typing import Any

from executor.framework.instance import Agent, task_id_of
from executor.framework.offers import Lot
from executor.framework.progress import Progress
from executor.framework.task_builder import Member, TaskBuilder
from executor.framework.wire import Offer

# Mesos offers an agent again at once when more of it comes free, so this filter delays nothing.
FILTERS = {"refuse_seconds": 5}


def local_executor(offer: Offer) -> str | None:
    """Returns the path of this installation's executor if the offer's agent is on this machine."""
    is_here = offer.url.address.ip.startswith("127.") or offer.hostname == socket.gethostname()
    path = os.path.join(sysconfig.get_path("scripts"), "gpuexec-executor")
    return path if is_here and os.path.exists(path) else None


def accepts(
    lots: Sequence[Lot], builder: TaskBuilder, progress: Progress, by_name: bool, now: float
) -> list[dict[str, Any]]:
    """Marks the next waiting instance as launched on each lot, and returns the calls that launch them.

    `by_name` says to reach agents by their hostnames."""
    members: list[Member] = []
    agents: dict[str, tuple[Agent, str | None, list[Offer]]] = {}
    for lot in lots:
        if (agent_id := (offer := lot.offers[0]).agent_id.value) not in agents:
            agent = Agent(agent_id, offer.hostname, offer.url.address.endpoint(by_name))
            agents[agent_id] = agent, local_executor(offer), lot.offers
        agent, program, _ = agents[agent_id]
        instance = progress.launch_next(agent, now)
        task_id = task_id_of(progress.job_id, instance)
        members.append(Member(task_id, instance.number, offer, lot.pool, program))
    tasks: dict[str, list[dict[str, Any]]] = {agent_id: [] for agent_id in agents}
    for member, task in zip(members, builder.build(members), strict=True):
        named = task.get("discovery", {}).get("ports", {}).get("ports", ())
        progress.instances[member.number].ports = {port["name"]: port["number"] for port in named}
        tasks[task["agent_id"]["value"]].append(task)
    return [
        {
            "offer_ids": [offer.id for offer in agents[agent_id][2]],
            "operations": [{"type": "LAUNCH", "launch": {"task_infos": infos}}],
            "filters": FILTERS,
        }
        for agent_id, infos in tasks.items()
    ]
