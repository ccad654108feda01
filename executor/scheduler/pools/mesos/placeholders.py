"""Keeps a bad GPU from stopping its agent's other GPUs.

An agent grants its lowest free GPU, so it grants a bad one again and again. A placeholder is a job of the
scheduler's own, whose tasks ask that agent for one GPU each. A task that gets a good GPU ends at once, and
one that gets a bad GPU holds it until it is fit for use again.
"""

import math
import os
import time
from collections import Counter
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from executor import documents
from executor.job.model import Job
from executor.scheduler.policy.amounts import minus
from executor.scheduler.policy.instance import Agent, State
from executor.scheduler.policy.situation import Machine
from executor.scheduler.pools.mesos.task_builder import demand_of
from executor.scheduler.store.active import ActiveJob
from executor.scheduler.store.records import OWN_USER, StoredJob
from isolators.base import storage
from isolators.edits import User
from isolators.errors import brief

# The GPUs of this long ago may not have been granted yet, so a further fault on that agent is no news.
_SETTLE_SECONDS = 10.0


class Placeholders:
    """Decides when an agent needs placeholders."""

    def __init__(self) -> None:
        self._sent_at: dict[str, float] = {}

    def needed_after(self, failed: StoredJob, agent: Agent, why: str) -> tuple[StoredJob, bytes] | None:
        """Returns a job, with its keys, that finds the bad one among the GPUs that `failed` has had."""
        gpus = int(failed.demand.needs.get("gpus", 0))
        if not gpus or time.monotonic() < self._sent_at.get(agent.id, -math.inf) + _SETTLE_SECONDS:
            return None
        self._sent_at[agent.id] = time.monotonic()
        keys = {"name": "bad-gpu", "command": "true", "gpus": 1, "cpus": 0.01, "memory": "32m"}
        job = documents.convert(keys | {"constraints": [f"hostname={agent.hostname}"]}, Job, "a placeholder")
        stored = StoredJob(
            id=f"job-{storage.random_name()}",
            name=job.name,
            created=time.time(),
            stamp=0,
            submitter=OWN_USER,
            account=User(os.geteuid(), os.getegid()),
            priority="high",
            instances=gpus,
            demand=demand_of(job),
            destination=failed.destination,
            deployment=replace(failed.deployment, taskfs=None),
            holds_bad_gpu=brief(why.partition("\n")[0], 300),
        )
        return stored, msgspec.json.encode(documents.plain(job))


def without_bad_gpus(machines: list[Machine], live: Iterable[ActiveJob]) -> list[Machine]:
    """Takes the GPUs that placeholders hold out of the agents' totals, so that no room is kept on them."""
    held = Counter(
        instance.agent.id
        for job in live
        if job.stored.holds_bad_gpu
        for instance in job.progress.live.values()
        if instance.agent and instance.state is State.STARTING
    )
    if not held:
        return machines
    return [each._replace(total=minus(each.total, {"gpus": held[each.room.agent_id]})) for each in machines]
