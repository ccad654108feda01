"""A submitted job on disk, so that another client can take it over.

jobs/ID/job.json is written once. jobs/ID/journal has a line of JSON for each step, and later lines replace
what earlier ones said. A step is on disk before the master hears of it, so nothing is launched twice and no
acknowledged end is forgotten.

The attached client holds the journal's lock. Another command asks that client for a stop by making the file
`stop`, with any grace as a line of `graces`. It asks for anything else by a line of `requests`.
"""

import fcntl
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from executor import documents
from executor.framework.access import Destination
from executor.framework.instance import Instance
from executor.framework.progress import Progress
from executor.framework.task_builder import Deployment
from executor.job.model import Job
from executor.job.references import is_job_reference
from isolators.base import storage
from isolators.errors import EXIT_USAGE, Failure, Invalid, step

_LOCK_TRIES, _LOCK_PAUSE = 5, 0.02
_LISTED_BY = "`gpuexec ps --jobs --all` lists them."


class StoredJob(storage.Record):
    """What was submitted, and where to. It is stored as job.json, which never changes."""

    id: str
    created: float
    job: dict[str, Any]
    """The job's keys, without the secrets that are written out in `job_file`. `withheld` names those."""
    job_file: str | None
    withheld: list[str]
    destination: Destination
    deployment: Deployment
    stamp: float | None = None
    """The job's place in the order of submission. Unlike `created`, it holds if the clock is set back."""
    submitter: str | None = None
    output: str | None = None
    """The folder that the job's results are fetched to."""
    resumes_by_name: bool = False
    """Whether checkpoints go by the job's name. A job that an older gpuexec stored has them in JOB-ID/N."""


class Step(msgspec.Struct, omit_defaults=True):
    """One line of the journal: what has changed since the line before."""

    instances: list[Instance] = []
    framework_id: str | None = None
    is_closed: bool = False
    """Whether the framework has been torn down."""
    round: int = 0
    """The number of the round that begins here: a job that was over is retried as a new framework."""
    obeyed: int = 0
    """How many bytes of `requests` have had their effect."""


class Request(msgspec.Struct, omit_defaults=True):
    """What another command asks of the job's client."""

    stop: int | None = None
    grace: float | None = None
    retry: list[int] = []


