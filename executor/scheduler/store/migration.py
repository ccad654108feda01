"""Takes over the jobs that earlier releases stored, each in a folder jobs/ID with a client of its own.

Such a folder has job.json, and a journal with a line of JSON for each step. Its client holds a lock on that
journal. Small files beside them hold the requests that the client had yet to obey, and say which results
have been fetched.
"""

import fcntl
import os
import re
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict

from executor import documents
from executor.job.model import Job
from executor.results.delivery import Delivery
from executor.scheduler.policy.instance import Instance
from executor.scheduler.policy.placement import Demand
from executor.scheduler.store import secrets
from executor.scheduler.store.records import (
    Deployment,
    Destination,
    Fetch,
    Journal,
    Login,
    Origin,
    Secrets,
    Standing,
    Step,
    StoredJob,
    folder_of,
)
from isolators.base import storage
from isolators.edits import User
from isolators.errors import Failure

_CLIENT_SECONDS, _PAUSE = 10.0, 0.05
_REPLACED = "job.json", "journal", "stop", "graces", "requests", "background", "unwatched", "client.log"


class _Submitted(storage.Record):
    id: str
    created: float
    job: dict[str, Any]
    job_file: str | None
    withheld: list[str]
    destination: Destination
    deployment: Deployment
    stamp: float | None = None
    submitter: str | None = None
    output: str | None = None
    resumes_by_name: bool = False


class _Instance(Instance):
    round: int = 0


class _Line(msgspec.Struct):
    instances: list[_Instance] = []
    framework_id: str | None = None
    is_closed: bool = False
    round: int = 0
    obeyed: int = 0


class _Request(msgspec.Struct):
    stop: int | None = None
    grace: float | None = None
    retry: list[int] = []


class OldJob(NamedTuple):
    stored: StoredJob
    keys: bytes
    steps: list[Step]
    standing: Standing
    secrets: Secrets | None
    login: Login


class StillAttached(Failure):
    """An older `submit` or `attach` in someone's terminal is still the job's client."""


def old_ids(state_dir: str) -> list[str]:
    names = storage.list_folder(f"{state_dir}/jobs")
    return [name for name in names if os.path.exists(f"{folder_of(state_dir, name)}/job.json")]


def _take_from_client(folder: str, journal: int) -> dict[str, str]:
    """Locks the journal, which means ending the job's background client. Returns that client's variables,
    since the job's secrets may have come from those."""
    environ, deadline = dict[str, str](), None
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return environ
        pid = storage.read_text(f"{folder}/background")
        is_client = pid.isdecimal() and os.path.basename(folder) in storage.read_text(f"/proc/{pid}/cmdline")
        if deadline is None and is_client:
            pairs = (pair.partition("=") for pair in storage.read_text(f"/proc/{pid}/environ").split("\0"))
            environ, deadline = {name: value for name, _, value in pairs}, time.monotonic() + _CLIENT_SECONDS
            # The client has every step on disk before it acts on it, so it may be killed at any moment.
            os.kill(int(pid), signal.SIGKILL)
        if deadline is None or time.monotonic() > deadline:
            raise StillAttached(
                f"{os.path.basename(folder)} is still run by an older `gpuexec submit` or `attach`",
                "The scheduler takes it over once that command has ended, as after `kill -9`.",
            )
        time.sleep(_PAUSE)


def _lines(journal: bytes, path: str) -> Iterator[_Line]:
    # A torn last line is a step that was never acted on.
    for line in journal.split(b"\n")[:-1]:
        try:
            yield msgspec.json.decode(line, type=_Line)
        except msgspec.DecodeError as error:
            raise Failure(f"{path} is damaged", "Tear its framework down, and remove the folder.") from error


def _framework(job_id: str, round: int) -> str:
    return f"{job_id}-{round}" if round else job_id


def _instance(job_id: str, old: _Instance) -> Instance:
    fields = asdict(old)
    fields["framework_id"] = _framework(job_id, fields.pop("round"))
    return Instance(**fields)


