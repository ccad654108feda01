"""Finds how a job stands from the master's list of tasks, which needs no subscription and no agent."""

from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import urlencode

from executor.framework.instance import NOT_KNOWN, Ending, Fate
from executor.framework.master_api import Master
from executor.framework.progress import Progress
from executor.framework.record import JobRecord
from executor.framework.wire import TaskList, TasksAnswer
from executor.mesos.wire import Id, Labels, TaskStatus
from isolators.base import log
from isolators.errors import Failure

_EVERY_TASK = 1_000_000


def listed_statuses(master: Master, framework_id: str, **only: str) -> Iterator[TaskStatus]:
    """Yields the statuses that the master lists for a framework's tasks, with each task's oldest first.

    They have their labels, but no message."""
    query = urlencode({"framework_id": framework_id, "limit": _EVERY_TASK, **only})
    for task in master.ask(None, TaskList, f"/master/tasks?{query}").tasks:
        for past in task.statuses:
            labels = Labels(labels=past.labels)
            yield TaskStatus(
                task_id=Id(task.id),
                state=past.state,
                labels=labels,
                timestamp=past.timestamp,
                healthy=past.healthy,
            )
        # The task's listed state runs ahead of the updates that nobody has acknowledged.
        yield TaskStatus(task_id=Id(task.id), state=task.state)


class Observer:
    """Tells a command how a job stands, without taking the job over."""

    def __init__(self, record: JobRecord) -> None:
        self._record, self._master = record, Master(record.stored.destination)
        self.access = self._master.access
        self._has_warned = False
        self._failures: dict[str, TaskStatus] = {}

    def progress(self) -> Progress:
        """Returns the job's progress from its journal.

        The journal falls behind while no client is attached, and then the master's list is added to it."""
        if (progress := self._record.progress()).live and not self._record.has_client:
            try:
                for status in listed_statuses(self._master, self._record.current_framework):
                    _add(self._in_full(status) if progress.current(status) else status, progress)
            except Failure as failure:
                if not self._has_warned:
                    log.warning("this is what the last client knew: %s", failure.problem)
                self._has_warned = True
        return progress

    def _in_full(self, status: TaskStatus) -> TaskStatus:
        """Returns the status with its reason, if it is a failure that the agent reported.

        Only the reason tells a lack of memory from a broken host. Getting it takes the list of all the
        cluster's tasks, so that is asked for only in this case, and once for each task."""
        if status.state != "TASK_FAILED" or not status.timestamp or status.label("cause"):
            return status
        if status.task_id.value not in self._failures:
            with suppress(Failure):
                listed = self._master.ask({"type": "GET_TASKS"}, TasksAnswer).get_tasks
                every = (each for task in (*listed.tasks, *listed.completed_tasks) for each in task.statuses)
                self._failures |= {
                    each.task_id.value: each
                    for each in every
                    if each.state == status.state and each.task_id.value.startswith(self._record.id)
                }
        return self._failures.setdefault(status.task_id.value, status)


def _add(status: TaskStatus, progress: Progress) -> None:
    if status.state == "TASK_FAILED" and not status.timestamp and (instance := progress.current(status)):
        progress.end(instance, Ending(Fate.FAILED, NOT_KNOWN, "its report waits for `gpuexec attach`"))
    else:
        progress.on_status(status, status.timestamp or 0)
