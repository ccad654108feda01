"""Lists the scheduler's jobs, its queue and its ledger. Each list is taken on the deciding thread, and put in
order on the caller's."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from executor.scheduler.policy.order import in_order
from executor.scheduler.policy.outlook import forecast
from executor.scheduler.policy.situation import gpus_of
from executor.scheduler.protocol import Listed, QueueRow
from executor.scheduler.server.accounts import entry_of
from executor.scheduler.server.core import Core
from executor.scheduler.server.line import Line
from executor.scheduler.store.active import ActiveJob
from executor.scheduler.store.records import Standing, StoredJob

_LEDGER_PAGE = 5000


def _listed(stored: StoredJob, standing: Standing, *, is_attached: bool = False) -> Listed:
    master = stored.destination.master if stored.destination else None
    facts = stored.id, stored.name, stored.submitter, stored.created, stored.stamp, stored.priority
    return Listed(*facts, master, stored.origin.output, standing, is_attached)


def jobs(core: Core, uid: int | None, *, ended_too: bool) -> list[Listed]:
    """Returns the jobs of one user, or with no `uid` of all, newest first."""

    def in_memory() -> dict[str, Listed]:
        own = (job for job in core.jobs.values() if uid in (None, job.stored.account.uid))
        return {
            job.id: _listed(job.stored, job.in_brief(time.time()), is_attached=core.is_watched(job.id))
            for job in own
            if not job.stored.prefetch
        }

    active = core.ask(in_memory)
    ended = {
        row.stored.id: _listed(*row[:2]) for row in core.database.inactive(uid, only_owing=not ended_too)
    }
    return sorted((active | ended).values(), key=lambda job: -job.stamp)


def _row(job: ActiveJob, state: str, instances: int, since: float) -> QueueRow:
    stored = job.stored
    master = stored.destination.master if stored.destination else None
    gpus = round(gpus_of(stored.demand.needs), 3)
    return QueueRow(
        stored.id,
        stored.name,
        stored.submitter,
        stored.priority,
        state,
        instances,
        gpus if gpus % 1 else int(gpus),
        since,
        master,
    )


def _running(line: Line) -> Iterator[QueueRow]:
    by_job = defaultdict(list)
    for task in line.running():
        if task.job_id not in line.prefetches:
            by_job[task.job_id].append(task)
    for job_id, tasks in by_job.items():
        row = _row(line.pool.jobs[job_id], "running", len(tasks), min(task.started for task in tasks))
        row.ends = ends if (ends := max(task.ends for task in tasks)) < math.inf else None
        if why := line.pool.jobs[job_id].stored.holds_bad_gpu:
            row.why = f"it keeps a bad GPU from other jobs: {why}"
        elif not any(each.started for each in line.pool.jobs[job_id].progress.live.values()):
            row.why = "it is being launched"
        elif leaving := sum(task.is_leaving for task in tasks):
            row.why = "it is stopping" if leaving == len(tasks) else f"{leaving} of its tasks are stopping"
        yield row


def queue(core: Core) -> list[QueueRow]:
    """Returns the running jobs, then the waiting ones in their order, and last those that wait for no
    room."""
    lines = core.ask(
        lambda: [
            (line, line.decided, list(_running(line)), dict(line.pool.jobs)) for line in core.lines.values()
        ]
    )
    running, waiting = list[QueueRow](), list[QueueRow]()
    for line, decided, rows, unfinished in lines:
        running += rows
        ordered = in_order(decided.situation) if decided else []
        starts = dict(forecast(decided.situation, ordered)) if decided else {}
        placed = [job for each in ordered if (job := unfinished.pop(each.job_id, None))]
        for job in (*placed, *unfinished.values()):
            if (count := job.progress.waiting) and not job.stored.prefetch:
                waiting.append(row := _row(job, "waiting", count, job.stored.created))
                row.why, row.starts = line.why(job)[0], starts.get(job.id)
                row.is_held_back = job.id not in line.waiting
    return sorted(running, key=lambda row: row.since) + waiting


def shares(core: Core, user: str | None) -> dict[str, float]:
    """Returns one user's fraction of all recent use, or with no `user` that of each."""

    def up_to_now() -> dict[str, float]:
        (now := replace(core.shares)).advance(time.time(), {}, core.config.queue.half_life)
        return {
            job.stored.submitter: 0.0 for job in core.jobs.values() if not job.stored.is_errand
        } | now.used

    total = sum((used := core.ask(up_to_now)).values())
    return {name: used.get(name, 0) / (total or 1) for name in ([user] if user else used)}


def ledger(core: Core, uid: int | None, since: float, after: int) -> list[tuple[int, bytes]]:
    """Returns a page of the ledger. With `after` below zero it has the tasks that still run, up to now."""

    def unended() -> list[tuple[int, bytes]]:
        return [
            (0, msgspec.json.encode(entry_of(job.stored, instance, time.time())))
            for line in core.lines.values()
            for job in line.pool.live.values()
            for instance in job.progress.live.values()
            if instance.started and not job.stored.is_errand and uid in (None, job.stored.account.uid)
        ]

    return core.ask(unended) if after < 0 else core.database.ledger(uid, since, after, _LEDGER_PAGE)
