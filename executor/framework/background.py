"""The client that runs a job while nobody is attached: starting it, and what others can know of it.

It inherits the journal's lock, so the job is never without a client in between, and no two ever overlap.
Its files in the job's folder are `background`, with its pid, `client.log`, and `unwatched`, with the byte of
the journal from which nobody has been shown the job's output.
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
    """The module gets the lock's descriptor as a last argument, and on standard input the job with its
    secrets, which so touch no disk. This returns once it has imported all of its code and closed its standard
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
    """In the background client: what `start` has sent. That is then told that the client is ready."""
    job = documents.convert(record.stored.job | msgspec.json.decode(sys.stdin.buffer.read()), Job, record.id)
    with suppress(BrokenPipeError):
        os.write(1, _READY)
    os.dup2(2, 1)
    return job


def pid_of(record: JobRecord) -> int | None:
    """None unless the job's client is in the background."""
    text = storage.read_text(f"{record.folder}/background")
    return int(text) if text.isdecimal() and record.has_client else None


def last_words(record: JobRecord) -> str:
    return "".join(storage.read_text(log_of(record)).splitlines()[-1:]).removeprefix("gpuexec: ")


def mark_unwatched(record: JobRecord, start: int) -> None:
    """An earlier mark stands."""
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
