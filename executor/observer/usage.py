"""Sums the ledger, and the tasks that still run, into GPU-hours held and used."""

import csv
import io
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Any, Protocol

from msgspec import Struct, structs

from executor.handles.task.live import live_tasks
from executor.job.owner import Owner
from executor.observer.users_ledgers import entries_of_users
from executor.scheduler.whereabouts import Where, may_have_jobs
from executor.state import accounts, records, tenants
from executor.state.history import History
from executor.state.ledger import Entry, Ledger
from isolators.base import log
from isolators.base.units import Duration
from isolators.errors import EXIT_USAGE, Invalid, brief, one_line
from isolators.leasing.leases import Leases

_HOUR = 3600


class Groupable(Protocol):
    """What `--by` can ask of a task."""

    name: str | None
    image: str | None
    owner: Owner


_GROUPINGS: dict[str, Callable[[Groupable], str | None]] = {
    "name": lambda entry: entry.name,
    "user": lambda entry: entry.owner.user,
    "role": lambda entry: entry.owner.role,
    "framework": lambda entry: entry.owner.framework,
    "image": lambda entry: entry.image,
}
_LABEL = "label:"


class Hours(Struct):
    """The hours that one group of tasks has held and used."""

    tasks: int = 0
    gpu_hours_held: float = 0.0
    gpu_hours_used: float = 0.0
    gpu_hours_measured: float = 0.0
    """These are the hours held for which the use is known."""
    cpu_hours: float = 0.0

    def add(self, entry: Entry, share: float) -> None:
        usage, scale = entry.usage, share / _HOUR
        sampled = [gpu for gpu in usage.gpus if gpu.busy_seconds is not None]
        self.tasks += 1
        self.gpu_hours_held += sum(gpu.part for gpu in usage.gpus) * usage.seconds * scale
        self.gpu_hours_used += sum(gpu.part * (gpu.busy_seconds or 0) for gpu in sampled) * scale
        self.gpu_hours_measured += (
            sum(g.part * (usage.seconds - g.unmeasured_seconds) for g in sampled) * scale
        )
        self.cpu_hours += (usage.cpu_seconds or 0) * scale

    def plain(self) -> dict[str, Any]:
        return {key: round(value, 8) for key, value in structs.asdict(self).items()}


def moment(text: str, now: float) -> float:
    """Parses a time in ISO 8601, which is local unless it says otherwise, or a duration meaning that long
    ago."""
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError):
        try:
            return now - Duration.parse(text.strip().removesuffix("ago"))
        except ValueError:
            remedy = "Write a duration such as 7d, or a date such as 2025-03-01 or 2025-03-01T09:00."
            raise Invalid(f"{brief(text, 80)!r} is not a time", remedy, EXIT_USAGE) from None


def grouping(by: str) -> Callable[[Groupable], str | None]:
    if by.startswith(_LABEL) and (key := by.removeprefix(_LABEL)):
        return lambda entry: entry.owner.labels.get(key)
    if by not in _GROUPINGS:
        remedy = f"Choose from {', '.join(_GROUPINGS)} and {_LABEL}KEY."
        raise Invalid(f"tasks cannot be grouped by {brief(by, 80)!r}", remedy, EXIT_USAGE)
    return _GROUPINGS[by]


def running_containers(state_dir: str, now: float) -> Iterator[Entry]:
    """Yields an entry for each running container of another engine that holds GPUs, as if it ended now."""
    for lease in Leases(state_dir).all():
        if lease.tenant and lease.held and not lease.tenant.process.has_ended():
            yield tenants.entry_of(lease, now, estimated=False)


def _unended(state_dir: str, now: float) -> Iterator[Entry]:
    for task in live_tasks(state_dir):
        is_alive, folder = (
            not records.supervisor_is_gone(state_dir, task.id),
            History(state_dir).folder_of(task.id),
        )
        yield accounts.entry_of(task, *accounts.use_so_far(folder, task, now, lived_until_now=is_alive))
    yield from running_containers(state_dir, now)


def entries(ledger: Ledger, state_dir: str, since: float, now: float) -> Iterator[Entry]:
    """Yields the ledger's entries since a time, and then one for each task that the ledger lacks.

    The live tasks are looked up first, so that a task that ends meanwhile is neither missed nor counted
    twice."""
    unended = {entry.id: entry for entry in _unended(state_dir, now)}
    uncounted = set(History(state_dir).ids()) - unended.keys()
    for entry in ledger.entries(since):
        unended.pop(entry.id, None)
        uncounted.discard(entry.id)
        yield entry
    yield from unended.values()
    yield from accounts.entries_with_no_usage(state_dir, sorted(uncounted))


