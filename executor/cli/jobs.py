"""What `ps`, `logs` and `kill` do when they are given a submitted job."""

import argparse
import signal
import time
from collections.abc import Sequence
from typing import Any

from executor.cli.tables import print_json, print_table
from executor.config import state_folder
from executor.framework import wording
from executor.framework.agent_files import AgentFiles
from executor.framework.attachment import Attachment, Mode
from executor.framework.display import Display
from executor.framework.instance import FINAL, LIVE, Instance, task_id_of
from executor.framework.observe import Observer
from executor.framework.output import Output
from executor.framework.progress import Progress
from executor.framework.record import JobRecord, Jobs
from executor.state.history import LOG_FILE
from isolators.base import log
from isolators.errors import EXIT_LAUNCH_FAILED, EXIT_USAGE, Failure, Invalid

_LOOK_SECONDS = 0.5
_CLIENT_SECONDS = 20.0
_QUIET_SECONDS = 5.0


def _job_entry(record: JobRecord, progress: Progress) -> dict[str, Any]:
    ending = progress.deciding().ending if progress.is_over else None
    return {
        "id": record.id,
        "name": record.job.name,
        "master": record.order.destination.master,
        "framework_id": record.framework_id,
        "created": record.order.created,
        "attached": record.has_client,
        "instances": {state.value: count for state, count in progress.counts.items() if count},
        "exit_code": ending and ending.known_code,
    }


def list_jobs(args: argparse.Namespace) -> None:
    records = [
        r for r in Jobs(state_folder()).all() if not (r.progress().is_over and r.is_closed) or args.all
    ]
    jobs = [(record, Observer(record).progress()) for record in records]
    if args.json:
        print_json([_job_entry(*job) for job in jobs])
        return
    rows = (
        (
            r.id,
            r.job.name,
            wording.clock(time.time() - r.order.created),
            "yes" if r.has_client else "no",
            text,
        )
        for r, text in ((record, wording.tally(progress)) for record, progress in jobs)
    )
    print_table(("ID", "NAME", "AGE", "ATTACHED", "INSTANCES"), rows)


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
        "exit_code": ending and ending.known_code,
        "cause": ending and ending.cause,
        "message": ending and ending.message,
    }


def list_instances(args: argparse.Namespace) -> None:
    record, number = Jobs(state_folder()).find(args.task)
    instances = _chosen(Observer(record).progress(), number)
    if args.json:
        print_json([_instance_entry(record, instance) for instance in instances])
    else:
        print_table(wording.HEADINGS, (wording.row(instance, time.time()) for instance in instances))


def show_logs(args: argparse.Namespace) -> int:
    record, number = Jobs(state_folder()).find(args.task)
    if args.process:
        remedy = f"`gpuexec cp {record.id}:.logs/NAME FOLDER` fetches one process's."
        raise Invalid("--process is for this host's tasks", remedy, EXIT_USAGE)
    observer, display = Observer(record), Display(prefixed=number is None and record.job.instances > 1)
    output, shown = Output(display), dict[int, tuple[AgentFiles, bool]]()
    while True:
        # Looked at first: a client that leaves in between has written all that it will.
        has_client, instances = record.has_client, _chosen(observer.progress(), number)
        goes_on = args.follow and any(
            i.state in LIVE or (has_client and i.state not in FINAL) for i in instances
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
                output.follow(files, {LOG_FILE: 0} if args.executor else instance.offsets, instance.number)
                shown[instance.number] = files, is_done
                if is_done or not goes_on:
                    output.finish(files)
            if not args.follow:
                output.wait()
        if not goes_on or display.error:
            break
        time.sleep(_LOOK_SECONDS)
    if display.error:
        return 128 + signal.SIGPIPE if isinstance(display.error, BrokenPipeError) else EXIT_LAUNCH_FAILED
    output.wait()
    return EXIT_LAUNCH_FAILED * output.is_cut_short


def _take_over(record: JobRecord) -> bool:
    """Returns False once an attached client has stopped the job itself."""
    began, has_said, limit = time.monotonic(), False, record.stop_seconds + _CLIENT_SECONDS
    while not record.attach():
        if record.progress().is_over and record.is_closed:
            return False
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
    return True


def kill_jobs(references: Sequence[str], args: argparse.Namespace) -> int:
    found = [Jobs(state_folder()).find(reference) for reference in references]
    if args.signal or any(number is not None for _, number in found):
        raise Invalid(
            "a submitted job is stopped whole, and Mesos carries no other signal to it",
            "Leave out --signal and the instance, or use `gpuexec kill` on the agent.",
            EXIT_USAGE,
        )
    for record, _ in found:
        record.ask_to_stop(args.grace)
    for record, _ in found:
        if _take_over(record) and (code := Attachment(record, record.job, Mode.STOP).run()):
            return code
    return 0