def _fetches(folder: str) -> Iterator[Fetch]:
    for name in storage.list_folder(f"{folder}/fetched"):
        if match := re.fullmatch(r"(\d+)\.(\d+)(\.missing)?", name):
            failed = storage.read_record(f"{folder}/fetched/{name}", Delivery) if match[3] else None
            yield Fetch(int(match[1]), int(match[2]), not match[3], failed.problem if failed else None)


def _obey(folder: str, journal: Journal, obeyed: int) -> Step:
    """Applies what other commands had asked of the job's client."""
    progress = journal.progress
    for line in storage.read_text(f"{folder}/requests")[obeyed:].split():
        with suppress(msgspec.DecodeError):
            if (request := msgspec.json.decode(line, type=_Request)).stop is not None:
                progress.stop(request.stop, request.grace)
            else:
                progress.retry(request.retry)
    if os.path.exists(f"{folder}/stop"):
        graces = re.findall(r"(?m)^(\d+(?:\.\d+)?(?:e-\d+)?)\n", storage.read_text(f"{folder}/graces"))
        progress.stop(grace=min(map(float, graces), default=None))
    return Step(progress.take_changes())


def _stored(old: _Submitted, job: Job, demand: Demand) -> StoredJob:
    origin = Origin(output=old.output, job_file=old.job_file, sources=job.secrets, withheld=old.withheld)
    return StoredJob(
        id=old.id,
        name=job.name,
        created=old.created,
        stamp=old.stamp or old.created,
        submitter=old.submitter or str(os.geteuid()),
        account=User(os.geteuid(), os.getegid()),
        instances=job.instances,
        gang=job.gang,
        retries=job.retries,
        demand=demand,
        stop_seconds=job.stop_seconds,
        image=job.image,
        destination=old.destination,
        deployment=old.deployment,
        origin=origin,
        resumes_by_name=old.resumes_by_name,
    )


def take_over(
    state_dir: str, job_id: str, demand_of: Callable[[Job], Demand], keep: Callable[[OldJob], None]
) -> None:
    """Reads an old job, has `keep` store it, and then removes the files that it was read from."""
    folder = folder_of(state_dir, job_id)
    with open(path := f"{folder}/journal", "rb") as file:
        environ = {**os.environ, **_take_from_client(folder, file.fileno())}
        if (old := storage.read_record(f"{folder}/job.json", _Submitted)) is None:
            raise Failure(f"{folder}/job.json is damaged", "Remove the folder.")
        job = documents.convert(old.job, Job, f"{folder}/job.json")
        stored, steps, obeyed = _stored(old, job, demand_of(job)), list[Step](), 0
        framework = last_framework = None
        for line in _lines(file.read(), path):
            steps.append(Step([_instance(job_id, each) for each in line.instances]))
            framework = None if line.is_closed or line.round else line.framework_id or framework
            last_framework = line.framework_id or last_framework
            obeyed = line.obeyed or obeyed
        steps.append(Step(fetches=list(_fetches(folder))))
        # The steps so far are copied, since a journal's instances change in place.
        journal = Journal(stored, msgspec.json.decode(msgspec.json.encode(steps), type=list[Step]))
        steps.append(_obey(folder, journal, obeyed))
        is_over, found = journal.progress.is_over, None
        with suppress(Failure):
            found = secrets.read_again(stored.origin, environ) if stored.origin.has_secrets else None
        standing = Standing(
            ended=os.path.getmtime(path) if is_over else None,
            is_seen=not os.path.exists(f"{folder}/unwatched"),
            framework_id=last_framework,
            old_framework=None if is_over else framework,
        )
        login = Login.of(environ)
        keys = msgspec.json.encode(documents.plain(secrets.without_secrets(job)))
        keep(OldJob(stored, keys, [step for step in steps if step != Step()], standing, found, login))
        for name in _REPLACED:
            storage.remove_file(f"{folder}/{name}")
