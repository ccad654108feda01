"""Makes the data of the usage page, from the same sources as `gpuexec usage`.

Root reads other users' ledgers in forked children, so this runs in a short process and not in the server.
"""

import time
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from executor.observer import usage
from executor.scheduler.whereabouts import Where, may_have_jobs
from executor.state.ledger import Entry, Ledger
from isolators.base import log
from isolators.errors import Failure

_LOCAL = Where("local")


class Period(Struct):
    """Which hours to sum. `zone` is the reader's offset from UTC, in minutes."""

    by: str
    since: float
    until: float
    zone: int


def _of_schedulers(state_dir: str, since: float, lacking: list[str]) -> Iterator[Entry]:
    from executor.handles.job import onlooker, overview

    try:
        with onlooker.schedulers(state_dir) as schedulers:
            yield from overview.ledger_of(schedulers, max(since, 0))
    except Failure as failure:
        lacking.append(f"the scheduler's jobs may not all be counted: {failure}")


def report(state_dir: str, period: Period) -> dict[str, Any]:
    """Sums a period's hours by group and over time. `warnings` says what could not be counted."""
    ledger, warnings, lacking = Ledger(state_dir), list[str](), list[str]()
    hours = usage.Report(period.by, period.since, period.until)
    timeline = usage.Timeline(period.since, min(period.until, time.time()), period.zone * 60)
    elsewhere = _of_schedulers(state_dir, period.since, lacking) if may_have_jobs(_LOCAL) else None
    with log.shown_by(warnings.append):
        for entry in usage.with_this_hosts(ledger, state_dir, period.since, elsewhere or ()):
            hours.add(entry)
            timeline.add(entry)
        usage.warn_of_damage(ledger)
    return {
        "rows": hours.rows(),
        "total": hours.total,
        "warnings": [line.removeprefix("gpuexec: warning: ") for line in warnings] + lacking,
        "lacking": "; ".join(lacking),
        "has_scheduler": elsewhere is not None,
        "at": timeline.starts,
        "step": timeline.step,
        "held": [step.gpu_hours_held for step in timeline.steps],
        "measured": [step.gpu_hours_measured for step in timeline.steps],
        "used": [step.gpu_hours_used for step in timeline.steps],
    }
