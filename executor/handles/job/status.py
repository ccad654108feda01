"""Describes submitted jobs, or one job's instances, for `ps`."""

import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from executor.handles.contract import Status, outcome_fields
from executor.handles.job.showing import wording
from executor.job.sweeps import values_of
from executor.scheduler import protocol
from executor.scheduler.client.choosing import every_scheduler
from executor.scheduler.client.job import SubmittedJob
from executor.scheduler.policy.instance import Fate, Instance, State, task_id_of
from executor.scheduler.protocol import Listed
from executor.scheduler.store.records import size_of
from executor.scheduler.whereabouts import Where
from isolators.base.units import Size, clock
from isolators.errors import Failure


def _job_entry(job: Listed, scheduler_pid: int) -> dict[str, Any]:
    standing = job.standing
    missing = Failure(standing.missing, "") if standing.missing else None
    return {
        "id": job.id,
        "name": job.name,
        "master": job.master,
        "framework_id": standing.framework_id,
        "created": job.created,
        "attached": job.is_attached,
        "scheduler_pid": scheduler_pid,
        "submitter": job.submitter,
        "priority": job.priority,
        "output": job.output,
        "instances": standing.counts,
        **outcome_fields(standing.exit_code, missing, owes_results=standing.owes_results),
        "size": None if standing.size is None else Size(standing.size),
    }


def _job_row(entry: dict[str, Any]) -> tuple[object, ...]:
    tally = wording.tally_of(entry["instances"]) + (
        f" (results {entry['results']})" if entry["results"] else ""
    )
    age, attached = clock(time.time() - entry["created"]), "yes" if entry["attached"] else "no"
    return entry["id"], entry["name"], age, attached, tally, entry["submitter"], entry["size"]


def of_all(where: Where, *, ended_too: bool) -> Status:
    jobs = [
        (job, scheduler.welcome.pid)
        for scheduler in every_scheduler(where)
        for job in scheduler.ask(protocol.ListJobs(ended_too), list[Listed])
    ]
    entries = [_job_entry(*pair) for pair in sorted(jobs, key=lambda pair: -pair[0].stamp)]
    headings = "ID", "NAME", "AGE", "ATTACHED", "INSTANCES", "SUBMITTER", "SIZE"
    return Status(entries, headings, map(_job_row, entries))


def _instance_entry(job: SubmittedJob, instance: Instance) -> dict[str, Any]:
    ending, size = instance.ending, size_of([instance])
    missing, owes_results = job.failure([instance], untried_too=False), job.is_owed(instance)
    return {
        "instance": instance.number,
        "state": instance.state,
        "attempts": instance.attempt,
        "retries": instance.retries,
        "mesos_task_id": task_id_of(job.id, instance) if instance.attempt else None,
        "agent_id": instance.agent and instance.agent.id,
        "hostname": instance.agent and instance.agent.hostname,
        "address": instance.agent and instance.agent.host,
        "ports": instance.ports,
        "published": instance.published,
        "gpus": instance.gpus,
        "healthy": instance.healthy,
        "params": values_of(job.keys.params, instance.number),
        "cause": ending and ending.cause,
        "signal": ending and ending.signal,
        "message": ending and ending.message,
        "waits_because": job.view.why if instance.state is State.WAITING else None,
        **outcome_fields(ending.exit_code if ending else None, missing, owes_results=owes_results),
        "size": None if size is None else Size(size),
    }


def _as_it_ended(attempt: Instance) -> Instance:
    """Returns an earlier attempt as failed or killed. The journal has it as waiting for the next attempt."""
    if not (attempt.state is State.WAITING and attempt.ending):
        return attempt
    is_killed = attempt.ending.fate in (Fate.KILLED, Fate.PREEMPTED)
    return replace(attempt, state=State.KILLED if is_killed else State.FAILED)


def with_attempts(job: SubmittedJob, instance: Instance) -> dict[str, Any]:
    """Returns an instance's entry in `ps JOB --json`, with an entry for each attempt under `history`."""
    history = [
        _instance_entry(job, _as_it_ended(each))
        | {"launched": each.launched, "ended": (each.ending.at or None) if each.ending else None}
        for each in job.attempts.get(instance.number, {}).values()
    ]
    return _instance_entry(job, instance) | {"history": history}


def of_instances(
    job: SubmittedJob, chosen: Sequence[Instance], number: int | None, attempt: int | None
) -> Status:
    """Describes the chosen instances. The table of one instance has all of its attempts."""
    instances = list(chosen) if attempt is None else [_as_it_ended(chosen[0])]
    earlier = []
    if number is not None and attempt is None:
        attempts = job.attempts.get(number, {}).values()
        earlier = [_as_it_ended(each) for each in attempts if each.attempt < instances[-1].attempt]
    return Status(
        [_instance_entry(job, instance) for instance in instances],
        wording.headings(job.keys),
        (wording.row(job.keys, each, time.time(), job.view.why) for each in (*earlier, *instances)),
        job.failure(chosen, untried_too=False),
    )
