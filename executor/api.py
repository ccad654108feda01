"""Lets another framework build the TaskInfo that runs a job under gpuexec-executor, and read its end.

Offers, TaskInfos and statuses are dicts, as in the JSON of the Mesos v1 API. docs/api.md is the manual.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from executor import documents
from executor.config import load_config, state_folder
from executor.job import packing, publishing
from executor.job.job_file import read_job, with_absolute_paths
from executor.job.model import Job
from executor.mesos.wire import TERMINAL_STATES, Label, Labels, TaskStatus
from executor.scheduler.policy import placement
from executor.scheduler.policy.limitations import limitation_of
from executor.scheduler.pools.mesos.api.wire import Offer
from executor.scheduler.pools.mesos.offers import Lot
from executor.scheduler.pools.mesos.task_builder import Member, TaskBuilder, check_submittable, demand_of
from executor.scheduler.store.code import with_code_sent
from executor.scheduler.store.records import Deployment
from executor.state.volumes import Volumes
from isolators.base import log
from isolators.errors import EXIT_USAGE, Failure, Invalid

__all__ = ["Failure", "Job", "Result", "load_job", "result", "task_info", "why_not"]

Json = Mapping[str, Any]


class Result(NamedTuple):
    """How a task ended, as read from its terminal status."""

    state: str
    cause: str | None
    """The cause is None if Mesos and not the executor reported the end, unless the task went over a limit."""
    exit_code: int | None
    """The exit code is None if Mesos and not the executor reported the end."""
    message: str


def load_job(source: Json | str | os.PathLike[str]) -> Job:
    """Checks a job's keys or its file, and reads the secrets, files and code that it names."""
    if isinstance(source, Mapping):
        job = with_absolute_paths(documents.convert(dict(source), Job, "the job"), ".")
    else:
        job = read_job(os.fspath(source))
    Volumes(state_folder()).check_unambiguous(job.volumes)
    if job.code:
        config = load_config()
        job = with_code_sent(job, config.submit.code_store, config.images)
    return packing.packed(job)


def _lot(offers: Json | Sequence[Json]) -> Lot:
    try:
        parsed = msgspec.convert(
            [offers] if isinstance(offers, Mapping) else offers, list[Offer], strict=False
        )
        if len({offer.agent_id.value for offer in parsed}) != 1:
            raise ValueError("they must be of one agent")
    except (msgspec.ValidationError, ValueError) as error:
        raise Invalid(f"the offers cannot be used: {error}", "Pass them as they came.", EXIT_USAGE) from error
    return Lot.of(parsed)


def why_not(job: Job, offers: Json | Sequence[Json]) -> str | None:
    """Says why the job does not fit an offer, or one agent's offers together. Returns None if it fits."""
    return placement.shortfall(demand_of(job), 1, [_lot(offers).room], "offer")


def task_info(
    job: Job,
    offers: Json | Sequence[Json],
    task_id: str,
    *,
    taskfs: str | None = None,
    executor_image: str | None = None,
    executor_command: str | None = None,
) -> dict[str, Any]:
    """Builds the TaskInfo that runs the job on these offers, and raises a Failure if the job does not fit."""
    deployment = Deployment(executor_image=executor_image, executor_command=executor_command, taskfs=taskfs)
    check_submittable(job, deployment)
    if unkept := publishing.unkept_by_mesos(job.publish):
        log.warning("%s", unkept)
    if job.gang:
        raise Invalid("a gang is more than one TaskInfo", "Set each member's variables in `env`.", EXIT_USAGE)
    if why := why_not(job, offers):
        raise Failure(why, "Decline the offer.")
    lot = _lot(offers)
    labels = Labels(tuple(Label(*pair) for pair in job.labels.items())) if job.labels else None
    [task] = TaskBuilder(job, deployment, labels=labels).build(
        [Member(task_id, job.instance, lot.offers[0], lot.pool)]
    )
    return dict(msgspec.to_builtins(task))


def result(status: Json) -> Result | None:
    """Reads how a task ended from its status. Returns None if the status is not a terminal one."""
    try:
        parsed = msgspec.convert(status, TaskStatus, strict=False)
    except msgspec.ValidationError as error:
        raise Invalid(f"it is not a TaskStatus: {error}", "Pass `update.status`.", EXIT_USAGE) from error
    if parsed.state not in TERMINAL_STATES:
        return None
    if limit := limitation_of(parsed):
        return Result(parsed.state, limit.cause.value, None, f"{limit.message}\n{limit.details}".strip())
    code = parsed.label("exit_code")
    return Result(parsed.state, parsed.label("cause"), int(code) if code else None, parsed.message or "")
