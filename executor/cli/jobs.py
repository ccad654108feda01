"""What `ps`, `logs`, `kill` and `wait` do when they are given a submitted job."""

import argparse
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from executor.cli.job_client import attend
from executor.cli.log_reader import start_of_last
from executor.cli.tables import print_json, print_table
from executor.config import state_folder
from executor.framework import background, results, wording
from executor.framework.agent_files import AgentFiles
from executor.framework.audience import Mode
from executor.framework.display import Display
from executor.framework.instance import FINAL, LIVE, Fate, Instance, State, task_id_of
from executor.framework.observe import Observer
from executor.framework.output import Output
from executor.framework.progress import Progress
from executor.framework.record import JobRecord, Jobs, Request, Target
from executor.job.sweeps import values_of
from executor.state.history import LOG_FILE
from isolators.base import log
from isolators.errors import EXIT_LAUNCH_FAILED, EXIT_USAGE, Failure, Invalid

_LOOK_SECONDS = 0.5
_CLIENT_SECONDS = 20.0
_QUIET_SECONDS = 5.0


def _unattended(record: JobRecord) -> str:
    said = background.last_words(record)
    why = f" ({said})" if said and not said.startswith("warning: ") else ""
    return f"the client of {record.id} has ended{why}, so its queue, retries and results wait"


def _warn_if_unattended(record: JobRecord) -> None:
    if not record.has_client and not record.progress().is_over:
        log.warning("%s: `gpuexec attach -d %s` resumes it", _unattended(record), record.id)


def find_job(text: str, *, takes_over: bool = False, any_attempt: bool = False) -> Target:
    """Says so if the job has lost its client. Without `any_attempt`, only the latest one can be named."""
    record, number, attempt = target = Jobs(state_folder()).target(text)
    if number is not None and attempt is not None:
        latest = record.progress().instances[number].attempt
        if not 1 <= attempt <= latest or (attempt < latest and not any_attempt):
            why = "has ended" if 1 <= attempt < latest else "does not exist"
            problem = f"attempt {attempt} of {record.id}.{number} {why}"
            raise Invalid(problem, f"`gpuexec ps {record.id}.{number}` lists them.", EXIT_USAGE)
    if not takes_over:
        _warn_if_unattended(record)
    elif not record.has_client and not record.progress().is_over:
        log.warning("the client of %s has ended, so this one takes over", record.id)
    return target


def _job_entry(record: JobRecord, progress: Progress) -> dict[str, Any]:
    ending = progress.deciding().ending if progress.is_over else None
    return {
        "id": record.id,
        "name": record.job.name,
        "master": record.order.destination.master,
        "framework_id": record.framework_id,
        "created": record.order.created,
        "attached": record.has_client,
        "background_pid": background.pid_of(record),
        "submitter": record.order.submitter,
        "output": record.order.output,
        "instances": {state.value: count for state, count in progress.counts.items() if count},
        "exit_code": ending and ending.known_code,
    }


def list_jobs(args: argparse.Namespace) -> None:
    records = [
        r for r in Jobs(state_folder()).all() if not (r.progress().is_over and r.is_closed) or args.all
    ]
    for record in records:
        _warn_if_unattended(record)
    jobs = [(record, Observer(record).progress()) for record in records]
    if args.json:
        print_json([_job_entry(*job) for job in jobs])
        return
    rows = (
        (
            record.id,
            record.job.name,
            wording.clock(time.time() - record.order.created),
            "background" if background.pid_of(record) else "yes" if record.has_client else "no",
            wording.tally(progress),
            record.order.submitter,
        )
        for record, progress in jobs
    )
    print_table(("ID", "NAME", "AGE", "ATTACHED", "INSTANCES", "SUBMITTER"), rows)


def _chosen(progress: Progress, number: int | None) -> Sequence[Instance]:
    return progress.instances if number is None else [progress.instances[number]]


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
        "exit_code": ending and ending.known_code,
        "cause": ending and ending.cause,
        "signal": ending and ending.signal,
        "message": ending and ending.message,
    }


def instances_of(target: Target, observer: Observer) -> Sequence[Instance]:
    """Each at its latest attempt, unless the target names another."""
    record, number, attempt = target
    instances = _chosen(observer.progress(), number)
    if number is None or attempt in (None, instances[0].attempt):
        return instances
    return [record.attempts()[number][attempt]]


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
    instances = list(instances_of(target, Observer(record)))
    if attempt is not None:
        instances = [_as_it_ended(instances[0])]
    if args.json:
        print_json([_instance_entry(record, instance) for instance in instances])
        return
    if number is not None and attempt is None:
        attempts = record.attempts().get(number, {}).values()
        instances[:0] = (_as_it_ended(each) for each in attempts if each.attempt < instances[-1].attempt)
    print_table(
        wording.headings(record.job), (wording.row(record.job, each, time.time()) for each in instances)
    )


def _last_lines(files: AgentFiles, name: str, low: int, lines: int) -> int:
    """Where they begin. If the agent cannot say, reading the file reports that."""
    try:
        size = files.size(name)
        return (
            start_of_last(lines, lambda n, at: files.read(name, at)[:n], low, size - 1)[0] if lines else size
        )
    except Failure:
        return low


