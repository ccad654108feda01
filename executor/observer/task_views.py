"""Makes the data of the list of tasks, and of one task's page. These functions read files, so the server
calls them in threads."""

import math
import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from executor.handles.contract import Absent
from executor.handles.logs import window
from executor.handles.logs.names import log_of, runs_with_logs
from executor.observer import series, usage
from executor.observer.catalog import FILTERS, Catalog
from executor.state import traces
from executor.state.history import Summary
from executor.state.traces import Point, RunEvent

PAGE_ROWS = 50
_MOST_RUNS = 100


class Search(NamedTuple):
    """What a list of tasks is narrowed to. An empty field leaves it as it is."""

    words: str
    state: str
    only_gpus: bool
    since: str
    until: str
    by: str
    """A key of `usage --by`. Only tasks whose value is exactly `value` are listed."""
    value: str


def tasks(catalog: Catalog, search: Search, page: int) -> dict[str, Any]:
    rows, now = catalog.rows(), time.time()
    known, is_cut = len(rows), catalog.is_cut
    if search.since or search.until:
        since = usage.moment(search.since, now) if search.since else -math.inf
        until = usage.moment(search.until, now) if search.until else math.inf
        rows, is_cut = catalog.rows_between(since, until)
    if search.by:
        value_of = usage.grouping(search.by)
        rows = [row for row in rows if (value_of(row) or "") == search.value]
    if words := search.words.casefold().split():
        rows = [row for row in rows if row.mentions(words)]
    if search.only_gpus:
        rows = [row for row in rows if row.gpus]
    chosen = list(filter(FILTERS.get(search.state, FILTERS["all"]), rows))
    page = min(page, pages := max(math.ceil(len(chosen) / PAGE_ROWS), 1))
    return {
        "tasks": list(map(catalog.in_full, chosen[(page - 1) * PAGE_ROWS : page * PAGE_ROWS])),
        "counts": {name: sum(map(test, rows)) for name, test in FILTERS.items()},
        "known": known,
        "is_roots": os.geteuid() == 0,
        "is_cut": is_cut,
        "page": page,
        "pages": pages,
    }


def _run(
    start: RunEvent, end: RunEvent | None, task: Summary, *, is_live: bool, is_last: bool
) -> dict[str, Any]:
    run = {"run": start.run, "began": start.at}
    if end is None:
        return run | {"state": "running" if is_live else "stopped"}
    was_stopped = (is_last and task.state == "killed") if end.was_stopped is None else end.was_stopped
    state = "stopped" if was_stopped else "failed" if end.exit_code else "succeeded"
    return run | {"state": state, "ended": end.at, "exit_code": end.exit_code, "ending": end.ending}


def _processes(task: Summary, folder: str, *, is_live: bool) -> list[dict[str, Any]]:
    """Returns each process with its latest runs. A single command that may restart counts as a process."""
    events = traces.run_events(folder)
    ends = {(event.process, event.run): event for event in events if event.ending}
    starts: dict[str, list[RunEvent]] = {name: [] for name in task.processes}
    for event in events:
        if not event.ending:
            starts.setdefault(event.process, []).append(event)
    processes = []
    for name, own in starts.items():
        runs = [
            _run(start, ends.get((name, start.run)), task, is_live=is_live, is_last=start is own[-1])
            for start in own[-_MOST_RUNS:]
        ]
        # The first release stored no record of a task's runs, only their logs.
        last = own[-1].run if own else max(runs_with_logs(task, name), default=-1)
        processes.append({"name": name, "runs": runs, "count": last + 1, "has_logs": name in task.processes})
    return processes


def _first_log(task: Summary, processes: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Chooses the log to open: that of the process which failed the task, else of one that is running."""

    def rank(process: Mapping[str, Any]) -> tuple[bool, bool, bool]:
        state = process["runs"][-1]["state"] if process["runs"] else None
        has_failed = state == "failed" and task.state == "failed"
        return process["name"] == task.failed_process, has_failed, state == "running"

    chosen = max((process for process in processes if process["has_logs"]), key=rank, default=None)
    name, run = (chosen["name"], max(chosen["count"] - 1, 0)) if chosen else (None, 0)
    has_errors = False
    if task.state == "failed":
        with suppress(Absent), window.opened(task, log_of("stderr", name, run)) as errors:
            has_errors = errors.size > 0
    return {"process": name, "stream": "stderr" if has_errors else "stdout"}


def task(
    catalog: Catalog, name: str, own_points: Mapping[str, Sequence[Point]], with_series: bool
) -> dict[str, Any]:
    row = catalog.in_full(catalog.find(name))
    summary, folder = catalog.history.get(row.id), catalog.history.folder_of(row.id)
    points = (traces.points(folder) or list(own_points.get(row.id, ()))) if with_series else []
    processes = _processes(summary, folder, is_live=row.ended is None) if summary else []
    job = re.fullmatch(r"(job-[0-9a-f]{12})\.[0-9]+\.[0-9]+", row.mesos_task_id or "")
    return {
        "row": row,
        "entry": catalog.entry_of(summary)[0] if summary else catalog.entry(row.id),
        "job": job and job[1],
        "is_kept": summary is not None,
        "ports": summary.ports if summary else {},
        "processes": processes,
        "first_log": summary and _first_log(summary, processes),
        "series": series.of_task(points),
        "is_sampled": bool(points and series.is_fresh(points[-1], time.time())),
    }
