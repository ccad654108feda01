"""Turns a job into what is stored of it, and back. Secrets stay where they came from."""

import os
import pwd
import time
from contextlib import suppress

from msgspec.structs import replace

from executor import documents
from executor.framework.access import Destination
from executor.framework.record import JobRecord, StoredJob
from executor.framework.task_builder import Deployment
from executor.job import packing
from executor.job.model import Job
from isolators.base import storage
from isolators.errors import EXIT_USAGE, Invalid

_AUTH = "registry_auth"


def submitters_ids() -> tuple[int, int]:
    """Returns the uid and gid of the user who submits. Under sudo, that is the user who called sudo."""
    uid, gid = (os.environ.get(name, "") for name in ("SUDO_UID", "SUDO_GID"))
    is_sudo = os.getuid() == 0 and uid.isdecimal() and gid.isdecimal()
    return (int(uid), int(gid)) if is_sudo else (os.getuid(), os.getgid())


def submitter_name() -> str:
    with suppress(KeyError):
        return pwd.getpwuid(submitters_ids()[0]).pw_name
    return str(submitters_ids()[0])


def to_stored_job(
    job: Job,
    job_file: str | None,
    destination: Destination,
    deployment: Deployment,
    output: str | None = None,
) -> StoredJob:
    sources = {name: source for name, source in job.secrets.items() if not source.startswith("text:")}
    withheld = [f"secrets.{name}" for name in job.secrets if name not in sources]
    if job.registry_auth:
        withheld.append(_AUTH)
    return StoredJob(
        id=f"job-{storage.random_name()}",
        created=time.time(),
        job=documents.plain(replace(job, secrets=sources, registry_auth=None)),
        job_file=job_file and os.path.abspath(job_file),
        withheld=withheld,
        destination=destination,
        deployment=deployment,
        submitter=submitter_name(),
        output=output,
        resumes_by_name=True,
    )


def job_to_launch(record: JobRecord) -> Job:
    """Returns the stored job, with its secrets read again from where they came from."""
    job, stored = record.job, record.stored
    if stored.withheld:
        assert stored.job_file
        written = documents.convert(documents.read(stored.job_file), Job, stored.job_file)
        found = {f"secrets.{name}": source for name, source in written.secrets.items()}
        for key in stored.withheld:
            if not (written.registry_auth if key == _AUTH else found.get(key, "").startswith("text:")):
                remedy = "Put it back: gpuexec stores no secret."
                raise Invalid(f"{stored.job_file} no longer holds `{key}`", remedy, EXIT_USAGE)
        secrets = {key.removeprefix("secrets."): found[key] for key in stored.withheld if key != _AUTH}
        auth = written.registry_auth if _AUTH in stored.withheld else None
        job = replace(job, secrets=job.secrets | secrets, registry_auth=auth)
    return packing.with_secrets_read(job)
