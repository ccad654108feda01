"""`gpuexec ps` of submitted jobs, and of one job's instances."""

import argparse
import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from executor.cli.tables import print_json, print_table
from executor.config import state_folder
from executor.framework import background, wording
from executor.framework.instance import Ending, Fate, Instance, State, task_id_of
from executor.framework.observe import Observer
from executor.framework.progress import Progress
from executor.framework.record import JobRecord, Jobs
from executor.handles.contract import End
from executor.handles.fetching import Fetched
from executor.handles.job import JobHandle, find_job, missing_results, warn_if_unattended
from executor.job.sweeps import values_of
from isolators.base.units import Size


def _size(instances: Sequence[Instance]) -> Size | None:
    """Of what they have left on their agents, as far as their executors have said."""
    sizes = [each.ending.kept.size for each in instances if each.ending and each.ending.kept]
    return Size(sum(sizes)) if sizes else None


def _outcome(record: JobRecord, instances: Sequence[Instance], ending: Ending | None) -> dict[str, Any]:
    """The exit code is 0 only once the results are in place."""
    missing, code = missing_results(record, instances), ending.known_code if ending else None
    results = "missing" if missing else "coming" if Fetched(record).owed(instances) else None
    is_open = code is None or (code == 0 and results == "coming")
    return {
        "exit_code": None if is_open else End(code or 0, missing).exit_code,
        "results": results,
        "missing": missing and missing.problem,
        "size": _size(instances),
    }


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


def list_jobs(args: argparse.Namespace) -> None:
    records = [record for record in Jobs(state_folder()).all() if args.all or _is_current(record)]
    for record in records:
        warn_if_unattended(record)
    jobs = [(record, Observer(record).progress()) for record in records]
    if args.json:
        print_json([_job_entry(*job) for job in jobs])
        return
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
    print_table(("ID", "NAME", "AGE", "ATTACHED", "INSTANCES", "SUBMITTER", "SIZE"), rows)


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
    """The journal has an attempt that was followed by another as waiting for that."""
    is_killed = attempt.ending and attempt.ending.fate is Fate.KILLED
    return (
        replace(attempt, state=State.KILLED if is_killed else State.FAILED)
        if attempt.state is State.WAITING and attempt.ending
        else attempt
    )


def list_instances(args: argparse.Namespace) -> None:
    record, number, attempt = target = find_job(args.task, any_attempt=True)
    instances = list(chosen := JobHandle(target).instances())
    if attempt is not None:
        instances = [_as_it_ended(instances[0])]
    if args.json:
        print_json([_instance_entry(record, instance) for instance in instances])
    else:
        if number is not None and attempt is None:
            attempts = record.attempts().get(number, {}).values()
            instances[:0] = (_as_it_ended(each) for each in attempts if each.attempt < instances[-1].attempt)
        rows = (wording.row(record.job, each, time.time()) for each in instances)
        print_table(wording.headings(record.job), rows)
    if missing := missing_results(record, chosen):
        raise missing
