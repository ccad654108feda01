"""How a job stands, for a client that only looks."""

import logging
from urllib.parse import urlencode

from executor.framework.client import Master
from executor.framework.progress import Progress
from executor.framework.record import JobRecord
from executor.framework.wire import TaskList
from executor.mesos.wire import Id, Labels, TaskStatus
from isolators.errors import Failure

log = logging.getLogger("gpuexec")

_EVERY_TASK = 1_000_000


class Observer:
    def __init__(self, record: JobRecord) -> None:
        self._record, self._master = record, Master(record.order.destination)
        self.access = self._master.access
        self._has_warned = False

    def progress(self) -> Progress:
        """The journal is behind while no client is attached, and then the master's word is added to it."""
        record = self._record
        if (progress := record.progress()).live and not record.has_client:
            query = urlencode({"framework_id": record.framework_id, "limit": _EVERY_TASK})
            try:
                tasks = self._master.ask(None, TaskList, f"/master/tasks?{query}").tasks
            except Failure as failure:
                if not self._has_warned:
                    log.warning("this is what the last client knew: %s", failure.problem)
                self._has_warned, tasks = True, ()
            for task in tasks:
                for past in task.statuses:
                    labels = Labels(labels=past.labels)
                    status = TaskStatus(task_id=Id(task.id), state=past.state, labels=labels)
                    progress.on_status(status, past.timestamp)
                # Its state runs ahead of the updates that nobody has acknowledged.
                latest = task.statuses[-1].timestamp if task.statuses else 0
                progress.on_status(TaskStatus(task_id=Id(task.id), state=task.state), latest)
        return progress
