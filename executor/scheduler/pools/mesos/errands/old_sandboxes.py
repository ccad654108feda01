"""Reaches a job's sandboxes on an agent that has come back under a new id.

Such an agent still has the sandboxes on its disk, but serves only those of its new id. So a short task there
hard-links their files into its own sandbox, which takes no more room. The file `linked/OLD_AGENT_ID` in the
job's folder says where that sandbox is.
"""

import os
from contextlib import closing, suppress
from typing import Any

from executor.scheduler.policy.instance import Agent
from executor.scheduler.policy.placement import Demand
from executor.scheduler.pools.mesos.api import transport
from executor.scheduler.pools.mesos.api.master import Master
from executor.scheduler.pools.mesos.api.wire import AgentAnswer
from executor.scheduler.pools.mesos.errands.framework import Errands
from executor.scheduler.pools.mesos.offers import Lot
from executor.scheduler.store.records import Destination, Login
from isolators.base import log, storage
from isolators.errors import Failure

_NEEDS = {"cpus": 0.01, "mem": 64.0}
_OFFER_SECONDS = 30.0
# An executor starts in slaves/AGENT/frameworks/FRAMEWORK/executors/EXECUTOR/runs/CONTAINER.
_SCRIPT = """for task in ../../../../../../../"$1"/frameworks/*/executors/"$2".*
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


def _link(master: Master, role: str, job_id: str, agent: Agent, new_id: str) -> str:
    log.info("%s has a new id, so its earlier sandboxes are linked into a new one", agent.hostname)
    errands = Errands(
        master,
        "link",
        Demand({name: 2 * value for name, value in _NEEDS.items()}),
        lambda task_id, lot: _errand(task_id, lot, agent.id, job_id),
        {new_id: agent.hostname},
    )
    [done] = errands.run(f"sandboxes of {job_id}", role, _OFFER_SECONDS)
    if done.task_id is None:
        raise Failure(
            f"{agent.hostname} has come back under a new id, and had no room for the short task that reaches "
            f"its earlier sandboxes: {done.problem}",
            f"Try again later, or look for {job_id} in slaves/{agent.id} below its --work_dir.",
        )
    return f"/frameworks/{errands.id}/executors/{done.task_id}/runs/latest"


def folder_under_new_id(job_folder: str, agent: Agent, destination: Destination, login: Login) -> str | None:
    """Returns the folder in which the agent now serves a job's sandboxes, each under its task's id.

    Returns None if the agent still has the id that it had when the task ran."""
    new_id, job_id = "", os.path.basename(job_folder)
    with closing(Master(destination, login=login)) as master:
        with suppress(transport.Refused):
            answer = transport.ask(agent.address, master.access, {"type": "GET_AGENT"}, AgentAnswer)
            new_id = answer.get_agent.agent_info.id.value
        if new_id in ("", agent.id):
            return None
        with storage.locked(folder := f"{storage.make_folder(job_folder)}/linked"):
            linked = storage.read_record(path := os.path.join(folder, agent.id.replace("/", "_")), _Linked)
            if linked is None or linked.agent_id != new_id:
                linked = _Linked(new_id, _link(master, destination.role, job_id, agent, new_id))
                storage.write_record(path, linked)
    return linked.folder
