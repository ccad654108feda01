"""Asks the schedulers for what covers many jobs: the queue, and the ledger."""

from collections.abc import Iterable, Iterator

import msgspec

from executor.scheduler import protocol
from executor.scheduler.client.choosing import every_scheduler
from executor.scheduler.client.connection import Scheduler
from executor.scheduler.protocol import QueueRow
from executor.scheduler.whereabouts import Where
from executor.state.ledger import Entry

_Page = list[tuple[int, bytes]]


def queue(where: Where) -> list[QueueRow]:
    return queue_of(every_scheduler(where))


def queue_of(schedulers: Iterable[Scheduler]) -> list[QueueRow]:
    """Returns the running jobs, and then the waiting ones in their order."""
    rows = (row for each in schedulers for row in each.ask(protocol.ListQueue(), list[QueueRow]))
    return sorted(rows, key=lambda row: row.state != "running")


def ledger(where: Where, since: float) -> Iterator[Entry]:
    return ledger_of(every_scheduler(where), since)


def ledger_of(schedulers: Iterable[Scheduler], since: float) -> Iterator[Entry]:
    """Yields the caller's tasks, or for root everyone's, wherever they ran. Running ones count up to now."""
    decode = msgspec.json.Decoder(Entry).decode
    for scheduler in schedulers:
        # The live tasks are asked for first, so that one which ends meanwhile is not missed.
        live = {
            (entry := decode(line)).id: entry
            for _, line in scheduler.ask(protocol.ListUsage(since, -1), _Page)
        }
        after = 0
        while page := scheduler.ask(protocol.ListUsage(since, after), _Page):
            after = page[-1][0]
            for entry in (decode(line) for _, line in page):
                live.pop(entry.id, None)
                yield entry
        yield from live.values()
