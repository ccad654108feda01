"""Makes the data of the queue's page and of a job's page.

The schedulers are asked with the observer's own ids, so they decide whose jobs it may see, as for a command.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Container
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from executor.handles.contract import Absent, outcome_fields
from executor.handles.job import onlooker, overview, status
from executor.handles.job.showing.wording import tally_of
from executor.scheduler import protocol
from executor.scheduler.client.job import SubmittedJob
from executor.scheduler.policy.situation import gpus_of
from executor.scheduler.protocol import Found, Listed, QueueRow
from executor.scheduler.store.records import Standing
from isolators.errors import Failure, Invalid

PAGE_ROWS = 100
_MOST_ENDED = 10


class Queue(NamedTuple):
    """What this machine's schedulers say at one moment."""

    rows: list[QueueRow]
    readable: set[str]
    """The ids of the jobs that the observer may look into."""
    ended: list[Listed]
    shares: dict[str, float]
    """The fraction of recent use of each user of whom the first scheduler tells it."""


def read_queue(state_dir: str) -> Queue:
    with onlooker.schedulers(state_dir) as schedulers:
        rows, shares = overview.queue_of(schedulers), dict[str, float]()
        jobs = [
            job for each in schedulers for job in each.ask(protocol.ListJobs(ended_too=True), list[Listed])
        ]
        # A scheduler of an earlier release refuses this request.
        with suppress(Invalid):
            shares = schedulers[0].ask(protocol.ListShares(), dict[str, float]) if schedulers else {}
    ended = sorted((job for job in jobs if job.standing.ended), key=lambda job: -(job.standing.ended or 0))
    return Queue(rows, {job.id for job in jobs}, ended[:_MOST_ENDED], shares)


def _outcome(standing: Standing) -> dict[str, Any]:
    missing = Failure(standing.missing, "") if standing.missing else None
    outcome = outcome_fields(standing.exit_code, missing, owes_results=standing.owes_results)
    counts = standing.counts
    return outcome | {
        "counts": counts,
        "tally": tally_of(counts),
        "ended": standing.ended,
        "size": standing.size,
    }


def _page_of(count: int, page: int) -> tuple[slice, dict[str, int]]:
    page = min(page, pages := max(math.ceil(count / PAGE_ROWS), 1))
    return slice((page - 1) * PAGE_ROWS, page * PAGE_ROWS), {"page": page, "pages": pages}


def _users(found: Queue) -> list[dict[str, Any]]:
    gpus, jobs = defaultdict[tuple[str, str], float](int), Counter[tuple[str, str]]()
    for row in found.rows:
        gpus[row.user, row.state] += row.instances * row.gpus
        jobs[row.user, row.state] += 1
    return [
        {
            "user": user,
            "share": found.shares.get(user),
            **{f"{state}_gpus": gpus[user, state] for state in ("running", "waiting")},
            **{f"{state}_jobs": jobs[user, state] for state in ("running", "waiting")},
        }
        for user in sorted({row.user for row in found.rows} | found.shares.keys())
    ]


def queue(found: Queue, words: str, page: int) -> dict[str, Any]:
    """Returns a page of the rows of `gpuexec queue`. A waiting row has its place in its own pool's order."""
    places, wanted, rows = Counter[str | None](), words.casefold().split(), []
    for row in found.rows:
        has_place = row.state == "waiting" and not row.is_held_back
        places[row.master] += has_place
        text = " ".join(filter(None, (row.id, row.name, row.user, row.priority, row.state))).casefold()
        if all(word in text for word in wanted):
            rows.append((row, places[row.master] if has_place else None))
    shown, paging = _page_of(len(rows), page)
    in_line = [row.since for row in found.rows if row.state == "waiting" and not row.is_held_back]
    return paging | {
        "rows": [
            asdict(row) | {"place": place, "is_readable": row.id in found.readable}
            for row, place in rows[shown]
        ],
        "users": _users(found),
        "has_several_pools": len(places) > 1,
        "longest_since": min(in_line, default=None),
        "ended": [
            {"id": job.id, "name": job.name, "user": job.submitter} | _outcome(job.standing)
            for job in found.ended
        ],
    }


def _described(state_dir: str, name: str) -> SubmittedJob:
    found_or_not: Any = Found | None
    with onlooker.schedulers(state_dir) as schedulers:
        for scheduler in schedulers:
            if found := scheduler.ask(protocol.Find(name), found_or_not):
                return SubmittedJob.described(scheduler, found.id)
    raise Absent(
        "there is no such job that this observer may see",
        "It may have been removed. Only root's observer shows other users' jobs.",
    )


def job(state_dir: str, name: str, page: int, tasks_here: Container[str | None]) -> dict[str, Any]:
    """Returns a page of a job's instances. `tasks_here` has the Mesos ids of this host's tasks."""
    found = _described(state_dir, name)
    stored, instances = found.stored, found.progress.instances
    shown, paging = _page_of(len(instances), page)
    entries = [status.with_attempts(found, instance) for instance in instances[shown]]
    for attempt in (attempt for entry in entries for attempt in entry["history"]):
        attempt["is_here"] = attempt["mesos_task_id"] in tasks_here
    counts = {state.value: count for state, count in found.progress.counts.items()}
    facts = "id", "name", "submitter", "created", "priority", "after", "gang", "retries", "image", "labels"
    return {
        **paging,
        **{key: getattr(stored, key) for key in facts},
        **_outcome(replace(found.view.standing, counts=counts)),
        "master": stored.destination and stored.destination.master,
        "gpus": round(gpus_of(stored.demand.needs), 3),
        "count": len(instances),
        "trouble": found.view.trouble,
        "instances": entries,
    }
