"""Every task that the page can list: the live ones, the ledger's newest, and any in the history alone."""

import math
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from executor.handles.contract import Absent
from executor.handles.task import status
from executor.handles.task.live import live_tasks
from executor.job.owner import Owner
from executor.observer import series
from executor.observer.usage import running_containers
from executor.state import accounts, records, traces
from executor.state.history import LOST, History, Summary
from executor.state.ledger import Entry, Ledger
from isolators.base import storage

MOST_ENDED = 20_000
_FILES_READ = 4
_IDLE_SECONDS = 60


class Row(Struct, gc=False):
    """A task, as a list shows it."""

    id: str
    name: str | None
    mesos_task_id: str | None
    image: str | None
    owner: Owner
    state: str
    status: str
    """The STATE column of `ps`."""
    cause: str | None
    exit_code: int | None
    message: str | None
    created: float
    ended: float | None
    seconds: float
    gpus: tuple[str, ...]
    gpu_count: float
    """A share counts as a fraction."""
    utilization: float | None
    """The GPUs' use in percent: the latest sample of a live task, or the mean of an ended one."""
    idle_seconds: float | None = None
    """For how long all of a live task's GPUs have been quiet, once that counts as idle."""
    size: int | None = None
    """What an ended task keeps. This and `missing` are filled in by `Catalog.in_full`."""
    missing: str | None = None

    def mentions(self, words: list[str]) -> bool:
        owner = self.owner
        fields = (
            *(self.id, self.name, self.mesos_task_id, self.image, owner.user, owner.role, owner.framework),
            *(self.status, self.cause, self.message, *self.gpus, *map("=".join, owner.labels.items())),
        )
        text = " ".join(filter(None, fields)).casefold()
        return all(word in text for word in words)


FILTERS: dict[str, Callable[[Row], bool]] = {
    "all": lambda row: True,
    "live": lambda row: row.ended is None,
    "idle": lambda row: row.idle_seconds is not None,
    "finished": lambda row: row.state in ("finished", "ended"),
    "failed": lambda row: row.state in ("failed", LOST),
    "killed": lambda row: row.state == "killed",
}


def _shared(text: str | None) -> str | None:
    """Interns a text, because thousands of rows repeat a few users, images and states."""
    return text and sys.intern(text)


def row_of(entry: Entry) -> Row:
    use = entry.usage
    sampled = [gpu for gpu in use.gpus if gpu.busy_seconds is not None]
    measured = sum(use.seconds - gpu.unmeasured_seconds for gpu in sampled)
    outcome = {key: getattr(entry, key) for key in ("state", "cause", "signal", "exit_code")}
    return Row(
        id=entry.id,
        name=_shared(entry.name),
        mesos_task_id=entry.mesos_task_id,
        image=_shared(entry.image),
        owner=entry.owner,
        state=sys.intern(entry.state),
        status=sys.intern(status.state_in_words(outcome | {"ended": True, "results": None})),
        cause=_shared(entry.cause),
        exit_code=entry.exit_code,
        message=_shared(entry.message),
        created=entry.created,
        ended=entry.ended,
        seconds=use.seconds,
        gpus=tuple(sys.intern(gpu.uuid) for gpu in use.gpus),
        gpu_count=round(sum(gpu.part for gpu in use.gpus), 3),
        utilization=100 * sum(gpu.busy_seconds or 0 for gpu in sampled) / measured if measured > 0 else None,
    )


def _as_live(entry: Entry) -> Row:
    return replace(row_of(entry), ended=None, cause=None, utilization=None)