def show_logs(args: argparse.Namespace) -> int:
    record, number, attempt = target = find_job(args.task, any_attempt=True)
    if args.process:
        remedy = f"`gpuexec cp {record.id}:.logs/NAME FOLDER` fetches one process's."
        raise Invalid("--process is for this host's tasks", remedy, EXIT_USAGE)
    observer, display = Observer(record), Display(prefixed=number is None and record.job.instances > 1)
    output, shown = Output(display), dict[int, tuple[AgentFiles, bool]]()
    tail = args.tail
    while True:
        # Looked at first: a client that leaves in between has written all that it will.
        has_client, instances = record.has_client, instances_of(target, observer)
        goes_on = args.follow and any(
            i.state in LIVE or (has_client and attempt is None and i.state not in FINAL) for i in instances
        )
        for instance in instances:
            earlier, is_done = shown.get(instance.number, (None, False))
            if earlier and earlier.task_id != task_id_of(record.id, instance):
                output.finish(earlier, is_needed=False)
                del shown[instance.number]
            elif is_done:
                continue
            if instance.offsets is not None:
                files, is_done = AgentFiles(record, instance, observer.access), instance.state not in LIVE
                offsets = {LOG_FILE: 0} if args.executor else instance.offsets
                if tail is not None:
                    offsets = {name: _last_lines(files, name, low, tail) for name, low in offsets.items()}
                output.follow(files, offsets, instance.number)
                shown[instance.number] = files, is_done
                if is_done or not goes_on:
                    output.finish(files)
            if not args.follow:
                output.wait()
        if not goes_on or display.error:
            break
        # What starts from now on is new, and is shown whole.
        tail = None
        time.sleep(_LOOK_SECONDS)
    if display.error:
        return 128 + signal.SIGPIPE if isinstance(display.error, BrokenPipeError) else EXIT_LAUNCH_FAILED
    output.wait()
    return EXIT_LAUNCH_FAILED * output.is_cut_short


def _await_client(record: JobRecord, is_done: Callable[[Progress], bool], limit: float) -> bool:
    """Returns True once the job's client has done it, and False if there is none and the lock is ours."""
    began, has_said, progress = time.monotonic(), False, record.progress()
    while not record.attach():
        for instance in record.news():
            progress.adopt(instance)
        if is_done(progress):
            return True
        if (waited := time.monotonic() - began) > _QUIET_SECONDS and not has_said:
            has_said = True
            log.warning(
                "waiting up to %g s for the client that is attached to %s to stop it", limit, record.id
            )
        if waited > limit:
            raise Failure(
                f"the client that is attached to {record.id} has not stopped it",
                "It may be suspended or have no master. Resume it, or end it and try again.",
            )
    return False


def await_stop(record: JobRecord, numbers: Sequence[int] = (), grace: float | None = None) -> int:
    """Sees a stop through that has been asked for: of these instances, or else of the whole job."""

    def is_done(progress: Progress) -> bool:
        if numbers and not progress.is_over:
            return all(progress.instances[number].state in FINAL for number in numbers)
        return progress.is_over and record.is_closed

    limit = record.stop_seconds + (grace or 0) + _CLIENT_SECONDS
    return 0 if _await_client(record, is_done, limit) else attend(record, Mode.STOP)


def kill_jobs(references: Sequence[str], args: argparse.Namespace) -> int:
    found = [find_job(reference) for reference in references]
    if args.signal:
        raise Invalid(
            "Mesos carries no other signal than a stop to a submitted job",
            "Leave out --signal, or use `gpuexec exec JOB.N kill`.",
            EXIT_USAGE,
        )
    grace = None if args.grace is None else float(args.grace)
    records = {target.record.id: target.record for target in found}
    whole = {target.record.id for target in found if target.number is None}
    for record, number, _ in found:
        if record.id in whole:
            record.ask_to_stop(grace)
        else:
            record.request(Request(stop=number, grace=grace))
    code = 0
    for job_id, record in records.items():
        numbers = [n for each, n, _ in found if each.id == job_id and job_id not in whole and n is not None]
        code = code or await_stop(record, numbers, grace)
    return code


def await_end(record: JobRecord, number: int | None) -> int:
    """Returns the exit code of the job or the instance, once its results have been fetched too."""
    observer, progress = Observer(record), record.progress()
    while True:
        if has_client := record.has_client:
            for instance in record.news():
                progress.adopt(instance)
            known = progress
        else:
            progress, known = record.progress(), observer.progress()
        chosen = _chosen(known, number)
        if all(each.state in FINAL for each in chosen):
            is_owing = bool(results.owed(record, chosen))
            if not has_client or not (is_owing or (number is None and not record.is_closed)):
                break
        elif not has_client and not any(each.state in LIVE for each in chosen):
            raise Failure(_unattended(record), f"`gpuexec attach -d {record.id}` resumes it.")
        time.sleep(_LOOK_SECONDS / (5 if has_client else 1))
    if is_owing:
        log.error("results of %s have not been fetched: `gpuexec attach` tries again", record.id)
    ending = (known.deciding() if number is None else chosen[0]).ending
    code = ending.known_code if ending else 0
    return EXIT_LAUNCH_FAILED if code is None else code or EXIT_LAUNCH_FAILED * is_owing
