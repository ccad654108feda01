"""Reaches a job's sandboxes on an agent that has come back under a new id.

Such an agent still has the sandboxes on its disk, but serves only those of its new id. So a short task there
hard-links their files into its own sandbox, which takes no more room. The file `linked/OLD_AGENT_ID` in the
job's folder says where that sandbox is.
"""

import os
from contextlib import suppress
from typing import Any

from executor.framework import transport
from executor.framework.access import Access
from executor.framework.errands import Errands
from executor.framework.instance import Agent
from executor.framework.master_api import Master
from executor.framework.offers import Lot
from executor.framework.placement import Demand
from executor.framework.record import JobRecord
from executor.framework.wire import AgentAnswer
from isolators.base import log, storage
from isolators.errors import Failure

_NEEDS = {"cpus": 0.01, "mem": 64.0}
_OFFER_SECONDS = 30.0
# An executor starts in slaves/AGENT/frameworks/FRAMEWORK/executors/EXECUTOR/runs/CONTAINER.
_SCRIPT = """for task in ../../../../../../../"$1"/frameworks/"$2"*/executors/*
do cp -al "$task/runs/latest/." "./${task##*/}"
done"""


class _Linked(storage.Record):
    agent_id: str
    folder: str


def _errand(task_id: str, lot: Lot, old_agent: str, job_id: str) -> list[dict[str, Any]]:
    """Returns the TaskInfo of the task that links the sandboxes.

    The script is the executor itself, so it needs nothing of the agent but a shell. Mesos reports a task as
    failed if its executor exits without an update, so this task always ends as failed."""
    command = {
        "shell": False,
        "value": "/bin/sh",
        "arguments": ["sh", "-c", _SCRIPT, "sh", old_agent, job_id],
    }
    executor = {"executor_id": {"value": task_id}, "command": command, "resources": lot.pool.take(_NEEDS)}
    return [
        {
            "name": f"link the earlier sandboxes of {job_id}",
            "task_id": {"value": task_id},
            "agent_id": {"value": lot.offers[0].agent_id.value},
            "resources": lot.pool.take(_NEEDS),
            "executor": executor,
        }
    ]


def _link(record: JobRecord, agent: Agent, new_id: str) -> str:
    log.info("%s has a new id, so its earlier sandboxes are linked into a new one", agent.hostname)
    destination, demand = record.stored.destination, Demand({k: 2 * v for k, v in _NEEDS.items()})
    errands = Errands(
        Master(destination),
        "link",
        demand,
        lambda task_id, lot: _errand(task_id, lot, agent.id, record.id),
        {new_id: agent.hostname},
    )
    [done] = errands.run(f"sandboxes of {record.id}", destination.role, _OFFER_SECONDS)
    if done.task_id is None:
        raise Failure(
            f"{agent.hostname} has come back under a new id, and had no room for the short task that reaches "
            f"its earlier sandboxes: {done.problem}",
            f"Try again later, or look in slaves/{agent.id}/frameworks/{record.id} below its --work_dir.",
        )
    return f"/frameworks/{errands.id}/executors/{done.task_id}/runs/latest"


def folder_under_new_id(record: JobRecord, agent: Agent, access: Access) -> str | None:
    """Returns the folder in which the agent now serves the job's sandboxes, each under its task's id.

    Returns None if the agent still has the id that it had when the task ran."""
    new_id = ""
    with suppress(transport.Refused):
        answer = transport.ask(agent.address, access, {"type": "GET_AGENT"}, AgentAnswer)
        new_id = answer.get_agent.agent_info.id.value
    if new_id in ("", agent.id):
        return None
    with storage.locked(folder := f"{record.folder}/linked"):
        linked = storage.read_record(path := os.path.join(folder, agent.id.replace("/", "_")), _Linked)
        if linked is None or linked.agent_id != new_id:
            storage.write_record(path, linked := _Linked(new_id, _link(record, agent, new_id)))
    return linked.folder
