"""Every task that the page can list: the live ones, the ledger's newest, and any in the history alone."""

import sys
import threading
import time
from collections.abc import Callable
from itertools import islice

from msgspec import Struct

from executor.handles.contract import Absent
from executor.handles.task.live import live_tasks
from executor.observer.usage import running_containers
from executor.state import accounts, records, traces
from executor.state.history import LOST, History, Summary
from executor.state.ledger import Entry, Ledger
from isolators.base import storage

MOST_ENDED = 20_000
_FILES_READ = 4


class Row(Struct, gc=False):
    """A task, as a list shows it."""

    id: str
    name: str | None
    mesos_task_id: str | None
    image: str | None
    user: str | None
    role: str | None
    framework: str | None
    labels: str
    state: str
    cause: str | None
    exit_code: int | None
    created: float
    ended: float | None
    seconds: float
    gpus: tuple[str, ...]
    utilization: float | None
    """The GPUs' use in percent: the latest sample of a live task, or the mean of an ended one."""
    quiet_seconds: float = 0
    is_idle: bool = False

    def mentions(self, words: list[str]) -> bool:
        fields = self.id, self.name, self.mesos_task_id, self.image, self.user, self.role, self.framework
        text = " ".join(filter(None, (*fields, self.labels, self.state, self.cause, *self.gpus))).casefold()
        return all(word in text for word in words)


FILTERS: dict[str, Callable[[Row], bool]] = {
    "all": lambda row: True,
    "live": lambda row: row.ended is None,
    "idle": lambda row: row.ended is None and (row.is_idle or row.quiet_seconds >= 60),
    "finished": lambda row: row.state in ("finished", "ended"),
    "failed": lambda row: row.state in ("failed", LOST),
    "killed": lambda row: row.state == "killed",
}


def _shared(text: str | None) -> str | None:
    """Interns a text, because thousands of rows repeat a few users, images and states."""
    return text and sys.intern(text)


def row_of(entry: Entry) -> Row:
    use, owner = entry.usage, entry.owner
    busy = [gpu.busy_seconds for gpu in use.gpus if gpu.busy_seconds is not None]
    return Row(
        id=entry.id,
        name=_shared(entry.name),
        mesos_task_id=entry.mesos_task_id,
        image=_shared(entry.image),
        user=_shared(owner.user),
        role=_shared(owner.role),
        framework=_shared(owner.framework),
        labels=sys.intern(" ".join(map("=".join, owner.labels.items()))[:256]),
        state=sys.intern(entry.state),
        cause=_shared(entry.cause),
        exit_code=entry.exit_code,
        created=entry.created,
        ended=entry.ended,
        seconds=use.seconds,
        gpus=tuple(sys.intern(gpu.uuid) for gpu in use.gpus),
        utilization=100 * sum(busy) / len(busy) / use.seconds if busy and use.seconds else None,
    )


def _as_running(row: Row) -> Row:
    row.ended = row.cause = None
    return row


