"""Starts the client that runs a job while nobody is attached, and tells other commands about it.

That client inherits the journal's lock, so the job is never without a client in between, and no two clients
overlap. It has three files in the job's folder. `background` holds its pid, `client.log` its messages, and
`unwatched` the byte of the journal from which nobody has been shown the job's output.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from executor import documents
from executor.framework.instance import FINAL
from executor.framework.record import JobRecord
from executor.job.model import Job
from isolators.base import storage
from isolators.errors import Failure, step

_READY = b"ready"


def log_of(record: JobRecord) -> str:
    return f"{record.folder}/client.log"


def start(record: JobRecord, job: Job, module: str, arguments: Sequence[str]) -> None:
    """Runs `module` as the job's background client, and hands the job over to it.

    The client gets the lock's descriptor as its last argument, and the job's secrets on standard input, so
    that they touch no disk. This returns once the client has imported all of its code and closed its standard
    output, so that no later upgrade can reach it."""
    assert record.lock is not None
    with (
        step(f"start a background client for {record.id}"),
        open(os.memfd_create("job"), "w+b") as given,
        open(log_of(record), "wb") as log,
    ):
        given.write(msgspec.json.encode({"secrets": job.secrets, "registry_auth": job.registry_auth}))
        given.seek(0)
        client = subprocess.Popen(
            [sys.executable, "-Pm", module, *arguments, str(record.lock)],
            stdin=given,
            stdout=subprocess.PIPE,
            stderr=log,
            pass_fds=[record.lock],
            cwd="/",
            start_new_session=True,
        )
        storage.write_atomically(f"{record.folder}/background", str(client.pid).encode())
        assert client.stdout
        with client.stdout as said:
            is_ready = said.read() == _READY
    if not is_ready:
        raise Failure(
            f"cannot start a background client for {record.id}: {last_words(record)}",
            f"The job is left with no client. `gpuexec attach -d {record.id}` resumes it.",
        )
    record.detach()


def job_given(record: JobRecord) -> Job:
    """Returns the job with the secrets that `start` has sent, and tells `start` that the client is ready.

    The background client calls this."""
    job = documents.convert(record.stored.job | msgspec.json.decode(sys.stdin.buffer.read()), Job, record.id)
    with suppress(BrokenPipeError):
        os.write(1, _READY)
    os.dup2(2, 1)
    return job


def pid_of(record: JobRecord) -> int | None:
    """Returns the pid of the job's background client, or None if it has no such client."""
    text = storage.read_text(f"{record.folder}/background")
    return int(text) if text.isdecimal() and record.has_client else None


def last_words(record: JobRecord) -> str:
    return "".join(storage.read_text(log_of(record)).splitlines()[-1:]).removeprefix("gpuexec: ")


def mark_unwatched(record: JobRecord, start: int) -> None:
    """Notes that nobody sees the job's output from the journal's byte `start` on. An earlier mark stands."""
    with suppress(OSError), open(f"{record.folder}/unwatched", "x") as file:
        file.write(str(start))


def mark_watched(record: JobRecord) -> None:
    storage.remove_file(f"{record.folder}/unwatched")


def is_unwatched(record: JobRecord) -> bool:
    return os.path.exists(f"{record.folder}/unwatched")


def ended_unwatched(record: JobRecord) -> set[int]:
    if not (start := storage.read_text(f"{record.folder}/unwatched")).isdecimal():
        return set()
    return {
        each.number
        for entry, _ in record.steps(int(start))
        for each in entry.instances
        if each.state in FINAL
    }