def with_this_hosts(
    ledger: Ledger, state_dir: str, since: float, elsewhere: Iterable[Entry]
) -> Iterator[Entry]:
    """Yields this host's tasks, for root those of its other users too, and then those of a scheduler's tasks
    in `elsewhere` that did not run here."""

    def of_folder(folder: str) -> Iterator[Entry]:
        return entries(Ledger(folder), folder, since, time.time())

    counted = set[str | None]()
    for entry in entries(ledger, state_dir, since, time.time()):
        counted.add(entry.mesos_task_id)
        yield entry
    if os.geteuid() == 0:
        yield from entries_of_users(of_folder)
    yield from (entry for entry in elsewhere if entry.id not in counted)


def _of_schedulers(where: Where, since: float) -> Iterator[Entry]:
    if may_have_jobs(where):
        from executor.handles.job import overview

        yield from overview.ledger(where, max(since, 0))


def from_everywhere(ledger: Ledger, state_dir: str, since: float, where: Where) -> Iterator[Entry]:
    """Yields all that `gpuexec usage` counts. With --scheduler, that is only that scheduler's tasks."""
    elsewhere = _of_schedulers(where, since)
    is_local = where.scheduler in (None, "local")
    return with_this_hosts(ledger, state_dir, since, elsewhere) if is_local else elsewhere


def warn_of_damage(ledger: Ledger) -> None:
    if ledger.unreadable:
        log.warning(
            "%d lines in %s are damaged or from a later gpuexec, and are not counted",
            ledger.unreadable,
            ledger.folder,
        )


def share_of(entry: Entry, since: float, until: float) -> float | None:
    """Returns the fraction of a task's life that lies in the period, or None if none of it does."""
    seconds = entry.usage.seconds
    if seconds <= 0:
        return 1.0 if since <= entry.ended < until else None
    overlap = min(entry.ended, until) - max(entry.ended - seconds, since)
    return min(overlap / seconds, 1.0) if overlap > 0 else None


class Report:
    """The hours in one period, by group. A task that lies partly outside counts in proportion."""

    def __init__(self, by: str, since: float = -math.inf, until: float = math.inf) -> None:
        if since >= until:
            raise Invalid("the period ends before it begins", "Make --since the earlier.", EXIT_USAGE)
        self.by, self.since, self.until, self._key = by, since, until, grouping(by)
        self.groups: dict[str | None, Hours] = {}
        self.total = Hours()

    def add(self, entry: Entry) -> None:
        if (share := share_of(entry, self.since, self.until)) is not None:
            self.groups.setdefault(self._key(entry) or None, Hours()).add(entry, share)
            self.total.add(entry, share)

    def rows(self) -> list[dict[str, Any]]:
        """Returns a row for each group, the group that held the most first."""
        ranked = sorted(self.groups.items(), key=lambda pair: (-pair[1].gpu_hours_held, pair[0] or ""))
        return [{self.by: key, **hours.plain()} for key, hours in ranked]


class Timeline:
    """A period's GPU-hours in steps, which begin on the hours and days of the zone `offset` seconds from
    UTC."""

    def __init__(self, since: float, until: float, offset: int = 0) -> None:
        steps = 300, _HOUR, 24 * _HOUR, 7 * 24 * _HOUR
        self.step = next((step for step in steps if (until - since) / step <= 100), (until - since) / 100)
        self._since, self._until, self._first = since, until, since - (since + offset) % self.step
        self.steps = [Hours() for _ in range(math.ceil((until - self._first) / self.step))]
        self.starts = [self._first + index * self.step for index in range(len(self.steps))]

    def add(self, entry: Entry) -> None:
        first, last = (
            int((at - self._first) // self.step) for at in (entry.ended - entry.usage.seconds, entry.ended)
        )
        for index in range(max(first, 0), min(last + 1, len(self.steps))):
            start = self.starts[index]
            if share := share_of(entry, max(start, self._since), min(start + self.step, self._until)):
                self.steps[index].add(entry, share)


def _as_text(name: str) -> str:
    """Makes a name safe as a CSV cell. A spreadsheet runs a cell that looks like a formula, even a quoted
    cell, unless an apostrophe leads."""
    text = one_line(name)
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) else text


def as_csv(by: str, rows: Iterable[dict[str, Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow([_as_text(by), *Hours.__struct_fields__])
    for name, tasks, *hours in (row.values() for row in rows):
        cell = _as_text(name or "")
        # In some languages a spreadsheet splits cells at a semicolon, which the writer would leave bare.
        writer = csv.writer(
            text, lineterminator="\n", quoting=csv.QUOTE_ALL if ";" in cell else csv.QUOTE_MINIMAL
        )
        writer.writerow([cell, tasks, *(f"{value:.6f}" for value in hours)])
    return text.getvalue()
