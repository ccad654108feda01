"""Makes the data of the host's page. This reads files, so the server calls it in a thread."""

import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from executor.observer import inventory, series
from executor.observer.catalog import Catalog, Row
from executor.observer.inventory import HostGpus
from executor.observer.series import Span
from executor.state import traces
from isolators.leasing.leases import Leases

_MOST_TRACES = 200
_FRESH_SECONDS = 30
_IDLE_SECONDS = 60
# A task's monitor quarantines a GPU a moment before or after the task's end is recorded.
_FAULT_MARGIN = 1.0


def _spans(catalog: Catalog, rows: list[Row], since: float, now: float) -> dict[str, list[Span]]:
    spans = defaultdict[str, list[Span]](list)
    for row in [row for row in rows if row.gpus and (row.ended or now) > since][:_MOST_TRACES]:
        points = traces.points(catalog.history.folder_of(row.id))
        for index, uuid in enumerate(row.gpus):
            # If a task's samples have been pruned, the ledger still has their mean.
            mean = [Span(row.ended - row.seconds, row.ended, row.utilization, None)] if row.ended else []
            spans[uuid] += series.spans(points, index, row.ended or now) or mean
    return defaultdict(list, {uuid: series.summed(each) for uuid, each in spans.items()})


def _use_of_share(share: Mapping[str, Any], catalog: Catalog, now: float) -> dict[str, Any]:
    """Returns what a share's task uses now. That is not known of a task in another user's state folder."""
    point = traces.last_point(catalog.history.folder_of(share["task_id"]))
    use = point.gpus[0] if point and point.gpus and series.is_fresh(point, now) else None
    return {"utilization": use and use.utilization, "memory_used": use and use.memory}


def _victims(gpu: Mapping[str, Any], rows: list[Row]) -> list[Row]:
    """Returns the tasks that had the GPU when it failed."""
    if not gpu["fault"]:
        return []
    had_it = [row for row in rows if gpu["uuid"] in row.gpus]
    if at := gpu["quarantined"]:
        return [row for row in had_it if row.created <= at <= (row.ended or at) + _FAULT_MARGIN]
    # With no quarantine the fault has no time, but no task can have had the GPU since.
    return [row for row in had_it[:1] if row.cause == "gpu_fault" and len(row.gpus) == 1]


def _use(spans: list[Span], own: list[Span], now: float) -> tuple[Span | None, list[Span]]:
    """Returns a GPU's use now, if that is known, and all of its spans. `own` are the observer's samples."""
    if (
        own
        and 0 < now - own[-1].ended < _FRESH_SECONDS
        and all(span.ended <= own[-1].ended for span in spans)
    ):
        own = [*own, own[-1]._replace(began=own[-1].ended, ended=now)]
    # What an ended task used says nothing of now.
    return next((span for span in reversed(spans + own) if span.ended >= now), None), spans + own


def host(
    catalog: Catalog, state_dir: str, found: HostGpus, own_spans: Mapping[str, Sequence[Span]], seconds: float
) -> dict[str, Any]:
    rows, step = catalog.rows(), seconds / series.STEPS
    since = ((now := time.time()) // step + 1) * step - seconds
    live = [row for row in rows if row.ended is None]
    gpus, leases = inventory.listing(found, state_dir), Leases(state_dir).all()
    spans = _spans(catalog, rows, since, now)
    for gpu in gpus:
        latest, all_spans = _use(spans[gpu["uuid"]], list(own_spans.get(gpu["uuid"], ())), now)
        # Another user's lease has no task id to link to, only the description in `holder`.
        leased = {lease.task_id for lease in leases if gpu["uuid"] in lease.held}
        holders = [row for row in live if row.id in leased]
        share_use = [_use_of_share(share, catalog, now) for share in gpu["shares"]]
        # The shares' samples add up to the GPU's use only if all are known, and nothing else is on it.
        if share_use and (gpu["occupied_by"] or any(use["memory_used"] is None for use in share_use)):
            latest = None
        quiet = 0.0
        if latest and holders:
            quiet = series.quiet_seconds(all_spans, found.idle_below, min(row.created for row in holders))
        gpu |= {
            "holders": [row.id for row in holders],
            "share_use": share_use,
            "victims": _victims(gpu, rows),
            "utilization": latest and latest.utilization,
            "memory_used": latest and latest.memory,
            "idle_seconds": quiet if quiet >= min(found.idle_after or _IDLE_SECONDS, _IDLE_SECONDS) else None,
            "series": series.in_steps(all_spans, since, step),
        }
    facts = "driver", "cuda", "links", "trouble", "config_trouble", "expects_driver", "is_current"
    return {key: getattr(found, key) for key in facts} | {
        "gpus": gpus,
        "is_roots": os.geteuid() == 0,
        "at": [since + index * step for index in range(series.STEPS)],
        "tasks": live,
        "waiting": sum(row.state == "waiting" for row in live),
    }
