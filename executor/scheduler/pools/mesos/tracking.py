"""Keeps the jobs' tasks on one framework in step with the master: it hears, reconciles and kills them."""

import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from executor.mesos.wire import Id, TaskStatus
from executor.scheduler.policy.instance import ENDING_STATES, Ending, Fate, Instance, State, task_id_of
from executor.scheduler.pools.base import Pool
from executor.scheduler.pools.mesos.api.subscription import FAILOVER_DAYS
from executor.scheduler.pools.mesos.framework import Framework
from executor.scheduler.pools.mesos.offers import OfferBook
from executor.scheduler.pools.mesos.resending import Kills, Reconciliation
from executor.scheduler.store.active import ActiveJob
from isolators.errors import EXIT_LAUNCH_FAILED

_BEGUN = State.STARTING, State.RUNNING
_DOUBT_SECONDS = 5.0


def end_as_removed(pool: Pool, job: ActiveJob) -> None:
    """Ends a job for good, because its framework has been removed and its tasks with it."""
    why = f"it was torn down, or had no scheduler for {FAILOVER_DAYS} days"
    message = f"the master has removed the job: {why}"
    job.progress.abandon(Ending(Fate.LOST, EXIT_LAUNCH_FAILED, message, time.time(), cause="torn_down"))
    pool.board.touch(job)


def _shows_a_teardown(status: TaskStatus, instance: Instance) -> bool:
    """Whether the master says that a task's own agent does not know it.

    An agent keeps a task's last update until that is acknowledged. So for a task that has begun, this means
    that its framework was removed, even if the master has forgotten that."""
    is_unknown = status.state == "TASK_GONE" and status.reason == "REASON_RECONCILIATION"
    return is_unknown and instance.state in _BEGUN


class Tracker:
    """The tasks of one framework."""

    def __init__(self, pool: Pool, framework: Framework, book: OfferBook) -> None:
        self._pool, self.framework, self._book = pool, framework, book
        self._reconciliation, self._kills = Reconciliation(), Kills()
        self._is_in_doubt, self._earlier_jobs, self._doubt_ends = False, list[ActiveJob](), 0.0

    def restart(self, jobs: Iterable[ActiveJob]) -> None:
        """Begins afresh after a subscription. `jobs` are those that a teardown before it would have ended."""
        self._reconciliation.restart()
        self._kills.restart()
        self._is_in_doubt = any(each.state in _BEGUN for _, each in self._live())
        self._earlier_jobs, self._doubt_ends = list(jobs), time.monotonic() + _DOUBT_SECONDS

    @property
    def may_be_torn_down(self) -> bool:
        """Whether the first word of the framework's tasks, which would tell of a teardown, is still due."""
        return self._is_in_doubt and time.monotonic() < self._doubt_ends

    def _end_waiting_jobs_if_all_are_gone(self) -> None:
        """A new master knows of no teardown. One has happened if every task that had begun is gone."""
        if self._is_in_doubt and not any(each.state in _BEGUN for _, each in self._live()):
            self._is_in_doubt = False
            for job in self._earlier_jobs:
                if job.progress.waiting and not job.progress.live:
                    end_as_removed(self._pool, job)

    def _live(self) -> Iterator[tuple[ActiveJob, Instance]]:
        for job in self._pool.live.values():
            yield from (
                (job, each) for each in job.progress.live.values() if each.framework_id == self.framework.id
            )

    @property
    def has_tasks(self) -> bool:
        return any(self._live())

    def _find(self, status: TaskStatus) -> tuple[ActiveJob, Instance] | None:
        job = self._pool.jobs.get(status.task_id.value.partition(".")[0])
        instance = job.progress.current(status) if job else None
        return (job, instance) if job and instance else None

    def _apply(self, status: TaskStatus) -> None:
        if (found := self._find(status)) is None:
            return
        job, instance = found
        assert instance.agent
        if _shows_a_teardown(status, instance):
            for other in job.progress.live.values():
                self.framework.call("KILL", self._reference(job, other))
            end_as_removed(self._pool, job)
            self._end_waiting_jobs_if_all_are_gone()
            return
        self._is_in_doubt = False
        if fate := self._pool.hear(job, status):
            self._book.note_use(instance.agent.id, job.stored.demand.needs, time.monotonic(), has_ended=True)
        if (instance.has_run or fate is Fate.FINISHED) and job.stored.demand.image:
            self._book.images[instance.agent.id].add(job.stored.demand.image)

    def on_update(self, status: TaskStatus) -> None:
        now = time.monotonic()
        reference = {"task_id": status.task_id, **({"agent_id": status.agent_id} if status.agent_id else {})}
        is_accepted = self._reconciliation.accepts(status, now)
        if status.state in ENDING_STATES:
            self._kills.forget(status.task_id.value)
        if self._find(status) is None:
            # An attempt that was given up for lost has come back after its successor was launched.
            if status.state not in ENDING_STATES and self._kills.is_due(status.task_id.value, None, now):
                self.framework.call("KILL", reference)
        elif is_accepted:
            self._apply(status)
        if status.uuid:
            acknowledge = partial(self.framework.call, "ACKNOWLEDGE", {**reference, "uuid": status.uuid})
            self._pool.board.when_saved(acknowledge)

    @staticmethod
    def _reference(job: ActiveJob, instance: Instance) -> dict[str, Any]:
        assert instance.agent
        return {"task_id": Id(task_id_of(job.id, instance)), "agent_id": Id(instance.agent.id)}

    def _reconcile(self, now: float) -> None:
        begins = self._reconciliation.begins_round(now)
        due = self._reconciliation.due((task_id_of(job.id, each) for job, each in self._live()), now)
        live = self._live() if due else ()
        if tasks := [self._reference(job, each) for job, each in live if task_id_of(job.id, each) in due]:
            self.framework.call("RECONCILE", {"tasks": tasks})
        if begins:
            self.framework.call("RECONCILE", {"tasks": []})

    def tend(self) -> None:
        now = time.monotonic()
        for status in self._reconciliation.overdue(now):
            self._apply(status)
        if not self.framework.is_subscribed:
            return
        self._reconcile(now)
        for job, instance in self._live():
            task_id, grace = task_id_of(job.id, instance), instance.grace
            if job.progress.is_leaving(instance) and self._kills.is_due(task_id, grace, now):
                policy = (
                    {}
                    if grace is None
                    else {"kill_policy": {"grace_period": {"nanoseconds": int(grace * 1e9)}}}
                )
                self.framework.call("KILL", self._reference(job, instance) | policy)