class Catalog:
    """Lists and finds tasks for the page. It reads only what is new since its last call, from any thread."""

    def __init__(self, state_dir: str) -> None:
        self._state_dir, self.history, self._ledger = state_dir, History(state_dir), Ledger(state_dir)
        self._lock = threading.Lock()
        self._offsets: dict[int, int] = {}
        self._in_ledger: dict[str, Row] = {}
        self._in_history_alone: dict[str, Row] = {}
        self._ended: list[Row] = []
        self.is_cut = False
        """Whether the ledger has older tasks than those of `rows`."""
        self._older_between = lru_cache(1)(self._read_older)
        self._older_entry = lru_cache(64)(self._find_older)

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
        listed = status.entry_of(self._state_dir, summary)
        row = replace(_as_live(entry), state=listed["state"], status=status.state_in_words(listed))
        point = traces.last_point(self.history.folder_of(summary.id))
        if point and series.is_fresh(point, time.time()):
            told = [gpu.utilization for gpu in point.gpus if gpu.utilization is not None]
            row.utilization = sum(told) / len(told) if told else None
            if summary.idle_since is not None or point.quiet_seconds >= _IDLE_SECONDS:
                row.idle_seconds = point.quiet_seconds
        return row

    def in_full(self, row: Row) -> Row:
        """Adds what `ps` knows of an ended task's files and results, which may change after its end."""
        summary = self.history.get(row.id) if row.ended else None
        if summary is None or summary.ended is None:
            return row
        listed = status.entry_of(self._state_dir, summary)
        facts = {key: listed[key] for key in ("exit_code", "message", "size", "missing")}
        return replace(row, status=status.state_in_words(listed), **facts)

    def _containers(self) -> list[Entry]:
        entries = list(running_containers(self._state_dir, time.time()))
        for entry in entries:
            entry.state = "running"
        return entries

    def _read_ledger(self) -> bool:
        """Reads the lines that are new in the ledger's last files, and returns whether there were any."""
        before, all_numbers = dict(self._offsets), self._ledger.numbers()
        numbers = all_numbers[-_FILES_READ:]
        self.is_cut |= numbers != all_numbers
        self._offsets = {number: before.get(number, 0) for number in numbers}
        for number in numbers:
            for line in self._ledger.lines(number, self._offsets[number]):
                self._offsets[number] += len(line)
                if entry := self._ledger.decode(line):
                    self._in_ledger[entry.id] = row_of(entry)
        for task_id in list(islice(self._in_ledger, max(len(self._in_ledger) - MOST_ENDED, 0))):
            del self._in_ledger[task_id]
            self.is_cut = True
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
        live += map(_as_live, self._containers())
        ids = {row.id for row in live}
        with self._lock:
            if self._read_ledger() | self._read_history(ids):
                ended = *self._in_ledger.values(), *self._in_history_alone.values()
                self._ended = sorted(ended, key=lambda row: -(row.ended or 0))
            return live + [row for row in self._ended if row.id not in ids]

    def _read_older(self, since: float, until: float) -> list[Row]:
        """Reads the newest of the tasks that ran in a period from the whole ledger, which is slow."""
        return list(islice(map(row_of, self._entries_between(since, until)), MOST_ENDED))

    def _entries_between(self, since: float, until: float) -> Iterator[Entry]:
        for number in reversed(self._ledger.numbers()):
            with suppress(FileNotFoundError):
                if os.path.getmtime(self._ledger.path(number)) >= since:
                    entries = filter(None, map(self._ledger.decode, self._ledger.lines(number)))
                    yield from reversed(
                        [one for one in entries if one.created < until and one.ended >= since]
                    )

    def rows_between(self, since: float, until: float) -> tuple[list[Row], bool]:
        """Returns the tasks that ran at any time in a period, and whether there are more than it can list."""
        rows = self.rows()
        chosen = [row for row in rows if row.created < until and (row.ended or math.inf) >= since]
        if not self.is_cut or (rows and (rows[-1].ended or math.inf) < since):
            return chosen, False
        # A period such as `7d` moves with the clock, and would never be found in the cache.
        older = self._older_between(since if math.isinf(since) else since // 3600 * 3600, until)
        ids = {row.id for row in chosen}
        chosen += (row for row in older if row.id not in ids and (row.ended or 0) >= since)
        return chosen, len(older) == MOST_ENDED

    def find(self, name: str) -> Row:
        """Finds a task by its id or Mesos task id, else its name, else the start of its id.

        If several fit, the first in `rows` is taken."""
        rows = self.rows()
        found = next((row for row in rows if name in (row.id, row.mesos_task_id)), None)
        found = found or next((row for row in rows if name == row.name), None)
        found = found or next((row for row in rows if len(name) >= 4 and row.id.startswith(name)), None)
        if found is None and self.is_cut and re.fullmatch("[0-9a-f]{12}", name):
            found = row_of(entry) if (entry := self._older_entry(name)) else None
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

    def _find_older(self, task_id: str) -> Entry | None:
        mark = task_id.encode()
        numbers = reversed(self._ledger.numbers())
        lines = (line for number in numbers for line in self._ledger.lines(number) if mark in line)
        return next((one for one in map(self._ledger.decode, lines) if one and one.id == task_id), None)

    def entry(self, task_id: str) -> Entry | None:
        """Finds a task that has no summary, among other engines' running containers or in the ledger."""
        running = (entry for entry in self._containers() if entry.id == task_id)
        return next(running, None) or self._older_entry(task_id)
