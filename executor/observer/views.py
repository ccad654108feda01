"""Makes the data of each page, as plain values. These functions read files, so the server calls them in
threads."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import structs

from executor.handles.logs.names import runs_with_logs
from executor.observer import series, usage
from executor.observer.catalog import FILTERS, Catalog, Row
from executor.observer.inventory import HostGpus, quarantine_of, state_of
from executor.observer.series import Span
from executor.state import traces
from executor.state.history import Summary
from executor.state.ledger import Ledger
from executor.state.traces import Point
from isolators.gpu import allocator
from isolators.leasing.leases import Leases
from isolators.leasing.quarantine import Quarantine

PAGE_ROWS = 50
_MOST_TRACES, _MOST_RUNS, _MOST_GROUPS = 200, 100, 500
_FRESH_SECONDS = 30


def _spans(catalog: Catalog, rows: list[Row], since: float, now: float) -> dict[str, list[Span]]:
    spans = defaultdict[str, list[Span]](list)
    for row in [row for row in rows if row.gpus and (row.ended or now) > since][:_MOST_TRACES]:
        points = traces.points(catalog.history.folder_of(row.id))
        for index, uuid in enumerate(row.gpus):
            # If a task's samples have been pruned, the ledger still has their mean.
            mean = [Span(row.ended - row.seconds, row.ended, row.utilization, None)] if row.ended else []
            spans[uuid] += series.spans(points, index, row.ended or now) or mean
    return spans


def host(
    catalog: Catalog, state_dir: str, found: HostGpus, own_spans: Mapping[str, Sequence[Span]], seconds: float
) -> dict[str, Any]:
    now, rows, step = time.time(), catalog.rows(), seconds / series.STEPS
    since = (now // step + 1) * step - seconds
    live = [row for row in rows if row.ended is None]
    quarantines, leases = Quarantine(state_dir).faults(), Leases(state_dir).all()
    spans, held, gpus = _spans(catalog, rows, since, now), Leases(state_dir).holders(), []
    for gpu in found.gpus:
        gpu = structs.replace(gpu, fault=quarantine_of(gpu, quarantines) or gpu.fault)
        state = state_of(gpu, quarantines, held)
        objection = allocator.objection(gpu, lambda _: None) if state in ("quarantined", "faulty") else None
        own = list(own_spans.get(gpu.uuid, ()))
        latest = max([*spans[gpu.uuid], *own], key=lambda span: span.ended, default=None)
        # What an ended task used says nothing of now.
        is_known = latest and (
            latest.ended >= now or (own and latest is own[-1] and now - latest.ended < _FRESH_SECONDS)
        )
        if latest and is_known and latest.ended < now:
            own.append(latest._replace(began=latest.ended, ended=now))
        facts = {key: getattr(gpu, key) for key in ("uuid", "label", "model", "memory", "pci", "numa_node")}
        gpus.append(
            facts
            | {
                "state": state,
                "is_instance": gpu.mig is not None,
                "fault": objection and (gpu.fault or objection.problem),
                "remedy": objection and objection.remedy,
                # Another user's lease has no task id to link to, only the description in `holder`.
                "holders": [one.task_id for one in leases if gpu.uuid in one.held],
                "holder": held.get(gpu.uuid),
                "utilization": latest.utilization if latest and is_known else None,
                "memory_used": latest.memory if latest and is_known else None,
                "series": series.in_steps([*spans[gpu.uuid], *own], since, step),
            }
        )
    return {
        key: getattr(found, key) for key in ("driver", "cuda", "links", "problem", "remedy", "expects_driver")
    } | {
        "gpus": gpus,
        "at": [since + index * step for index in range(series.STEPS)],
        "tasks": live,
        "waiting": sum(bool(lease.awaited) for lease in leases),
    }


def tasks(catalog: Catalog, words: str, state: str, only_gpus: bool, page: int) -> dict[str, Any]:
    rows = everything = catalog.rows()
    if wanted := words.casefold().split():
        rows = [row for row in rows if row.mentions(wanted)]
    if only_gpus:
        rows = [row for row in rows if row.gpus]
    chosen = list(filter(FILTERS.get(state, FILTERS["all"]), rows))
    page = min(page, pages := max(math.ceil(len(chosen) / PAGE_ROWS), 1))
    return {
        "tasks": chosen[(page - 1) * PAGE_ROWS : page * PAGE_ROWS],
        "counts": {name: sum(map(test, rows)) for name, test in FILTERS.items()},
        "known": len(everything),
        "page": page,
        "pages": pages,
    }


def _processes(summary: Summary, folder: str) -> list[dict[str, Any]]:
    runs: dict[str, dict[int, dict[str, Any]]] = {name: {} for name in summary.processes}
    for event in traces.run_events(folder):
        run = runs.setdefault(event.process, {}).setdefault(event.run, {"run": event.run})
        run |= (
            {"ended": event.at, "exit_code": event.exit_code, "ending": event.ending}
            if event.ending
            else {"began": event.at}
        )
    for name, known in runs.items():
        # The first release stored no record of a task's runs, only their logs.
        if not known:
            known |= {run: {"run": run} for run in runs_with_logs(summary, name)}
    return [{"name": name, "runs": list(known.values())[-_MOST_RUNS:]} for name, known in runs.items()]


def task(
    catalog: Catalog, name: str, own_points: Mapping[str, Sequence[Point]], with_series: bool
) -> dict[str, Any]:
    row = catalog.find(name)
    summary, folder = catalog.history.get(row.id), catalog.history.folder_of(row.id)
    points = (traces.points(folder) or list(own_points.get(row.id, ()))) if with_series else []
    return {
        "row": row,
        "entry": catalog.entry_of(summary)[0] if summary else catalog.entry(row.id),
        "is_kept": summary is not None,
        "has_mesos_sandbox": bool(summary and summary.mesos_task_id),
        "ports": summary.ports if summary else {},
        "processes": _processes(summary, folder) if summary else [],
        "series": series.of_task(points),
    }


def hours(
    state_dir: str, by: str, since: str, until: str, zone: int
) -> tuple[usage.Report, usage.Timeline, int]:
    """Sums a period's hours by group and over time, and counts the ledger's lines that could not be read.

    `zone` is the reader's offset from UTC, in minutes."""
    now, ledger = time.time(), Ledger(state_dir)
    report = usage.Report(by, usage.moment(since, now), min(usage.moment(until, now), now) if until else now)
    timeline = usage.Timeline(report.since, report.until, zone * 60)
    for entry in usage.entries(ledger, state_dir, report.since, now):
        report.add(entry)
        timeline.add(entry)
    return report, timeline, ledger.unreadable


def usage_report(state_dir: str, by: str, since: str, until: str, zone: int) -> dict[str, Any]:
    report, timeline, unreadable = hours(state_dir, by, since, until, zone)
    return {
        "rows": report.rows()[:_MOST_GROUPS],
        "groups": len(report.groups),
        "total": report.total,
        "unreadable": unreadable,
        "at": timeline.starts,
        "step": timeline.step,
        "held": [step.gpu_hours_held for step in timeline.steps],
        "used": [step.gpu_hours_used for step in timeline.steps],
    }