class Catalog:
    """Lists and finds tasks for the page. It reads only what is new since its last call, from any thread."""

    def __init__(self, state_dir: str) -> None:
        self._state_dir, self.history, self._ledger = state_dir, History(state_dir), Ledger(state_dir)
        self._lock = threading.Lock()
        self._offsets: dict[int, int] = {}
        self._in_ledger: dict[str, Row] = {}
        self._in_history_alone: dict[str, Row] = {}
        self._ended: list[Row] = []

    def entry_of(self, summary: Summary) -> tuple[Entry, bool]:
        """Returns a task as the ledger would have it, and whether the task is live.

        A crashed task shows as lost even before anyone has cleaned up after it."""
        if summary.ended is not None:
            return accounts.entry_of_ended(summary), False
        is_live = summary.state == "unkillable" or not records.supervisor_is_gone(self._state_dir, summary.id)
        folder = self.history.folder_of(summary.id)
        entry = accounts.entry_of(
            summary, *accounts.use_so_far(folder, summary, time.time(), lived_until_now=is_live)
        )
        if not is_live:
            entry.state, entry.message = LOST, "its supervisor was killed"
        return entry, is_live

    def row_of(self, summary: Summary) -> Row:
        entry, is_live = self.entry_of(summary)
        if not is_live:
            return row_of(entry)
        row = _as_running(row_of(entry))
        row.is_idle, row.utilization = summary.idle_since is not None, None
        if point := traces.last_point(self.history.folder_of(summary.id)):
            told = [gpu.utilization for gpu in point.gpus if gpu.utilization is not None]
            row.utilization, row.quiet_seconds = sum(told) / len(told) if told else None, point.quiet_seconds
        return row

    def _containers(self) -> list[Entry]:
        entries = list(running_containers(self._state_dir, time.time()))
        for entry in entries:
            entry.state = "running"
        return entries

    def _read_ledger(self) -> bool:
        """Reads the lines that are new in the ledger's last files, and returns whether there were any."""
        before, numbers = dict(self._offsets), self._ledger.numbers()[-_FILES_READ:]
        self._offsets = {number: before.get(number, 0) for number in numbers}
        for number in numbers:
            for line in self._ledger.lines(number, self._offsets[number]):
                self._offsets[number] += len(line)
                if entry := self._ledger.decode(line):
                    self._in_ledger[entry.id] = row_of(entry)
        for task_id in list(islice(self._in_ledger, max(len(self._in_ledger) - MOST_ENDED, 0))):
            del self._in_ledger[task_id]
        return self._offsets != before

    def _read_history(self, live: set[str]) -> bool:
        """Reads the ended tasks that the ledger lacks, and returns whether that set has changed."""
        names = set(storage.list_folder(self.history.folder_of(""))) - self._in_ledger.keys() - live
        before = self._in_history_alone
        self._in_history_alone = {name: row for name, row in before.items() if name in names}
        for summary in filter(None, map(self.history.get, names - before.keys())):
            if summary.ended is not None:
                self._in_history_alone[summary.id] = self.row_of(summary)
        return self._in_history_alone.keys() != before.keys()

    def rows(self) -> list[Row]:
        """Returns the live tasks, newest first, and then the ended tasks, the last to end first."""
        live = [self.row_of(task) for task in live_tasks(self._state_dir)]
        live += (_as_running(row_of(entry)) for entry in self._containers())
        ids = {row.id for row in live}
        with self._lock:
            if self._read_ledger() | self._read_history(ids):
                ended = *self._in_ledger.values(), *self._in_history_alone.values()
                self._ended = sorted(ended, key=lambda row: -(row.ended or 0))
            return live + [row for row in self._ended if row.id not in ids]

    def find(self, name: str) -> Row:
        """Finds a task by its id or Mesos task id, else its name, else the start of its id.

        If several fit, the first in `rows` is taken."""
        rows = self.rows()
        found = next((row for row in rows if name in (row.id, row.mesos_task_id)), None)
        found = found or next((row for row in rows if name == row.name), None)
        found = found or next((row for row in rows if len(name) >= 4 and row.id.startswith(name)), None)
        if found is None:
            raise Absent(
                "this host knows no such task", "It may have run on another host, or not have begun."
            )
        return found

    def summary(self, name: str) -> Summary:
        """Finds a task's summary, which is there only while the task's logs and files are kept."""
        if summary := (name.isalnum() and self.history.get(name)) or self.history.get(self.find(name).id):
            return summary
        raise Absent(
            "this task's logs and files are not kept", "`history` in the config says how many tasks' are."
        )

    def entry(self, task_id: str) -> Entry | None:
        """Finds a task that has no summary, in the ledger or among other engines' running containers."""
        mark = task_id.encode()
        lines = (
            line for number in reversed(self._offsets) for line in self._ledger.lines(number) if mark in line
        )
        entries = *self._containers(), *filter(None, map(self._ledger.decode, lines))
        return next((entry for entry in entries if entry.id == task_id), None)
