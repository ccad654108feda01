"""Describes submitted jobs, or one job's instances, for `ps`."""

import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from executor.framework import background, wording
from executor.framework.instance import Ending, Fate, Instance, State, task_id_of
from executor.framework.observe import Observer
from executor.framework.progress import Progress
from executor.framework.record import JobRecord, Jobs, Target
from executor.handles.contract import Status, outcome_fields
from executor.handles.job.fetching import Fetched
from executor.handles.job.targets import warn_if_unattended
from executor.job.sweeps import values_of
from isolators.base.units import Size
from isolators.errors import Failure


def _missing_results(record: JobRecord, instances: Sequence[Instance]) -> Failure | None:
    """Says which results have failed to come. Results that a client is still fetching are not missing."""
    owed = (fetched := Fetched(record)).owed(instances)
    return fetched.failure(filter(fetched.failed_try, owed) if owed and record.has_client else owed)


def _size(instances: Sequence[Instance]) -> Size | None:
    """Returns the size of what the instances have left on their agents, as far as their executors have
    said."""
    sizes = [each.ending.kept.size for each in instances if each.ending and each.ending.kept]
    return Size(sum(sizes)) if sizes else None


def _outcome(record: JobRecord, instances: Sequence[Instance], ending: Ending | None) -> dict[str, Any]:
    code, missing = ending.known_code if ending else None, _missing_results(record, instances)
    outcome = outcome_fields(code, missing, owes_results=bool(Fetched(record).owed(instances)))
    return outcome | {"size": _size(instances)}


def _tally(record: JobRecord, progress: Progress) -> str:
    results = _outcome(record, progress.instances, None)["results"]
    return wording.tally(progress) + (f" (results {results})" if results else "")


def _is_current(record: JobRecord) -> bool:
    progress = record.progress()
    return not (progress.is_over and record.is_closed) or bool(Fetched(record).owed(progress.instances))


def _job_entry(record: JobRecord, progress: Progress) -> dict[str, Any]:
    ending = progress.deciding().ending if progress.is_over else None
    return {
        "id": record.id,
        "name": record.job.name,
        "master": record.stored.destination.master,
        "framework_id": record.framework_id,
        "created": record.stored.created,
        "attached": record.has_client,
        "background_pid": background.pid_of(record),
        "submitter": record.stored.submitter,
        "output": record.stored.output,
        "instances": {state.value: count for state, count in progress.counts.items() if count},
    } | _outcome(record, progress.instances, ending)


def of_all(state_dir: str, *, ended_too: bool) -> Status:
    records = [record for record in Jobs(state_dir).all() if ended_too or _is_current(record)]
    for record in records:
        warn_if_unattended(record)
    jobs = [(record, Observer(record).progress()) for record in records]
    rows = (
        (
            record.id,
            record.job.name,
            wording.clock(time.time() - record.stored.created),
            "background" if background.pid_of(record) else "yes" if record.has_client else "no",
            _tally(record, progress),
            record.stored.submitter,
            _size(progress.instances),
        )
        for record, progress in jobs
    )
    headings = "ID", "NAME", "AGE", "ATTACHED", "INSTANCES", "SUBMITTER", "SIZE"
    return Status([_job_entry(*job) for job in jobs], headings, rows)


def _instance_entry(record: JobRecord, instance: Instance) -> dict[str, Any]:
    ending = instance.ending
    return {
        "instance": instance.number,
        "state": instance.state,
        "attempts": instance.attempt,
        "retries": instance.retries,
        "mesos_task_id": task_id_of(record.id, instance) if instance.attempt else None,
        "agent_id": instance.agent and instance.agent.id,
        "hostname": instance.agent and instance.agent.hostname,
        "address": instance.agent and instance.agent.host,
        "ports": instance.ports,
        "healthy": instance.healthy,
        "params": values_of(record.job.params, instance.number),
        "cause": ending and ending.cause,
        "signal": ending and ending.signal,
        "message": ending and ending.message,
    } | _outcome(record, [instance], ending)


def _as_it_ended(attempt: Instance) -> Instance:
    """Returns an earlier attempt as failed or killed. The journal has it as waiting for the next attempt."""
    is_killed = attempt.ending and attempt.ending.fate is Fate.KILLED
    return (
        replace(attempt, state=State.KILLED if is_killed else State.FAILED)
        if attempt.state is State.WAITING and attempt.ending
        else attempt
    )


def of_instances(target: Target, chosen: Sequence[Instance]) -> Status:
    """Describes the instances that `target` chooses. The table of one instance has all of its attempts."""
    record, number, attempt = target
    instances = list(chosen) if attempt is None else [_as_it_ended(chosen[0])]
    earlier = []
    if number is not None and attempt is None:
        attempts = record.attempts().get(number, {}).values()
        earlier = [_as_it_ended(each) for each in attempts if each.attempt < instances[-1].attempt]
    return Status(
        [_instance_entry(record, instance) for instance in instances],
        wording.headings(record.job),
        (wording.row(record.job, each, time.time()) for each in (*earlier, *instances)),
        _missing_results(record, chosen),
    )
