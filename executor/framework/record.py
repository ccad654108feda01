"""A submitted job on disk, so that another client can take it over.

jobs/ID/job.json is written once. jobs/ID/journal has a line of JSON for each step, and later lines replace
what earlier ones said. A step is on disk before the master hears of it, so nothing is launched twice and no
acknowledged end is forgotten. The attached client holds the journal's lock. Another asks it for a
stop by making the file `stop`, with any grace as a line of `graces`.
"""

import fcntl
import os
import re
import time
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from executor import documents
from executor.framework.access import Destination
from executor.framework.instance import Instance
from executor.framework.progress import Progress
from executor.framework.task_builder import Deployment
from executor.job.model import Job
from executor.job.parts import JOB_REFERENCE
from isolators.base import storage
from isolators.errors import EXIT_USAGE, Failure, Invalid, step

_LOCK_TRIES, _LOCK_PAUSE = 5, 0.02


class Order(storage.Record):
    """What was submitted, and where to: job.json, which never changes."""

    id: str
    created: float
    job: dict[str, Any]
    """Less the secrets that were written out in `job_file`."""
    job_file: str | None
    withheld: list[str]
    destination: Destination
    deployment: Deployment
    stamp: float | None = None
    """Orders jobs, as `created` would if the clock were never set back."""


class Step(msgspec.Struct, omit_defaults=True):
    """One line of the journal: what has changed since the line before."""

    instances: list[Instance] = []
    framework_id: str | None = None
    is_closed: bool = False
    """The framework has been torn down."""


def _sync(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


class JobRecord:
    """One submitted job's folder: its order, its journal, and the lock of the client that is attached."""

    def __init__(self, folder: str, order: Order) -> None:
        self._folder, self.order, self.id = folder, order, order.id
        self.job = documents.convert(order.job, Job, f"{folder}/job.json")
        self.framework_id: str | None = None
        self.is_closed = False
        self._journal: int | None = None

    def progress(self) -> Progress:
        """Reads the journal afresh."""
        instances, whole = dict[int, Instance](), 0
        with open(path := f"{self._folder}/journal", "rb") as journal:
            for line in journal:
                if not line.endswith(b"\n"):
                    break
                try:
                    entry = msgspec.json.decode(line, type=Step)
                except msgspec.DecodeError as error:
                    remedy = f"Tear down the framework {self.framework_id} at the master."
                    raise Failure(f"{path} is damaged at byte {whole}", remedy) from error
                instances |= {instance.number: instance for instance in entry.instances}
                self.framework_id = entry.framework_id or self.framework_id
                self.is_closed |= entry.is_closed
                whole += len(line)
        if self._journal is not None:
            # A torn last line is a step that was never acted on.
            os.ftruncate(self._journal, whole)
        return Progress(self.id, self.job, instances)

    def _try_lock(self, how: int) -> int | None:
        fd = os.open(f"{self._folder}/journal", os.O_WRONLY | os.O_APPEND)
        try:
            fcntl.flock(fd, how | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            return None
        return fd

    def attach(self) -> bool:
        """Returns False if another client is attached. One that only looks holds the lock for a moment."""
        for _ in range(_LOCK_TRIES):
            if (fd := self._try_lock(fcntl.LOCK_EX)) is not None:
                self._journal = fd
                return True
            time.sleep(_LOCK_PAUSE)
        return False

    @property
    def has_client(self) -> bool:
        if (fd := self._try_lock(fcntl.LOCK_SH)) is not None:
            os.close(fd)
        return fd is None

    def commit(self, entry: Step) -> None:
        assert self._journal is not None
        with step(f"record the job in {self._folder}"), open(self._journal, "ab", closefd=False) as journal:
            journal.write(msgspec.json.encode(entry) + b"\n")
            journal.flush()
            os.fdatasync(self._journal)
        self.framework_id = entry.framework_id or self.framework_id
        self.is_closed |= entry.is_closed

    def ask_to_stop(self, grace: float | None = None) -> None:
        """Whichever client is attached, now or later, obeys. Of the graces asked for, the shortest stands."""
        with step(f"record the job in {self._folder}"):
            # The grace comes first, because a KILL that went without it could not be made longer.
            if grace is not None:
                with open(f"{self._folder}/graces", "a") as graces:
                    graces.write(f"{float(grace)!r}\n")
            os.close(os.open(f"{self._folder}/stop", os.O_CREAT | os.O_WRONLY, 0o600))

    @property
    def asked_grace(self) -> float | None:
        """None leaves it to the job."""
        lines = re.findall(r"(?m)^(\d+(?:\.\d+)?(?:e-\d+)?)\n", storage.read_text(f"{self._folder}/graces"))
        return min(map(float, lines), default=None)

    @property
    def stop_seconds(self) -> float:
        """How long its tasks may take over a stop, as far as the job says."""
        job = self.job
        seconds = max(job.kill_grace or 0, self.asked_grace or 0) + sum(call.wait for call in job.lifecycle)
        return seconds + (job.finalization_wait if job.processes else 0)

    @property
    def is_asked_to_stop(self) -> bool:
        return os.path.exists(f"{self._folder}/stop")

    def remove(self) -> None:
        storage.remove_file(f"{self._folder}/job.json")
        storage.remove_tree(self._folder)


class Jobs:
    """All the submitted jobs in one state folder."""

    def __init__(self, state_dir: str) -> None:
        self._state_dir, self._folder = state_dir, f"{state_dir}/jobs"

    def create(self, order: Order) -> JobRecord:
        """The caller is attached to it."""
        with step(f"record the job in {self._folder}"):
            for folder in (self._state_dir, self._folder, f"{self._folder}/{order.id}"):
                storage.make_folder(folder)
            order = replace(order, stamp=storage.next_stamp(self._state_dir))
            os.close(os.open(f"{folder}/journal", os.O_CREAT | os.O_WRONLY, 0o600))
            (record := JobRecord(folder, order)).attach()
            storage.write_record(f"{folder}/job.json", order)
            for path in (f"{folder}/job.json", folder, self._folder):
                _sync(path)
        return record

    def _open(self, job_id: str) -> JobRecord | None:
        order = storage.read_record(f"{self._folder}/{job_id}/job.json", Order)
        return JobRecord(f"{self._folder}/{job_id}", order) if order else None

    def all(self) -> list[JobRecord]:
        """Newest first."""
        records = filter(None, map(self._open, storage.list_folder(self._folder)))
        return sorted(records, key=lambda record: -(record.order.stamp or record.order.created))

    def find(self, reference: str) -> tuple[JobRecord, int | None]:
        """`ID.N` names one instance, and the start of an id will do."""
        match = re.fullmatch(JOB_REFERENCE, reference)
        ids = [name for name in storage.list_folder(self._folder) if match and name.startswith(match[1])]
        if not match or len(ids) != 1 or (record := self._open(ids[0])) is None:
            problem = "fits several jobs" if len(ids) > 1 else f"is not a job in {self._folder}"
            raise Invalid(f"{reference!r} {problem}", "`gpuexec ps --jobs --all` lists them.", EXIT_USAGE)
        number = int(match[2]) if match[2] else None
        if (number or 0) >= record.job.instances:
            remedy = f"They go from 0 to {record.job.instances - 1}."
            raise Invalid(f"{record.id} has no instance {number}", remedy, EXIT_USAGE)
        return record, number

    def prune(self, keep: int) -> None:
        """Only jobs that are over are ever forgotten."""
        if len(storage.list_folder(self._folder)) > keep:
            with suppress(OSError, Failure):
                for record in self.all()[keep:]:
                    if record.progress().is_over and not record.has_client:
                        record.remove()
