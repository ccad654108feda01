"""Turns a job and the offers that have been chosen for it into TaskInfos."""

import os
import socket
import sysconfig
import time
from collections.abc import Mapping, Sequence
from typing import Any

from executor.job.model import Job
from executor.mesos.gpu_shares import gpu_of
from executor.mesos.owner import BAD_GPU, OWN_RIGHTS, PREFETCH, SUBMITTER
from executor.mesos.wire import Label, Labels
from executor.scheduler.policy.instance import Agent, task_id_of
from executor.scheduler.pools.mesos.api.wire import Offer
from executor.scheduler.pools.mesos.offers import Lot
from executor.scheduler.pools.mesos.task_builder import Member, TaskBuilder
from executor.scheduler.store.active import ActiveJob
from executor.scheduler.store.records import StoredJob


def local_executor(offer: Offer) -> str | None:
    """Returns the path of this installation's executor if the offer's agent is on this machine."""
    is_here = offer.url.address.ip.startswith("127.") or offer.hostname == socket.gethostname()
    path = os.path.join(sysconfig.get_path("scripts"), "gpuexec-executor")
    return path if is_here and os.path.exists(path) else None


def builder_for(stored: StoredJob, job: Job) -> TaskBuilder:
    labels = [Label(SUBMITTER, stored.submitter), *(Label(*pair) for pair in stored.labels.items())]
    labels += Labels.of({"image": stored.demand.image}).labels if stored.demand.image else ()
    if stored.is_confined:
        labels.append(Label(OWN_RIGHTS, "true"))
    if stored.holds_bad_gpu:
        labels.append(Label(BAD_GPU, stored.holds_bad_gpu))
    if stored.prefetch:
        labels.append(Label(PREFETCH, stored.prefetch.job_id))
    return TaskBuilder(job, stored.deployment, labels=Labels(tuple(labels)), stored=stored)


def launch_on(
    lots: Sequence[Lot], job: ActiveJob, builder: TaskBuilder, framework_id: str, *, by_name: bool
) -> list[Mapping[str, Any]]:
    """Marks the job's next waiting instance as launched on each lot, and returns their TaskInfos.

    `by_name` says to reach agents by their hostnames."""
    members, job.standing.framework_id = [], framework_id
    for lot in lots:
        offer = lot.offers[0]
        agent = Agent(offer.agent_id.value, offer.hostname, offer.url.address.endpoint(by_name))
        (instance := job.progress.launch_next(agent, time.time())).framework_id = framework_id
        members.append(
            Member(task_id_of(job.id, instance), instance.number, offer, lot.pool, local_executor(offer))
        )
    tasks = builder.build(members)
    for member, task in zip(members, tasks, strict=True):
        named = task.get("discovery", {}).get("ports", {}).get("ports", ())
        instance = job.progress.instances[member.number]
        instance.ports = {port["name"]: port["number"] for port in named}
        instance.shared_gpu = next(
            (r["name"] for r in task["resources"] if gpu_of(r["name"]) is not None), None
        )
    return [*tasks]
