"""The ledger: one line of JSON for each task that has ended here, kept long after its history is pruned.

The files are ledger/000001.jsonl and so on, and lines go to the highest. A line is one write to a file that
is open for appending, so an ordinary end takes no lock.
"""

import os
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from executor.job.owner import Owner
from executor.state.usage import Use
from isolators.base import log, storage
from isolators.errors import Failure

FILE_BYTES, KEPT_FILES = 4 << 20, 128
LAUNCH_BOUNDS = 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 1800
"""The upper bounds, in seconds, of the buckets in which launch times are counted."""

_PATIENCE = 2.0


class Entry(storage.Record):
    """One ended task. docs/accounting.md explains each key."""

    id: str
    name: str | None
    owner: Owner
    created: float
    started: float | None
    ended: float
    state: str
    cause: str
    usage: Use
    mesos_task_id: str | None = None
    image: str | None = None
    driver: str | None = None
    exit_code: int | None = None
    message: str | None = None
    signal: str | None = None


class Totals(storage.Record):
    """Counts since the ledger began, which go on rising when its old files are removed."""

    through: int = 0
    """The number of the last file that is counted."""
    ends: dict[str, int] = {}  # noqa: RUF012
    """The number of ended tasks for each `STATE CAUSE`."""
    launches: dict[int, int] = {}  # noqa: RUF012
    """The number of launches in each bucket of LAUNCH_BOUNDS, by the bucket's index."""
    launch_seconds: float = 0.0

    def count(self, entry: Entry) -> None:
        key = f"{entry.state} {entry.cause}"
        self.ends[key] = self.ends.get(key, 0) + 1
        if entry.started is not None and entry.owner != Owner.of_another_engine():
            seconds = max(entry.started - entry.created, 0)
            bucket = sum(bound < seconds for bound in LAUNCH_BOUNDS)
            self.launches[bucket] = self.launches.get(bucket, 0) + 1
            self.launch_seconds += seconds


class Ledger:
    """The ledger of one state folder."""

    def __init__(self, state_dir: str) -> None:
        self.folder = f"{state_dir}/ledger"
        self.unreadable = 0
        """How many of the lines that were read are damaged, or of a later format."""

    def numbers(self) -> list[int]:
        stems = (name.removesuffix(".jsonl") for name in storage.list_folder(self.folder))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def path(self, number: int) -> str:
        return f"{self.folder}/{number:06}.jsonl"

    def add(self, entry: Entry) -> None:
        """Appends an entry that the caller knows to be new. An error loses the entry, and is only logged."""
        try:
            self._append(msgspec.json.encode(entry) + b"\n")
        except (OSError, UnicodeError, Failure) as error:
            log.warning("task %s is missing from the ledger: %s", entry.id, error)

    def add_once(self, entry: Entry) -> None:
        """Appends an entry unless the ledger has its task already.

        This is for recovery, which several processes may be doing at once."""
        mark = b'"id":' + msgspec.json.encode(entry.id)
        try:
            with storage.locked(self.folder, patience=_PATIENCE):
                for number in self.numbers()[-2:]:
                    with open(self.path(number), "rb") as file:
                        if any(mark in line and self._is_of(line, entry.id) for line in file):
                            return
                self.add(entry)
        except (OSError, storage.LockTimeout) as error:
            log.warning("task %s may be missing from the ledger: %s", entry.id, error)

    def _is_of(self, line: bytes, task_id: str) -> bool:
        return (entry := self.decode(line)) is not None and entry.id == task_id

    def _append(self, line: bytes) -> None:
        number = max(numbers := self.numbers(), default=1)
        if not numbers:
            storage.make_folder(self.folder)
        with open(self.path(number), "a+b", buffering=0) as file:
            # A full disk or a power cut can have left half a line, which must not spoil this line.
            is_torn = (size := file.tell()) and os.pread(file.fileno(), 1, size - 1) != b"\n"
            data = b"\n" + line if is_torn else line
            while data:
                data = data[file.write(data) :]
        if size + len(line) >= FILE_BYTES:
            self._rotate(number)

    def _rotate(self, full: int) -> None:
        """Starts the next file, brings the totals up to date, and removes the oldest files.

        The file that is full is not summed up yet, because another task may be just adding to it."""
        open(self.path(full + 1), "ab").close()
        storage.write_record(f"{self.folder}/totals.json", self.totals(through=full - 1))
        for number in self.numbers()[:-KEPT_FILES]:
            storage.remove_file(self.path(number))

    def decode(self, line: bytes) -> Entry | None:
        with suppress(ValueError):
            if (entry := msgspec.json.decode(line, type=Entry)).format <= storage.FORMAT:
                return entry
        self.unreadable += bool(line.strip())
        return None

    def lines(self, number: int, offset: int = 0) -> Iterator[bytes]:
        """Yields a file's lines from `offset` on, less a last line that is still being written."""
        with suppress(FileNotFoundError), open(self.path(number), "rb") as file:
            file.seek(offset)
            yield from (line for line in file if line.endswith(b"\n"))

    def entries(self, since: float = 0) -> Iterator[Entry]:
        """Yields the entries, oldest first. Files that were last written before `since` are not opened."""
        for number in self.numbers():
            with suppress(FileNotFoundError):
                if os.path.getmtime(self.path(number)) >= since:
                    yield from filter(None, map(self.decode, self.lines(number)))

    def totals(self, through: float = float("inf")) -> Totals:
        totals = storage.read_record(f"{self.folder}/totals.json", Totals) or Totals()
        for number in self.numbers():
            if totals.through < number <= through:
                for entry in filter(None, map(self.decode, self.lines(number))):
                    totals.count(entry)
                totals.through = number
        return totals
