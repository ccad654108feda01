"""Shares the host's GPUs with `gpuexec run`, through the leases.

The queue has one place among the tasks that wait for GPUs, which it takes when its first job does not fit.
Tasks that were waiting before that go first, and later ones wait until that job has started. So the queue
and `run --wait` take turns.
"""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from isolators.base import storage
from isolators.errors import Failure
from isolators.leasing.leases import Leases, shares_in
from isolators.leasing.record import PROMISE, Lease, ProcessId


class Promises:
    """The scheduler's view of the host's leases, and the promises that it has written among them."""

    def __init__(self, state_dir: str) -> None:
        self._leases, self._keeper = Leases(state_dir), ProcessId.of(os.getpid())
        self._own_id = f"{PROMISE}queue-{os.getpid()}"
        self._seen: dict[str, Lease] = {}
        self._first: str | None = None
        self._since: float | None = None
        self.earlier: list[Lease] = []
        """The leases of other tasks that wait for GPUs, and come before the queue."""
        self.held: set[str] = set()
        """The GPUs that any task holds whole."""
        self.shares = Counter[str]()
        """The bytes of each GPU that tasks other than the queue's have as their shares."""

    def look(self, own_tasks: Collection[str]) -> None:
        """Reads the leases. `own_tasks` are the ids in the state folder of the scheduler's live tasks."""
        with suppress(OSError, Failure):
            self._seen = {lease.task_id: lease for lease in self._leases.of_all_users()}
        others = [
            lease
            for lease in self._seen.values()
            if lease.task_id.removeprefix(PROMISE) not in own_tasks and lease.task_id != self._own_id
        ]
        self.earlier = [
            each for each in others if each.awaited and (self._since is None or each.since < self._since)
        ]
        self.held = {uuid for lease in self._seen.values() if not lease.memory for uuid in lease.held}
        self.shares = shares_in(others)

    def _next_place(self) -> float:
        return storage.later_than(*(lease.since for lease in self._seen.values()))

    def _write(
        self, lease_id: str, holder: str, since: float, uuids: Sequence[str], needed: int, memory: int = 0
    ) -> None:
        lease = Lease(
            lease_id,
            holder,
            since,
            awaited=list(uuids),
            needed=needed,
            keeper=self._keeper,
            is_queues=True,
            memory=memory,
        )
        if lease != self._seen.get(lease_id):
            # A promise that cannot be written only lets a `run` go first.
            with suppress(OSError):
                self._leases.promise(lease)

    def promise_to_task(self, local_id: str, holder: str, uuids: Sequence[str], memory: int) -> None:
        """Keeps GPUs for a task that is being launched, until it takes its own lease."""
        self._write(
            f"{PROMISE}{local_id}", holder, self._since or self._next_place(), uuids, len(uuids), memory
        )

    def withdraw_from_task(self, local_id: str) -> None:
        with suppress(OSError):
            self._leases.release(f"{PROMISE}{local_id}")

    def promise_to_first(self, job_id: str, holder: str, uuids: Sequence[str], needed: int) -> None:
        """Keeps GPUs for the first job that does not fit."""
        self._first, self._since = job_id, self._since or self._next_place()
        self._write(self._own_id, holder, self._since, uuids, needed)

    def note_starts(self, job_ids: Collection[str]) -> None:
        """Gives up the queue's place if the job that it was taken for has started."""
        if self._first in job_ids:
            self._since = None

    def withdraw_from_first(self) -> None:
        if self._first:
            self._first = self._since = None
            with suppress(OSError):
                self._leases.release(self._own_id)

    def in_the_way(
        self, free: Collection[str], low: Mapping[str, Collection[str]], leaving: Collection[str]
    ) -> list[str]:
        """Returns the low tasks that must stop for the first of the earlier tasks to start.

        `low` has the GPUs of each low task, youngest first, and `leaving` those of tasks that are
        stopping."""
        if (first := min(self.earlier, key=lambda lease: lease.since, default=None)) is None:
            return []
        wanted = set(first.awaited)
        lacking, victims = first.needed - len(wanted & {*free, *leaving}), []
        for task_id, uuids in low.items():
            if lacking > 0 and (useful := wanted.intersection(uuids)):
                lacking -= len(useful)
                victims.append(task_id)
        return victims if lacking <= 0 else []