def _sync(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


class JobRecord:
    """One submitted job's folder: what was submitted, its journal, and its client's lock."""

    def __init__(self, folder: str, stored: StoredJob) -> None:
        self.folder, self.stored, self.id = folder, stored, stored.id
        self.job = documents.convert(stored.job, Job, f"{folder}/job.json")
        self.framework_id: str | None = None
        self.is_closed = False
        self.round = self.obeyed = self.length = 0
        self.lock: int | None = None
        """The journal's descriptor, while this process is the job's client."""

    def framework_of(self, round: int) -> str:
        """Returns a round's framework id. Each round has its own, as a torn-down framework cannot return."""
        return f"{self.id}-{round}" if round else self.id

    @property
    def current_framework(self) -> str:
        return self.framework_of(self.round)

    def _note(self, entry: Step) -> None:
        if entry.round:
            self.round, self.framework_id, self.is_closed = entry.round, None, False
        self.framework_id = entry.framework_id or self.framework_id
        self.is_closed |= entry.is_closed
        self.obeyed = entry.obeyed or self.obeyed

    def steps(self, start: int = 0) -> Iterator[tuple[Step, int]]:
        """Yields the journal's steps from the byte `start` on, each with the byte at which its line ends."""
        with open(path := f"{self.folder}/journal", "rb") as journal:
            journal.seek(start)
            for line in journal:
                if not line.endswith(b"\n"):
                    break
                try:
                    entry = msgspec.json.decode(line, type=Step)
                except msgspec.DecodeError as error:
                    remedy = f"Tear down the framework {self.current_framework} at the master."
                    raise Failure(f"{path} is damaged at byte {start}", remedy) from error
                yield entry, (start := start + len(line))

    def progress(self) -> Progress:
        """Reads the whole journal afresh, and returns the states of the job's instances."""
        instances = dict[int, Instance]()
        self.round = self.length = 0
        for entry, self.length in self.steps():  # noqa: B020
            instances |= {instance.number: instance for instance in entry.instances}
            self._note(entry)
        if self.lock is not None and os.fstat(self.lock).st_size > self.length:
            # A torn last line is a step that was never acted on.
            os.ftruncate(self.lock, self.length)
        return Progress(self.id, self.job, instances, self.round)

    def news(self) -> Iterator[Instance]:
        """Yields the instances that the job's client has recorded since this object last read the journal."""
        for entry, end in self.steps(self.length):
            self.length = end
            self._note(entry)
            yield from entry.instances

    def attempts(self) -> dict[int, dict[int, Instance]]:
        """Returns each instance as it was at the end of each attempt, by instance and attempt number."""
        found: dict[int, dict[int, Instance]] = {}
        for instance in (instance for entry, _ in self.steps() for instance in entry.instances):
            earlier = (own := found.setdefault(instance.number, {})).get(instance.attempt)
            # Stopping an instance that waits for its next attempt leaves an ending with no time.
            has_ended = earlier and earlier.ending and instance.ending and not instance.ending.at
            if instance.attempt and not has_ended:
                own[instance.attempt] = instance
        return found

    def _try_lock(self, how: int) -> int | None:
        fd = os.open(f"{self.folder}/journal", os.O_WRONLY | os.O_APPEND)
        try:
            fcntl.flock(fd, how | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            return None
        return fd

    def attach(self) -> bool:
        """Takes the journal's lock, and returns False if another client has it.

        It tries several times, because a command that only looks for a client holds the lock for a moment."""
        for _ in range(_LOCK_TRIES):
            if (fd := self._try_lock(fcntl.LOCK_EX)) is not None:
                self.lock = fd
                storage.remove_file(f"{self.folder}/background")
                return True
            time.sleep(_LOCK_PAUSE)
        return False

    def detach(self) -> None:
        """Closes this process's hold on the journal's lock. A process that has inherited the lock keeps
        it."""
        if self.lock is not None:
            os.close(self.lock)
            self.lock = None

    @property
    def has_client(self) -> bool:
        if (fd := self._try_lock(fcntl.LOCK_SH)) is not None:
            os.close(fd)
        return fd is None

    def commit(self, entry: Step) -> None:
        assert self.lock is not None
        with step(f"record the job in {self.folder}"), open(self.lock, "ab", closefd=False) as journal:
            journal.write(msgspec.json.encode(entry) + b"\n")
            journal.flush()
            os.fdatasync(self.lock)
            self.length = journal.tell()
        self._note(entry)

    def request(self, request: Request) -> int:
        """Leaves a request for the job's client. Returns what `obeyed` will have reached once it is
        obeyed."""
        with step(f"record the job in {self.folder}"), open(f"{self.folder}/requests", "ab") as file:
            # The first line end keeps this request apart from one that a full disk has cut short.
            file.write(b"\n%b\n" % msgspec.json.encode(request))
            file.flush()
            return file.tell()

    def apply_requests(self, progress: Progress) -> Step | None:
        """Applies the new requests to `progress`. Returns the step to record, or None if there were none."""
        text = b""
        with suppress(FileNotFoundError), open(f"{self.folder}/requests", "rb") as file:
            file.seek(self.obeyed)
            text = b"".join(file.read().rpartition(b"\n")[:2])
        for line in text.split():
            with suppress(msgspec.DecodeError):
                if (request := msgspec.json.decode(line, type=Request)).stop is not None:
                    progress.stop_one(request.stop, request.grace)
                elif not progress.is_stopping:
                    progress.retry(request.retry)
        return Step(obeyed=self.obeyed + len(text)) if text else None

    def reopen(self) -> None:
        """Obeys the requests to a job that is closed. If any retries an instance, a new round begins."""
        if entry := self.apply_requests(progress := self.progress()):
            if not progress.is_over:
                entry.round = self.round + 1
                for name in ("stop", "graces"):
                    storage.remove_file(f"{self.folder}/{name}")
            self.commit(replace(entry, instances=progress.take_changes()))

    def ask_to_stop(self, grace: float | None = None) -> None:
        """Records that the job is to stop, for whichever client is attached now or later.

        If several graces are asked for, the shortest stands."""
        with step(f"record the job in {self.folder}"):
            # The grace comes first, because a KILL that went without it could not be made longer.
            if grace is not None:
                with open(f"{self.folder}/graces", "a") as graces:
                    graces.write(f"{float(grace)!r}\n")
            os.close(os.open(f"{self.folder}/stop", os.O_CREAT | os.O_WRONLY, 0o600))

    @property
    def asked_grace(self) -> float | None:
        """The shortest grace that a stop has asked for, or None if the job's own applies."""
        lines = re.findall(r"(?m)^(\d+(?:\.\d+)?(?:e-\d+)?)\n", storage.read_text(f"{self.folder}/graces"))
        return min(map(float, lines), default=None)

    @property
    def stop_seconds(self) -> float:
        """How long the job's tasks may take over a stop, as far as the job says."""
        job = self.job
        seconds = max(job.kill_grace or 0, self.asked_grace or 0) + sum(call.wait for call in job.lifecycle)
        return seconds + (job.finalization_wait if job.processes else 0)

    @property
    def is_asked_to_stop(self) -> bool:
        return os.path.exists(f"{self.folder}/stop")

    @property
    def last_step(self) -> float:
        """When the journal was last written. For a job that is over, that is the time of its end."""
        return os.path.getmtime(f"{self.folder}/journal")

    def remove(self) -> None:
        storage.remove_file(f"{self.folder}/job.json")
        storage.remove_tree(self.folder)


class Target(NamedTuple):
    """What a command names: a job, one of its instances, or one attempt of an instance."""

    record: JobRecord
    number: int | None
    attempt: int | None


class Jobs:
    """All the submitted jobs in one state folder."""

    def __init__(self, state_dir: str) -> None:
        self._state_dir, self._folder = state_dir, f"{state_dir}/jobs"

    def create(self, stored: StoredJob) -> JobRecord:
        """Stores a new job, and returns its record with the lock already held."""
        with step(f"record the job in {self._folder}"):
            for folder in (self._state_dir, self._folder, f"{self._folder}/{stored.id}"):
                storage.make_folder(folder)
            stored = replace(stored, stamp=storage.next_stamp(self._state_dir))
            os.close(os.open(f"{folder}/journal", os.O_CREAT | os.O_WRONLY, 0o600))
            (record := JobRecord(folder, stored)).attach()
            storage.write_record(f"{folder}/job.json", stored)
            for path in (f"{folder}/job.json", folder, self._folder):
                _sync(path)
        return record

    def _open(self, job_id: str) -> JobRecord | None:
        stored = storage.read_record(f"{self._folder}/{job_id}/job.json", StoredJob)
        return JobRecord(f"{self._folder}/{job_id}", stored) if stored else None

    def all(self) -> list[JobRecord]:
        """Returns every stored job, newest first."""
        records = filter(None, map(self._open, storage.list_folder(self._folder)))
        return sorted(records, key=lambda record: -(record.stored.stamp or record.stored.created))

    def _by_id(self, start: str) -> JobRecord | None:
        ids = [name for name in storage.list_folder(self._folder) if name.startswith(start)]
        if len(ids) > 1:
            raise Invalid(f"{start!r} fits several jobs", _LISTED_BY, EXIT_USAGE)
        return self._open(ids[0]) if ids else None

    def candidates(self, text: str) -> list[Target]:
        """Returns all that `JOB`, `JOB.INSTANCE` or `JOB.INSTANCE.ATTEMPT` could mean, newest first.

        A job goes by its id, the start of its id, or its name, which may have dots of its own."""
        words, named = text.split("."), None
        for count in range(min(len(words), 3)):
            job, rest = ".".join(words[: len(words) - count]), words[len(words) - count :]
            if not all(re.fullmatch("[0-9]{1,9}", word) for word in rest):
                break
            numbers: list[int | None] = [*map(int, rest), None, None]
            if "." not in job and is_job_reference(job) and (record := self._by_id(job)):
                return [Target(record, numbers[0], numbers[1])]
            named = self.all() if named is None else named
            if found := [Target(each, numbers[0], numbers[1]) for each in named if each.job.name == job]:
                return found
        return []

    def target(self, text: str) -> Target:
        """Returns what the text names, or raises Invalid.

        Of several jobs with one name, it takes the one that is not over, or else the newest."""
        if not (found := self.candidates(text)):
            raise Invalid(f"{text!r} is not a job in {self._folder}", _LISTED_BY, EXIT_USAGE)
        unfinished = [each for each in found if len(found) > 1 and not each.record.progress().is_over]
        if len(unfinished) > 1:
            ids = ", ".join(each.record.id for each in unfinished[:5])
            raise Invalid(f"{text!r} fits several jobs: {ids}", "Use an id.", EXIT_USAGE)
        record, number, _ = chosen = (unfinished or found)[0]
        if (number or 0) >= record.job.instances:
            remedy = f"They go from 0 to {record.job.instances - 1}."
            raise Invalid(f"{record.id} has no instance {number}", remedy, EXIT_USAGE)
        return chosen

    def count(self) -> int:
        return len(storage.list_folder(self._folder))
