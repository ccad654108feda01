"""How a job stands, from the master's list of tasks. That needs no subscription, and outlasts an agent."""

from collections.abc import Iterator
from urllib.parse import urlencode

from executor.framework.client import Master
from executor.framework.instance import NOT_KNOWN, Ending, Fate
from executor.framework.progress import Progress
from executor.framework.record import JobRecord
from executor.framework.wire import TaskList
from executor.mesos.wire import Id, Labels, TaskStatus
from isolators import log
from isolators.errors import Failure

_EVERY_TASK = 1_000_000


def listed_statuses(master: Master, framework_id: str, **only: str) -> Iterator[TaskStatus]:
    """Oldest first. They have their labels, but no message."""
    query = urlencode({"framework_id": framework_id, "limit": _EVERY_TASK, **only})
    for task in master.ask(None, TaskList, f"/master/tasks?{query}").tasks:
        for past in task.statuses:
            labels = Labels(labels=past.labels)
            yield TaskStatus(task_id=Id(task.id), state=past.state, labels=labels, timestamp=past.timestamp)
        # Its state runs ahead of the updates that nobody has acknowledged.
        yield TaskStatus(task_id=Id(task.id), state=task.state)


class Observer:
    """For a client that only looks."""

    def __init__(self, record: JobRecord) -> None:
        self._record, self._master = record, Master(record.order.destination)
        self.access = self._master.access
        self._has_warned = False

    def progress(self) -> Progress:
        """The journal is behind while no client is attached, and then the master's word is added to it."""
        if (progress := self._record.progress()).live and not self._record.has_client:
            try:
                for status in listed_statuses(self._master, self._record.id):
                    _add(status, progress)
            except Failure as failure:
                if not self._has_warned:
                    log.warning("this is what the last client knew: %s", failure.problem)
                self._has_warned = True
        return progress


def _add(status: TaskStatus, progress: Progress) -> None:
    if status.state == "TASK_FAILED" and not status.timestamp and (instance := progress.current(status)):
        progress.end(instance, Ending(Fate.FAILED, NOT_KNOWN, "its report waits for `gpuexec attach`"))
    else:
        progress.on_status(status, status.timestamp or 0)
